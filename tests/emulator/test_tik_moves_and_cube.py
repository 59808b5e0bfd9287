"""Each move and Cube instruction alone, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tbe_ops.emulator.aicore import Trap
from tbe_ops.emulator.tbe.tvm_api import thread_axis

CHIPS = ("Ascend910B1", "Ascend910A", "Ascend310P3")
TO_FLOAT16 = {"quantize_params": {"mode": "fp322fp16", "mode_param": None}}


def noise(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def fractals(matrix, k0=16):
    """[rows, depth] -> [rows / 16, depth / k0, 16, k0], padded with NaN."""
    padded = np.pad(matrix, ((0, -len(matrix) % 16), (0, -matrix.shape[1] % k0)), constant_values=np.nan)
    return padded.reshape(len(padded) // 16, 16, -1, k0).swapaxes(1, 2)


def load(b, dst, src, index, count, stride=1, transpose=False):
    if b.emulation.chip.name == "Ascend910A":
        b.kernel.load2dv1(dst, src, index, count, stride, 0, transpose)
    else:
        b.kernel.load2dv2(dst, src, index, count, 0, stride, 0, transpose)


def in_l0(b, array, scope):
    tensor = b.tensor(array.dtype.name, array.size, scope)
    load(b, tensor, b.input(array), 0, array.nbytes // 512)
    return tensor


def product(b, x, w):
    """x @ w in L0C, as [n / 16, m padded, 16]."""
    (m, k), n, k0 = x.shape, w.shape[1], 32 // x.itemsize
    left, right = fractals(x, k0), fractals(w.T, k0).swapaxes(0, 1)
    result = b.tensor("float32", len(left) * right.shape[1] * 256, "cc")
    b.kernel.mmad(result, in_l0(b, left, "ca"), in_l0(b, right, "cb"), b.run_time(m), k, b.run_time(n), 0)
    return result


def drain(b, result, rows, strips):
    b.kernel.fixpipe(b.output("float32", strips * rows * 16), result, strips, 2 * rows, 0, 0)
    return b.run().reshape(strips, rows, 16).swapaxes(0, 1).reshape(rows, -1)


def test_data_move_skips_its_gaps(bench):
    b, x = bench(), noise(200)
    ub = b.staged(np.zeros(96, np.float16))
    b.kernel.data_move(ub, b.input(x)[3], 0, 2, 2, 3, 1)
    b.keep(ub)
    assert_array_equal(b.run(), np.concatenate([x[3:35], np.zeros(16), x[83:115], np.zeros(16)]))


def test_data_move_through_ub_and_l1(bench):
    b, x = bench("Ascend310P3"), noise(64)
    second, l1, last = b.tensor("float16", 64), b.tensor("float16", 64, "cbuf"), b.tensor("float16", 64)
    for dst, src in (second, b.staged(x)), (l1, second), (last, l1):
        b.kernel.data_move(dst, src, 0, 1, 4, 0, 0)
    b.keep(last)
    assert_array_equal(b.run(), x)


def test_a_tiny_tensor_moves_as_a_whole_block(bench):
    b, x = bench(), noise(3)
    b.keep(b.staged(x))
    assert_array_equal(b.run(), x)


def test_data_move_pad_pads_loads_and_stores_exact_bytes(bench):
    b, x = bench(), noise(3, 7)
    ub = b.tensor("float16", 96)
    b.kernel.data_move_pad(ub, b.input(x), 3, 10, 1, 4, 2, 1, 9.0)
    b.kernel.data_move_pad(b.output("float16", 24), ub, 3, 16, 0, 1)
    assert_array_equal(b.run().reshape(3, 8), np.pad(x[:, :5], ((0, 0), (1, 2)), constant_values=9))


def test_nd2nz_makes_strips_and_zeroes_the_last(bench):
    b, x = bench(), noise(2, 5, 24)
    l1 = b.tensor("float16", 2 * 2 * 5 * 16, "cbuf")
    with b.kernel.new_stmt_scope():
        b.kernel.scope_attr(thread_axis("cce"), "coproc_scope", 5)
        b.kernel.data_move_multi_nd2nz(l1, b.input(x), 2, 5, 20, 120, 24, 5, 1, 160)
    b.keep(l1)
    expected = np.pad(x[..., :20], ((0, 0), (0, 0), (0, 12))).reshape(2, 5, 2, 16).swapaxes(1, 2)
    assert_array_equal(b.run(), expected.ravel())


def test_nd2nz_must_be_given_its_pipe_and_keep_it_to_itself(bench):
    b = bench()
    l1, x = b.tensor("float16", 256, "cbuf"), b.input(noise(16, 16))
    transfer = (l1, x, 1, 16, 16, 0, 16, 16, 1, 256)
    with pytest.raises(Trap, match="without its pipe"):
        b.kernel.data_move_multi_nd2nz(*transfer)
    with pytest.raises(Trap, match="MTE2"):
        b.kernel.scope_attr(thread_axis("cce"), "coproc_scope", 6)
    b.kernel.scope_attr(thread_axis("cce"), "coproc_scope", 5)
    b.kernel.data_move_multi_nd2nz(*transfer)
    with pytest.raises(Trap, match="anything but one"):
        b.kernel.data_move(x, l1, 0, 1, 16, 0, 0)


def test_load2d_gathers_and_scatters_fractals(bench):
    b, x = bench(), noise(6, 256)
    l1 = b.staged(np.zeros((3, 256), np.float16), "cbuf")
    b.kernel.load2dv2(l1, b.input(x), 1, 2, 1, 3, 0)
    b.keep(l1)
    assert_array_equal(b.run(), np.concatenate([x[1], np.zeros(256), x[4]]))


@pytest.mark.parametrize("soc", CHIPS)
def test_load2d_transposes_each_fractal(bench, soc):
    b, x = bench(soc), noise(4, 16, 16)
    left, result = b.tensor("float16", 512, "ca"), b.tensor("float32", 512, "cc")
    load(b, left, b.staged(x, "cbuf"), 1, 2, stride=2, transpose=True)
    b.kernel.mmad(result, left, in_l0(b, np.eye(16, dtype=np.float16), "cb"), 32, 16, 16, 0)
    assert_array_equal(drain(b, result, 32, 1), np.concatenate([x[1].T, x[3].T]))


@pytest.mark.parametrize(("soc", "dtype"), [*((soc, np.float16) for soc in CHIPS), ("Ascend910B1", np.float32)])
def test_mmad_ignores_what_lies_beyond_m_and_k(bench, soc, dtype):
    b, x, w = bench(soc), noise(30, 70, dtype=dtype), noise(70, 48, dtype=dtype)
    assert_allclose(drain(b, product(b, x, w), 30, 3), x.astype(float) @ w.astype(float), atol=2e-5)


def test_mmad_accumulates_and_does_nothing_for_no_rows(bench):
    b, x, w = bench(), noise(16, 32), noise(32, 16)
    result = product(b, x, w)
    left, right = in_l0(b, fractals(x), "ca"), in_l0(b, fractals(w.T), "cb")
    b.kernel.mmad(result, left, right, 16, 32, 16, 1)
    b.kernel.mmad(result, left, right, b.run_time(0), 32, 16, 0)
    assert_allclose(drain(b, result, 16, 1), 2 * x.astype(float) @ w.astype(float), atol=2e-5)


def test_mmad_reads_a_single_row_as_a_plain_vector(bench):
    b, x, w = bench(), noise(256), noise(48, 16)
    result = b.tensor("float32", 256, "cc")
    b.kernel.mmad(result, in_l0(b, x, "ca"), in_l0(b, fractals(w.T), "cb"), 1, 48, 16, 0)
    assert_allclose(drain(b, result, 1, 1)[0], x[:48].astype(float) @ w.astype(float), atol=2e-5)


@pytest.mark.parametrize("soc", CHIPS)
def test_matmul_splits_a_long_k(bench, soc):
    b, x, w = bench(soc), noise(32, 1040), noise(1040, 48)
    left, right = (b.staged(fractals(matrix).swapaxes(0, 1), "cbuf") for matrix in (x, w.T))
    result = b.tensor("float32", 32 * 48, "cbuf_out")
    b.kernel.matmul(result, left, right, 32, 1040, 48)
    assert_allclose(drain(b, result, 32, 3), x.astype(float) @ w.astype(float), atol=2e-4)


def test_fixpipe_converts_and_skips_its_gaps(bench):
    b, x = bench(), noise(16, 48)
    result, y = product(b, np.eye(16, dtype=np.float16), x), b.output("float16", 768)
    b.kernel.fixpipe(y, result, 2, 32, 16, 1, TO_FLOAT16)
    b.kernel.fixpipe(y[256], result[256], 1, 32, 0, 0, TO_FLOAT16)
    assert_array_equal(b.run().reshape(3, 16, 16), fractals(x)[0])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("call", ["tensor_mov", "data_move"])
def test_tiles_move_from_l0c_to_ub(bench, call, dtype):
    b, x = bench("Ascend310P3"), noise(16, 48)
    result, ub = product(b, np.eye(16, dtype=np.float16), x), b.staged(np.zeros(528, dtype))
    gap = np.dtype(dtype).itemsize // 2
    if call == "tensor_mov":
        b.kernel.tensor_mov(ub, result, "m", 2, 1, gap, 1)
    else:
        b.kernel.data_move(ub, result, 0, 2, 1, 1, gap, int(dtype == "float16"))
    b.keep(ub)
    assert_array_equal(b.run(), np.concatenate([x[:, :16].ravel(), np.zeros(16), x[:, 32:].ravel()]))


def test_tiles_move_from_ub_to_l0c(bench):
    b, x = bench("Ascend910A"), noise(520, dtype=np.float32)
    l0c = b.tensor("float32", 512, "cc")
    b.kernel.data_move(l0c, b.staged(x), 0, 2, 1, 1, 0)
    assert_array_equal(drain(b, l0c, 32, 1).ravel(), np.delete(x, range(256, 264)))
