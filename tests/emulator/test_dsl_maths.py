"""The graphs hold the real maths: Apache TVM compiles them, and NumPy judges the results."""

import numpy as np
import pytest

from tbe_ops.emulator.apache_tvm import te, tvm
from tbe_ops.emulator.tbe.graph import to_te

A, B = np.random.default_rng(0).uniform(0.5, 3, (2, 3, 8)).astype("float32")


def evaluate(inputs, outputs):
    """`inputs` maps placeholders to arrays."""
    kernel = tvm.compile(te.create_prim_func([to_te(tensor) for tensor in [*inputs, *outputs]]), target="llvm")
    blanks = [np.zeros([int(dim) for dim in tensor.shape], tensor.dtype) for tensor in outputs]
    buffers = [tvm.runtime.tensor(array) for array in [*inputs.values(), *blanks]]
    kernel(*buffers)
    return [buffer.numpy() for buffer in buffers[len(inputs) :]]


def test_dsl_calls(tbe):
    dsl = tbe.dsl
    a, b = (tbe.tvm.placeholder(A.shape, "float32", name) for name in "ab")
    expected = {
        dsl.vadd(a, b): A + B,
        dsl.vsub(a, b): A - B,
        dsl.vmul(a, b): A * B,
        dsl.vdiv(a, b): A / B,
        dsl.vmax(a, b): np.maximum(A, B),
        dsl.vmin(a, b): np.minimum(A, B),
        dsl.vadds(a, 2): A + 2,
        dsl.vmuls(a, tbe.tvm.const(0.25, "float16")): A / 4,
        dsl.vmaxs(a, 1.5): np.maximum(A, 1.5),
        dsl.vmins(a, 1.5): np.minimum(A, 1.5),
        dsl.vabs(dsl.vsub(a, b)): abs(A - B),
        dsl.vexp(a): np.exp(A),
        dsl.vlog(a): np.log(A),
        dsl.vsqrt(a): np.sqrt(A),
        dsl.vrsqrt(a): A**-0.5,
        dsl.vrec(a): 1 / A,
        dsl.vcmpsel(a): np.where(A < 2, A, 0),
        dsl.vcmpsel(a, b, "gt"): np.maximum(A, B),
        dsl.vcmpsel(a, 1.0, "le", -1.0, b): np.where(A <= 1, -1, B),
        dsl.cast_to(a, "float16"): A.astype("float16"),
        dsl.cast_to(a, "int32"): np.trunc(A),
        dsl.round(a): np.rint(A),
        dsl.floor(dsl.vsub(a, b)): np.floor(A - B),
        dsl.ceil(dsl.vsub(a, b), "float32"): np.ceil(A - B),
        dsl.trunc(dsl.vsub(a, b)): np.trunc(A - B),
        dsl.vrelu(dsl.cast_to(dsl.vsub(a, b), "float16")): np.maximum(A - B, 0).astype("float16"),
        dsl.vlrelu(dsl.vsub(a, b), 0.25): np.where(A < B, (A - B) / 4, A - B),
        dsl.clip(a, 2, 1): A.clip(1, 2),
        dsl.vmod(dsl.vmuls(a, -1), dsl.broadcast(1, a.shape, "float32")): -A % 1,
        dsl.vaxpy(a, b, 2): 2 * A + B,
        dsl.vmla(a, a, b): A * A + B,
        dsl.vmadd(a, a, b): A * B + A,
        dsl.vand(dsl.vnot(dsl.floor(a)), dsl.vor(dsl.floor(b), dsl.ceil(a))): ~A.astype(int)
        & (B.astype(int) | A.astype(int) + 1),
        dsl.vcmp(a, b, "ge"): A >= B,
        dsl.vsel(dsl.vcmp(a, 2.0), a, 7): np.where(A < 2, A, 7),
        dsl.vsel(dsl.vcmp(a, b, "gt", "bit"), b, a): np.minimum(A, B),
        dsl.reduce_min(a, 1): A.min(1),
        dsl.reduce_prod(a, 0): A.prod(0),
        dsl.tuple_sum([a, b], [0])[1]: B.sum(0),
        dsl.reduce_sum(a, -1): A.sum(-1),
        dsl.reduce_max(a, [0], True): A.max(0, keepdims=True),
        dsl.reduce_mean(a, [0, 1]): A.mean().reshape(1),
        dsl.broadcast(dsl.reduce_sum(a, 1, True), [2, 3, 8]): np.broadcast_to(A.sum(1, keepdims=True), (2, 3, 8)),
        dsl.broadcast(0.1, [2], "float32"): np.full(2, np.float16(0.1)),
        dsl.set_value(a, lambda i, j: tbe.tvm.all(i == 2, j > 4), 0): A
        * ~np.outer(np.arange(3) == 2, np.arange(8) > 4),
    }
    for (tensor, wanted), result in zip(expected.items(), evaluate({a: A, b: B}, list(expected)), strict=True):
        assert result.shape == wanted.shape, tensor
        np.testing.assert_allclose(result, wanted, rtol=1e-6, err_msg=repr(tensor))


