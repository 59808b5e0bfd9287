"""The schedules: on every instruction set, on each of their paths, and never outside their tensors."""

import re
import subprocess
import sys

import numpy as np
import pytest
from graph_runner import before_a_guard_page

import tbe_ops as ops
from tbe_ops.backends.cpu.codegen.compiler import build_module, schedule_for
from tbe_ops.backends.cpu.codegen.graph import trace
from tbe_ops.backends.cpu.launch import kernel_spec
from tbe_ops.core.binding import Layout
from tbe_ops.core.kernel_spec import KernelSpec, TensorSpec
from tbe_ops.native import host
from tbe_ops.operators import judging as check
from tbe_ops.operators.registry import operators

CHECK_ON = """
import sys
from tbe_ops.operators import judging as check
from tbe_ops.native import host
host.instruction_set = lambda: next(isa for isa in host.INSTRUCTION_SETS if isa.name == sys.argv[1])
for operator, case in check.plan(["layer_norm", "rope", "gelu_matmul"]):
    print(check.judge(operator, case.arguments, operator.function(**case.arguments)).faults)
"""


def normal(shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32").astype(dtype)


def assert_accurate(name, **arguments):
    operator = operators()[name]
    assert check.judge(operator, arguments, operator.function(**arguments)).faults == ()


@pytest.mark.parametrize("isa", [isa.name for isa in host.runnable_instruction_sets()[1:]])
@pytest.mark.slow
def test_older_instruction_sets_are_accurate(isa):
    result = subprocess.run([sys.executable, "-c", CHECK_ON, isa], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {"()"}


@pytest.mark.parametrize(
    ("name", "fma"), [("AVX-512", r"vfmadd\w+ps.*zmm"), ("AVX2", r"vfmadd\w+ps.*ymm"), ("NEON", r"fmla\sv\d+\.4s")]
)
def test_a_product_uses_the_vector_fma(name, fma):
    matrices = [TensorSpec("float16", tuple(axes)) for axes in ("mk", "kn", "mn")]
    spec = KernelSpec(
        "fused_gelu_matmul", "FusedGeluMatMul", (*matrices[:2], None), (matrices[2],), ("tanh", False, "same")
    )
    graph, isa = trace(spec), next(isa for isa in host.INSTRUCTION_SETS if isa.name == name)
    assembly = build_module(graph, schedule_for(graph), isa).inspect_source("asm")
    assert len(re.findall(fma, assembly)) >= 24


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 1, 1),
        (10, 1100, 4200),
        (2, 17000, 19),
        (11, 385, 65),
        (13, 40, 700),
        (15, 803, 700),
        (400, 14000, 3),
        (7, 0, 5),
        (30, 0, 5),
    ],
)
def test_each_path_of_a_product(m, k, n, transpose_w, dtype):
    x, w, bias, out = (
        before_a_guard_page(normal(shape, dtype)) if all(shape) else normal(shape, dtype)
        for shape in [(m, k), (n, k) if transpose_w else (k, n), (n,), (m, n)]
    )
    arguments = {"x": x, "w": w, "bias": bias, "transpose_w": transpose_w}
    assert check.judge(operators()["gelu_matmul"], arguments, ops.gelu_matmul(**arguments, out=out)).faults == ()


@pytest.mark.parametrize("isa", host.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_a_packed_product_compiles_for_every_instruction_set(isa):
    layouts = [Layout("bfloat16", (20, 40)), Layout("bfloat16", (40, 24), "FRACTAL_NZ"), None]
    operator = operators()["gelu_matmul"]
    options = {"approximate": "tanh", "transpose_w": False, "out_dtype": None}
    graph = trace(kernel_spec(operator.declaration, operator.bind_call(layouts, options)))
    assembly = build_module(graph, schedule_for(graph), isa).inspect_source("asm")
    assert len(re.findall("vdpbf16ps" if isa.has_bfloat16 else r"vfmadd\w+ps|mulps|fmla", assembly)) >= 96


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_a_blocked_weight_is_read_inside_its_storage_and_its_padding_is_ignored(transpose_w, dtype):
    w = normal((203, 300) if transpose_w else (300, 203), dtype)
    data = ops.to_format(w, "FRACTAL_NZ").data
    data[ops.to_format(np.ones_like(w), "FRACTAL_NZ").data == 0] = np.nan
    blocked = ops.Tensor(before_a_guard_page(data), "FRACTAL_NZ", w.shape)
    for m in (3, 14, 130):
        x, bias = normal((m, 300), dtype), normal((203,), dtype)
        assert_accurate("gelu_matmul", x=x, w=blocked, bias=bias, transpose_w=transpose_w)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 4099), 1), ((5, 1), 1), ((300, 1031), 0), ((3, 5, 7), (0, 2))])
def test_a_norm_stays_inside_its_tensors(shape, axis, dtype):
    x = before_a_guard_page(normal(shape, dtype))
    gamma = before_a_guard_page(normal(tuple(np.take(shape, np.atleast_1d(axis))), dtype))
    arguments = {"x": x, "gamma": gamma, "beta": gamma, "axis": axis}
    result = ops.layer_norm(**arguments, out=before_a_guard_page(x))
    assert check.judge(operators()["layer_norm"], arguments, result).faults == ()


@pytest.mark.parametrize("mode", ["half", "interleaved"])
@pytest.mark.parametrize("rotary_dim", [18, 22])
def test_rope_stays_inside_its_tensors(mode, rotary_dim):
    x = before_a_guard_page(normal((2, 3, 2, 22)))
    cos, sin = map(before_a_guard_page, ops.rope_tables(3, rotary_dim))
    arguments = {"x": x, "cos": cos, "sin": sin, "rotary_dim": rotary_dim, "mode": mode}
    assert check.judge(operators()["rope"], arguments, ops.rope(**arguments, out=before_a_guard_page(x))).faults == ()


@pytest.mark.parametrize(("shape", "axis"), [((1, 2**23 + 5), 1), ((600_000, 3), 0)])
def test_a_tile_too_large_to_stage(shape, axis):
    assert_accurate("layer_norm", x=normal(shape, "float16") + np.float16(3), axis=axis)


def test_results_that_bypass_the_caches():
    x = normal((800, 4096))
    assert_accurate("add_rms_norm", x=x, residual=x[::-1])
    cos, sin = ops.rope_tables(800, 128)
    assert_accurate("rope", x=x.reshape(1, 800, 32, 128), cos=cos, sin=sin)


def test_a_long_sum_of_equal_terms_does_not_drift():
    y = ops.rms_norm(np.full(2**22, 1.1, "float32"), epsilon=0)
    np.testing.assert_allclose(y, 1, rtol=1e-5)
