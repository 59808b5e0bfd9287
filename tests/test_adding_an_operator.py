"""An operator's own files, put into a copy of the project, are all that it needs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "adding-an-operator.md").read_text(encoding="utf-8")
FILE_BLOCK = re.compile(r"^```python\n# (\S+\.py)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture
def python(tmp_path):
    for folder in ("impl", "op_info", "tbe_ops"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def run(*arguments):
        command, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": str(tmp_path)}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def write(root, files):
    for name, text in files:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def test_the_page_adds_an_operator(tmp_path, python):
    write(tmp_path, FILE_BLOCK.findall(PAGE))
    commands = re.findall(r"^(?:python|tbe-ops) .*$", PAGE, re.MULTILINE)
    printed = [python(*shlex.split(line.replace("tbe-ops", "python -m tbe_ops"))[1:]) for line in commands]
    assert "4 of 4 cases passed" in printed[1] and "3 of 3 cases passed" in printed[2]
    assert "FusedSoftmax" in (tmp_path / "op_info" / "fused_softmax.json").read_text()
    sources = tmp_path / "package" / "vendors" / "tbe_ops" / "src"
    assert all("FusedSoftmax" in (sources / name).read_text() for name in ("op_proto.cc", "onnx_parsers.cc"))
    (example,) = re.findall(r"^```python\n(import torch\n\nimport tbe_ops.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
    python("-c", example)


# Five inputs, none called x; a gap among them; a required attribute; outputs of other shapes and dtypes.
BLEND = {
    "impl/declarations/blend.py": """
from ..common.declaration import FLOATS, Attribute, Declaration, Input, Output

BLEND = Declaration(
    "FusedBlend", "blend", "Each row's left half times its right half, and the sum of that.",
    [Input("table", "float32", "W"), Input("packed", FLOATS, "..., 2 * W"), Input("other", "packed", "..., W"),
     Input("shift", "float32", "W", optional=True), Input("divisor", "float32", "W", optional=True)],
    [Output("total", "float32", "..."), Output("product", "packed", "..., W")],
    [Attribute("offset", int)],
)
""",
    "impl/fused_blend.py": """
from tbe import dsl, tvm
from .common.entry import compute
from .declarations.blend import BLEND

@compute(BLEND)
def fused_blend_compute(table, packed, other, shift, divisor, total, product, offset, kernel_name):
    def element(row, at):
        value = packed[row, at].astype("float32") * packed[row, at + table.shape[0]].astype("float32") * table[at]
        value = value + other[row, at].astype("float32") + float(offset)
        value = value if shift is None else value + shift[at]
        return value if divisor is None else value / divisor[at]

    values = tvm.compute(other.shape, element)
    return [dsl.reduce_sum(values, -1), dsl.cast_to(values, packed.dtype)]
""",
}
USE_BLEND = """
import numpy as np
{}
table, divisor = np.random.default_rng(0).uniform(1, 2, (2, 20)).astype("float32")
for length in (3, 5):
    packed, other = (np.random.default_rng(size).normal(size=(2, length, size)).astype("float16") for size in (40, 20))
    total, product = map(array, blend(*map(tensor, (table, packed, other, divisor))))
    expected = (packed[..., :20].astype(float) * packed[..., 20:] * table + other + 3) / divisor
    assert (total.dtype, product.dtype) == ("float32", "float16")
    np.testing.assert_allclose(total, expected.sum(-1), rtol=1e-4)
    np.testing.assert_allclose(product, expected, atol=0.01)
"""
FRAMEWORKS = {
    "numpy": """
import tbe_ops as ops
tensor = array = np.asarray
def blend(a, b, c, d): return ops.blend(a, b, c, None, d, offset=3)""",
    "torch": """
import torch, tbe_ops.torch as ops
tensor, array = torch.tensor, torch.Tensor.numpy
@torch.compile(backend="aot_eager", dynamic=True, fullgraph=True)
def blend(a, b, c, d): return ops.blend(a, b, c, None, d, offset=3)""",
    "tensorflow": """
