"""Which schedule takes a graph, and that the kernels which operators build on are accurate."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from graph_runner import CompiledGraph, tracing

from tbe_ops.backends.cpu.codegen.graph import trace
from tbe_ops.core.errors import ToolchainError
from tbe_ops.core.kernel_spec import KernelSpec, TensorSpec


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32").astype(dtype)


def layer_norm_backward(dtype="float32"):
    """(dy, x, gamma) -> (dx, dgamma, dbeta)"""
    with tracing() as (dsl, tvm):
        shape = tvm.var("rows", "int64"), tvm.var("width", "int64")
        inputs = [tvm.placeholder(own, dtype) for own in (shape, shape, shape[1:])]
        dy, x, gamma = (dsl.broadcast(dsl.cast_to(each, "float32"), shape) for each in inputs)

        def mean(values):
            return dsl.reduce_mean(values, 1, keepdims=True)

        centred = dsl.vsub(x, dsl.broadcast(mean(x), shape))
        rstd = dsl.broadcast(dsl.vrsqrt(dsl.vadds(mean(dsl.vmul(centred, centred)), 1e-5)), shape)
        unit, scaled = dsl.vmul(centred, rstd), dsl.vmul(dy, gamma)
        along_unit = dsl.vmul(unit, dsl.broadcast(mean(dsl.vmul(scaled, unit)), shape))
        dx = dsl.vmul(dsl.vsub(dsl.vsub(scaled, dsl.broadcast(mean(scaled), shape)), along_unit), rstd)
        outputs = [dsl.cast_to(each, dtype) for each in (dx, *dsl.tuple_sum([dsl.vmul(dy, unit), dy], 0))]
    return CompiledGraph(inputs, outputs, shape)


def swiglu(dtype="float32"):
    with tracing() as (dsl, tvm):
        shape = [tvm.var("elements", "int64")]
        inputs = [tvm.placeholder(shape, dtype) for _ in range(2)]
        gate, up = (dsl.cast_to(each, "float32") for each in inputs)
        y = dsl.cast_to(dsl.vdiv(dsl.vmul(gate, up), dsl.vadds(dsl.vexp(dsl.vmuls(gate, -1.0)), 1.0)), dtype)
    return CompiledGraph(inputs, [y], shape)


def test_one_pass_gives_all_gradients_of_a_norm():
    kernel = layer_norm_backward()
    assert kernel.schedule == "AcrossRowsSchedule"
    for shape in [(1, 5), (0, 9), (512, 768), (9000, 37), (800, 4096)]:
        arrays = normal(*shape)[::-1], normal(*shape) + 1, normal(shape[1])
        dy, x, gamma, beta = (torch.tensor(each.astype("float64"), requires_grad=True) for each in (*arrays, arrays[2]))
        expected = torch.autograd.grad(torch.layer_norm(x, shape[1:], gamma, beta), (x, gamma, beta), dy)
        for result, wanted in zip(kernel(arrays, [shape, shape[1:], shape[1:]], shape), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=3e-6 * max(shape[0], 1) ** 0.5)


def test_sums_across_rows_do_not_depend_on_the_threads():
    script = """
import sys, numpy as np
from graph_runner import CompiledGraph, tracing
with tracing() as (dsl, tvm):
    x = tvm.placeholder((5000, 70), "float32")
    kernel = CompiledGraph([x], [dsl.reduce_sum(x, 0)])