def test_hand_written_computes(tbe):
    ops = tbe.tvm
    rows = np.array([2, 0], "int32")
    a, index = ops.placeholder(A.shape, "float32"), ops.placeholder([2], "int32", "index")
    k = ops.reduce_axis((0, a.shape[1]), "k")
    outputs = [
        ops.compute(a.shape, lambda i, j: ops.select(j % 2 == 0, -a[i, j // 2 * 2 + 1], a[i, j // 2 * 2])),
        ops.compute([2, 8], lambda i, j: a(index[i], j).astype("float16")),
        ops.compute([3, 3], lambda i, j: ops.sum(a[i, k] * a[j, k], axis=k)),
        ops.compute(a.shape, lambda i, j: 1 - ops.min(a[i, j], 2.0) / 4),
    ]
    rotated, gathered, product, clipped = evaluate({a: A, index: rows}, outputs)
    np.testing.assert_array_equal(rotated, np.stack([-A[:, 1::2], A[:, ::2]], -1).reshape(A.shape))
    np.testing.assert_array_equal(gathered, A[rows].astype("float16"))
    np.testing.assert_allclose(product, A @ A.T, rtol=1e-6)
    np.testing.assert_allclose(clipped, 1 - np.minimum(A, 2) / 4, rtol=1e-6)


def test_shapes_and_dtypes_look_like_canns(tbe):
    rows, epsilon = tbe.tvm.var("rows", "int64"), tbe.tvm.var("epsilon", "float32")
    y = tbe.dsl.vadds(tbe.tvm.placeholder([rows, 8], "float32"), epsilon)
    first, second = tbe.common.utils.shape_util.shape_to_list(y.shape)
    assert first == rows and first != 8 and isinstance(first, tbe.tvm.expr.Var)
    assert type(second) is int and y.shape[1] == 8
    assert (y.dtype, y.shape[1].dtype, y[0, 0].dtype) == ("float32", "int64", "float32")
    assert to_te(y).op.body[0].b.same_as(to_te(epsilon))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tbe, x, n: tbe.dsl.vadd(x, tbe.tvm.placeholder([4, 8], "float16")), "one shape"),
        (lambda tbe, x, n: tbe.dsl.broadcast(x, [4, 8]), "known to be 1"),
        (lambda tbe, x, n: tbe.dsl.vmuls(x, 1e6), "float16"),
        (lambda tbe, x, n: tbe.dsl.vmuls(x, n.astype("float16")), "not a Cast"),
        (lambda tbe, x, n: tbe.dsl.set_value(x, lambda i, j: j > 3, tbe.tvm.const(0, "float32")), "float16 value"),
        (lambda tbe, x, n: tbe.dsl.set_value(x, lambda i, j: i > 0 and j > 3, 0), "tvm.all"),
        (lambda tbe, x, n: tbe.tvm.select(n > 0, x[0, 0], 0.0), "one dtype"),
        (lambda tbe, x, n: tbe.tvm.placeholder([-1, 8]), "negative"),
        (lambda tbe, x, n: x[0], "needs 2 indices"),
    ],
)
def test_refusals_beyond_the_verdicts(tbe, call, message):
    rows = tbe.tvm.var("rows", "int64")
    with pytest.raises(RuntimeError, match=message):
        call(tbe, tbe.tvm.placeholder([rows, 8], "float16"), rows)


def test_a_constant_that_rounds_to_the_largest_float32(tbe):
    assert tbe.tvm.const(-3.4028235e38, "float32").value == float(np.finfo("float32").min)
    with pytest.raises(RuntimeError, match="float32"):
        tbe.tvm.const(3.41e38, "float32")
