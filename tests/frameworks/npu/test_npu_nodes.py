"""What PyTorch's way to an NPU does without torch_npu: choosing a node, the package's answer to it, and the report."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("deploy", "deploy/fake_tools")]
import fake_npu
from fake_cann import loadable_package
from fake_vendors import Refusal

from tbe_ops import ArgumentError
from tbe_ops.cli import check_torch_npu
from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import framework_declarations
from tbe_ops.deploy.npu_nodes import node_for
from tbe_ops.native import apart

SOC = "Ascend910B2"
X = (2, 3, 4, 32)
OTHER_SHAPES = {"gamma": (32,), "beta": (32,), "w": (32, 16), "bias": (16,), "cos": (3, 16), "sin": (3, 16)}


def node(name, *shapes, dtype="float16", soc=SOC, **attributes):
    declaration = framework_declarations()[name]
    shapes += (None,) * (len(declaration.inputs) - len(shapes))
    values = tuple(attributes.get(each.name, each.default) for each in declaration.attributes)
    return node_for(declaration.op_type, tuple(shape and Layout(dtype, shape) for shape in shapes), values, soc)


@pytest.mark.parametrize(
    ("name", "shapes", "axes", "op_type", "centre"),
    [
        ("rms_norm", [(-1, -1, 32), (32,)], (-1,), "FusedRowNorm", False),
        ("add_layer_norm", [(-1, 32), (-1, 32)], (1,), "FusedAddRowNorm", True),
        ("rms_norm", [(2, 5, 32), (32,)], (-1,), "FusedRmsNorm", None),
        ("layer_norm", [(-1, 32, -1)], (1,), "FusedLayerNorm", None),
    ],
)
def test_a_norm_takes_its_row_form_only_for_an_open_number_of_rows(name, shapes, axes, op_type, centre):
    found = node(name, *shapes, axes=axes)
    assert (found.declaration.op_type, found.attributes.get("centre")) == (op_type, centre)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: node("gelu_matmul", X, (32, 16), dtype="bfloat16"),
            "x has dtype bfloat16; on an .*2 it must be float16$",
        ),
        (lambda: node("rms_norm", X, dtype="bfloat16", soc="Ascend310P3"), "it must be float16 or float32$"),
        (lambda: node("rope", X, (3, 16), (3, 16), soc="Ascend310B1"), "FusedRope has no kernel for this NPU"),
        (lambda: node("rms_norm", X, soc="Ascend950PR_9599"), "an Ascend950PR_9599, for which the pack has no kernels"),
        (lambda: node("rms_norm", (2,) * 9), "CANN takes at most 8"),
        (lambda: node("rms_norm", (4, -1)), "the size of its axis 1 must be known"),
        (lambda: node("norm_grad", (0, 32), (0, 32), (32,)), "dy is empty and the result is not"),
    ],
)
def test_what_a_chip_does_not_serve_is_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


@pytest.fixture(scope="module")
def on_npu(tmp_path_factory):
    """Calls a function of fake_npu.py, in a process whose CANN has the package."""
    folder = tmp_path_factory.mktemp("npu")
    variables = {"ASCEND_OPP_PATH": str(folder), "ASCEND_CUSTOM_OPP_PATH": str(loadable_package(folder))}
    apart.call_apart(exec, f"import os, sys; os.environ.update({variables}); sys.path += {sys.path}")
    yield lambda function, *arguments: apart.call_apart(function, SOC, *arguments)
    with pytest.raises(RuntimeError, match="has died"):
        apart.call_apart(sys.exit)


def as_torch_npu_launches(name):
    declaration = framework_declarations()[name]
    shapes = [None if each.name == "positions" else OTHER_SHAPES.get(each.name, X) for each in declaration.inputs]
    found = node(name, *shapes)
    layouts = [*(shape and Layout("float16", shape) for shape in shapes), *found.outputs]
    layouts = [
        each and (replace(each, format="NCHW", ori_format="NCHW") if len(each.shape) == 4 else each) for each in layouts
    ]
    return (
        declaration.op_type,
        layouts,
        {each.name: (each.type, found.attributes[each.name]) for each in declaration.attributes},
    )


@pytest.mark.parametrize("name", framework_declarations())
def test_the_package_builds_every_operator_for_rank_4_in_nchw(on_npu, name):
    op_type, layouts, attributes = as_torch_npu_launches(name)
    stored = on_npu(fake_npu.check, op_type, layouts, attributes)
    assert stored[0].format == "NCHW"


def test_the_stand_in_refuses_what_op_info_does_not_list(on_npu):
    op_type, layouts, attributes = as_torch_npu_launches("gelu_matmul")
    for wrong, message in [
        ((op_type, [replace(each, dtype="float32") for each in layouts], attributes), "no kernel of FusedGeluMatMul"),
        ((op_type, layouts[:2] + layouts[3:], attributes), "has 4 tensors, not 3"),
        ((op_type, layouts, attributes | {"transpose_w": ("int", 0)}), "no attribute transpose_w of type int"),
        ((op_type, layouts, attributes | {"approximate": ("str", "erf")}), "approximate is erf"),
        (("Fusedgelumatmul", layouts, attributes), "no prototype"),
    ]:
        with pytest.raises(Refusal, match=message):
            on_npu(fake_npu.check, *wrong)


def test_beside_torch_npu_neither_tvm_nor_the_stand_in_enters_the_process(tmp_path):
    """CANN's compiler imports its own under those names."""
    script = """
import os, sys, types
import numpy as np

os.environ["TBE_OPS_CACHE"] = sys.argv[1]
sys.modules["torch_npu"] = types.ModuleType("torch_npu")
theirs = sys.modules["tbe"] = sys.modules["tvm"] = types.ModuleType("of CANN")
import tbe_ops
from tbe_ops.core.binding import Layout
from tbe_ops.deploy.npu_nodes import node_for

node_for("FusedRmsNorm", (Layout("float16", (-1, 32)), None), ((-1,), 1e-6), "Ascend910B2")
print(tbe_ops.rms_norm(np.array([3, -3], "float32"), epsilon=0))
assert sys.modules["tbe"] is sys.modules["tvm"] is theirs and "tvm_ffi" not in sys.modules
assert "tbe_ops.impl.fused_rms_norm" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{np.array([1.0, -1.0])}\n"), done.stderr


@pytest.mark.parametrize(
    ("lines", "status", "expected"),
    [
        (["started", "passed"], 0, "Through torch_npu in eager mode, 1 of 1 cases passed.\n"),
        (["started"], -11, "FAIL torch_npu in eager mode, rope float16: the process ended\n"),
        ([], 1, "FAIL torch_npu in eager mode: Python ended with status 1: ImportError: libhccl.so\n"),
        (["started", "passed"], -6, "FAIL torch_npu in eager mode: Python ended with status -6"),
    ],
)
def test_check_reports_a_trial_that_ends_early(monkeypatch, tmp_path, capsys, lines, status, expected):
    def run_tool(command, folder, variables, seconds):
        faults = {"started": '["the process ended"]', "passed": "[]"}
        rows = (f'{{"operator": "rope", "case": "float16", "faults": {faults[line]}}}\n' for line in lines)
        Path(command[4]).write_text("".join(rows))
        return status, "Traceback\nImportError: libhccl.so\n"

    monkeypatch.setattr(check_torch_npu, "run_tool", run_tool)
    rows = check_torch_npu.check_route("eager", ["rope"], tmp_path, tmp_path, seconds=60)
    check_torch_npu.print_rows(rows)
    assert capsys.readouterr().out.startswith(expected)
    assert all(row["passed"] for row in rows) == (status == 0)