print(kernel([np.random.default_rng(0).standard_normal((5000, 70), "float32")], [(70,)])[0].tolist())
"""
    environments = ({**os.environ, "TBE_OPS_THREADS": threads} for threads in "13")
    one, three = (
        subprocess.check_output([sys.executable, "-c", script], env=env, cwd=os.path.dirname(__file__))
        for env in environments
    )
    assert one == three


@pytest.mark.parametrize(("reads", "schedule"), [("in order", "AcrossRowsSchedule"), ("backwards", "PlainSchedule")])
def test_a_sum_over_a_million_rows_does_not_drift(reads, schedule):
    with tracing() as (dsl, tvm):
        x = tvm.placeholder((2**20, 2), "float32")
        terms = x if reads == "in order" else tvm.compute(x.shape, lambda i, j: x[i, 1 - j])
        kernel = CompiledGraph([x], [dsl.reduce_sum(terms, 0)])
    assert kernel.schedule == schedule
    np.testing.assert_allclose(kernel([np.full((2**20, 2), 1.1, "float32")], [(2,)])[0], 1.1 * 2**20, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_with_its_maximum(axis):
    with tracing() as (dsl, tvm):
        shape = tvm.var("rows", "int64"), tvm.var("width", "int64")
        x = tvm.placeholder(shape, "float32")
        top = dsl.reduce_max(x, axis, keepdims=True)
        powers = dsl.vexp(dsl.vsub(x, dsl.broadcast(top, shape)))
        y = dsl.vdiv(powers, dsl.broadcast(dsl.reduce_sum(powers, axis, keepdims=True), shape))
    kernel = CompiledGraph([x], [y, top], shape)
    assert kernel.schedule == "NormSchedule"
    for shape in [(3, 3), (70, 1031), (5, 5000)]:
        x = normal(*shape) * 5 - 200
        x[0, 0], x[1, 1] = np.nan, -np.inf
        y, top = kernel([x], [shape, x.max(axis, keepdims=True).shape], shape)
        np.testing.assert_array_equal(top, x.max(axis, keepdims=True))
        np.testing.assert_allclose(y, torch.tensor(x).double().softmax(axis), rtol=1e-5)


def test_a_gated_activation_of_any_length():
    kernel = swiglu()
    assert kernel.schedule == "ElementwiseSchedule"
    for length in (1, 31, 48, 100_003, 3_200_005):  # the last bypasses the caches
        gate, up = normal(length) * 8, normal(length)[::-1]
        expected = gate * up / (1 + np.exp(-gate.astype("float64")))
        np.testing.assert_allclose(kernel([gate, up], [(length,)], [length])[0], expected, rtol=1e-6)


def test_a_sum_is_not_taken_for_that_of_the_row_it_is_broadcast_along():
    with tracing() as (dsl, tvm):
        x = tvm.placeholder((20, 20), "float32")
        kernel = CompiledGraph([x], [dsl.vsub(x, dsl.broadcast(dsl.reduce_sum(x, 1), x.shape))])
    x = normal(20, 20)
    np.testing.assert_allclose(kernel([x], [x.shape])[0], x - x.sum(1), atol=1e-5)


@pytest.mark.parametrize("rows", [5, 20])
@pytest.mark.parametrize(
    ("reducer", "summand", "expected", "schedule"),
    [
        ("sum", lambda a, b, m, n, k: a[m, k] * b[k, n], lambda a, b: a @ b, "ProductSchedule"),
        ("sum", lambda a, b, m, n, k: a[m, k] * b[n, k], lambda a, b: a @ b.T, "ProductSchedule"),
        ("sum", lambda a, b, m, n, k: b[k, n] * a[m, k], lambda a, b: a @ b, "PlainSchedule"),
        ("sum", lambda a, b, m, n, k: a[m, n] * b[k, n], lambda a, b: a * b.sum(0), "PlainSchedule"),
        ("max", lambda a, b, m, n, k: a[m, k] * b[k, n], lambda a, b: (a[..., None] * b).max(1), "PlainSchedule"),
    ],
)
def test_only_a_matrix_product_is_computed_as_one(reducer, summand, expected, schedule, rows):
    with tracing() as (_, tvm):
        a, b, k = tvm.placeholder((rows, 19)), tvm.placeholder((19, 19)), tvm.reduce_axis((0, 19))
        kernel = CompiledGraph(
            [a, b], [tvm.compute(a.shape, lambda m, n: getattr(tvm, reducer)(summand(a, b, m, n, k), k))]
        )
    a, b = normal(rows, 19), normal(19, 19)
    assert kernel.schedule == schedule
    np.testing.assert_allclose(kernel([a, b], [a.shape])[0], expected(a, b), atol=1e-5)


def test_a_graph_that_reads_other_rows_works_in_place():
    with tracing() as (_, tvm):
        x = tvm.placeholder((50, 20), "float32")
        kernel = CompiledGraph([x], [tvm.compute(x.shape, lambda i, j: tvm.select(i > 0, x[i - 1, j], 0.0))])
    x = normal(50, 20)
    kernel.launcher([], [x])((x,), (x,))
    np.testing.assert_array_equal(x, np.pad(normal(50, 20)[:-1], [(1, 0), (0, 0)]))


@pytest.mark.parametrize("read", [lambda x, i, j: x[i + 1, j], lambda x, i, j: x[i, j + 1]])
def test_a_read_outside_a_tensor_is_refused(read):
    with tracing() as (_, tvm):
        x = tvm.placeholder((4, 20), "float32")
        kernel = CompiledGraph([x], [tvm.compute(x.shape, lambda i, j: read(x, i, j))])
    with pytest.raises(IndexError, match="outside"):
        kernel([normal(4, 20)], [(4, 20)])


@pytest.mark.parametrize(
    ("dtype", "compute", "expected"),
    [
        ("int32", lambda dsl, a, b: dsl.vmul(a, b), np.multiply),
        ("int64", lambda dsl, a, b: dsl.vdiv(a, b), np.floor_divide),
        ("int16", lambda dsl, a, b: dsl.vor(dsl.vand(a, b), dsl.vnot(a)), lambda a, b: a & b | ~a),
        ("int32", lambda dsl, a, b: dsl.reduce_max(dsl.vmin(a, b), 1), lambda a, b: np.minimum(a, b).max(1)),
    ],
)
def test_integers_keep_every_bit(dtype, compute, expected):
    with tracing() as (dsl, tvm):
        inputs = [tvm.placeholder((3, 21), dtype) for _ in range(2)]
        kernel = CompiledGraph(inputs, [compute(dsl, *inputs)])
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 3, 21), dtype)
    a[0, :2], b[0, :4] = limits.min, [-1, 0, 7, -7]
    with np.errstate(all="ignore"):
        wanted = expected(a, b)
    np.testing.assert_array_equal(kernel([a, b], [wanted.shape])[0], wanted)


def test_a_dtype_that_would_lose_precision_is_refused():
    with tracing() as (_, tvm):
        x = tvm.placeholder((4,), "float64")
        with pytest.raises(NotImplementedError, match="is float64"):
            CompiledGraph([x], [x])


X = TensorSpec("float16", ("batch", "length", "heads", 8))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ((X, X), r"must take the declared 4 input\(s\), 2 output\(s\)"),
        ((replace(X, dtype="float32"),), "declares output 0 as float32 .* returns float16"),
        ((replace(X, shape=("batch", "length", "heads", 1)),), r"heads, 1\], but .* heads, 8\]"),
        ((replace(X, shape=("batch", "heads", "length", 8)),), r"\[batch, heads, length, 8\], but"),
    ],
)
def test_a_compute_must_return_what_is_declared(outputs, message):
    table = TensorSpec("float32", ("rows", 4))
    with pytest.raises(ToolchainError, match=message):
        trace(KernelSpec("fused_rope", "FusedRope", (X, table, table, None), outputs, ("half", "BSND", 0)))


def test_a_compute_may_not_return_more_than_is_declared(monkeypatch):
    monkeypatch.setattr("tbe_ops.backends.cpu.codegen.graph.load_impl", register_twice)
    with pytest.raises(ToolchainError, match=r"declares 1 output\(s\), but its compute returns 2"):
        trace(KernelSpec("twice", "Twice", (X,), (X,), ()))


def register_twice(stem):
    from tbe.common.register import register_op_compute

    register_op_compute("Twice", op_mode="dynamic", support_fusion=False)(lambda x, y, kernel_name: [x, x])


def test_a_row_read_as_a_column():
    with tracing() as (_, tvm):
        x = tvm.placeholder((1, 20), "float32")
        kernel = CompiledGraph([x], [tvm.compute((20, 1), lambda i, j: x[j, i])])
    np.testing.assert_array_equal(kernel([normal(1, 20)], [(20, 1)])[0], normal(1, 20).T)