import tensorflow as tf, tbe_ops.tensorflow as ops
tensor, array = tf.constant, np.asarray
vector = tf.TensorSpec([20])
@tf.function(input_signature=[vector, tf.TensorSpec([2, None, 40], "float16"), tf.TensorSpec(None, "float16"), vector])
def blend(a, b, c, d):
    results = ops.blend(a, b, c, None, d, offset=3)
    assert [each.shape.as_list() for each in results] == [[2, None], [2, None, 20]]
    return results""",
    "mindspore": """
import mindspore as ms, tbe_ops.mindspore as ops
tensor, array = ms.Tensor, ms.Tensor.asnumpy
@ms.jit
def blend(a, b, c, d): return ops.blend(a, b, c, None, d, offset=3)""",
}


@pytest.mark.parametrize(
    "framework", ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FRAMEWORKS)[1:])]
)
def test_an_operator_need_not_be_like_the_packs_own(tmp_path, python, framework):
    write(tmp_path, [*BLEND.items(), ("use.py", USE_BLEND.format(FRAMEWORKS[framework]))])
    python("use.py")


SLIPS = {
    "impl/declarations/slips.py": """
from ..common.declaration import Attribute, Declaration, Input, Output

ANY, Y, CAP = Input("x", "float32"), Output("y", "x"), Attribute("cap", 0.0)
MERGED = Declaration("Merged", "merged", "", [ANY], [Y])
BRANCHING = Declaration("Branching", "branching", "", [ANY], [Y], [CAP])
CAPPED = Declaration("Capped", "capped", "", [ANY], [Y], [CAP], known_on_cpu=["cap"])
SHORT = Declaration(
    "Short", "short", "", [Input("x", "float32", "B, W"), Input("row", "x", "1|B, W")], [Y], known_on_cpu=["W"]
)
""",
    **{
        f"impl/fused_{name}.py": f"""
from tbe import dsl, tvm
from .common.entry import compute
from .declarations.slips import {name.upper()}

@compute({name.upper()})
def formula({parameters}, kernel_name):
    return {formula}
"""
        for name, parameters, formula in [
            ("merged", "x, y", "dsl.vsub(x, dsl.broadcast(dsl.reduce_max(x, -1, keepdims=True), x.shape))"),
            ("branching", "x, y, cap", "dsl.vmins(x, cap) if cap != 0 else dsl.vabs(x)"),
            ("capped", "x, y, cap", "dsl.vmins(x, cap) if cap != 0 else dsl.vabs(x)"),
            ("short", "x, row, y", "tvm.compute(x.shape, lambda i, j: x[i, j] + row[i, j])"),
        ]
    },
    "use.py": """
import numpy as np, pytest, tbe_ops as ops

x = np.arange(32, dtype="float32").reshape(4, 8)
pytest.raises(ops.ToolchainError, ops.merged, x).match("reduces `...`")
pytest.raises(ops.ToolchainError, ops.branching, x).match("name that in known_on_cpu")
assert (ops.capped(x).max(), ops.capped(x, cap=3).max()) == (31, 3)
assert (ops.short(x, x) == 2 * x).all()
pytest.raises(IndexError, ops.short, x, x[:1])
pytest.raises(ops.ToolchainError, ops.capped, x, backend="sim").match("no check_supported")
""",
}


def test_a_slip_in_an_operator_is_an_error_and_no_wrong_answer(tmp_path, python):
    write(tmp_path, SLIPS.items())
    python("use.py")


def test_a_declaration_belongs_to_one_module(tmp_path, python):
    write(tmp_path, [("impl/declarations/other.py", "from .rope import ROPE")])
    with pytest.raises(AssertionError, match=r"rope is declared in impl/declarations/other\.py and again in rope\.py"):
        python("-c", "import tbe_ops")
