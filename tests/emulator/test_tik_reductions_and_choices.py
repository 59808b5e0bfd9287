"""Reductions, estimates, comparisons, conversions of Scalars and atomic addition, against NumPy."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tbe_ops as ops
from tbe_ops.emulator.aicore import Trace, Trap, simulate
from tbe_ops.emulator.cycles.model import time_launch

both_floats = pytest.mark.parametrize(("dtype", "lanes"), [("float16", 128), ("float32", 64)])
every_core = pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910A", "Ascend310P3", "Ascend310B1"])
FOLDS = {"add": np.sum, "max": np.max, "min": np.min}


def small_integers(length, dtype, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, length).astype(dtype)


@pytest.mark.parametrize(
    ("name", "given", "published"),
    [
        ("vec_rec", [-7.152, -7.24, 1.771, -1.339, 4.473], [-0.1396, -0.1382, 0.5645, -0.748, 0.2231]),
        ("vec_rsqrt", [0.8335, 2.2, 2.672, 2.312, 5.36, 1], [1.094, 0.676, 0.6113, 0.6562, 0.4316, 0.998]),
    ],
)
def test_estimates_give_the_examples_in_huaweis_manuals(bench, name, given, published):
    b = bench()
    ub = b.staged(np.array(given, "float16"))
    getattr(b.kernel, name)(len(given), ub, ub, 1, 8, 8)
    b.keep(ub)
    assert_array_equal(b.run(), np.array(published, "float16"))


@pytest.mark.parametrize(("name", "power"), [("vec_rec", -1), ("vec_rsqrt", -0.5)])
def test_estimates_are_coarse_in_float32_too(bench, name, power):
    b, x = bench(), np.geomspace(1e-20, 1e20, 4096, dtype="float32")
    ub = b.staged(x)
    getattr(b.kernel, name)(64, ub, ub, 64, 8, 8)
    b.keep(ub)
    assert 2**-9 < np.abs(b.run() / x**power - 1).max() < 2**-8


@both_floats
@pytest.mark.parametrize("name", ["vcgadd", "vcgmax", "vcgmin", "vcpadd"])
def test_groups_of_lanes(bench, name, dtype, lanes):
    b, x, group = bench(), small_integers(3 * lanes, dtype), 2 if name == "vcpadd" else lanes // 8
    result = b.tensor(dtype, x.size // group)
    getattr(b.kernel, name)(lanes, result, b.staged(x), 3, 1, 1, 8)
    b.keep(result)
    assert_array_equal(b.run(), FOLDS[name[-3:]](x.reshape(-1, group), axis=1))


def test_a_masked_block_gives_no_sum(bench):
    b = bench()
    result = b.staged(np.full(8, -1, "float32"))
    b.kernel.vcgadd(11, result, b.staged(np.ones(64, "float32")), 1, 1, 1, 8)
    b.keep(result)
    assert b.run().tolist() == [8, 3, *[-1] * 6]


@both_floats
@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_and_its_first_lane(bench, name, dtype, lanes):
    b, x = bench(), small_integers(3 * lanes, dtype) + (20 if name == "min" else -20)
    result = b.tensor(dtype, 6)
    getattr(b.kernel, f"vc{name}")(50, result, b.staged(x), 3, 1, 1, 8)
    b.keep(result)
    pairs, rows = b.run(), x.reshape(3, -1)[:, :50]
    assert_array_equal(pairs[::2], FOLDS[name](rows, axis=1))
    assert_array_equal(pairs[1::2].view(f"u{x.itemsize}"), getattr(rows, f"arg{name}")(axis=1))


@every_core
@pytest.mark.parametrize("name", FOLDS)
@pytest.mark.parametrize("repeats", [1, 300])
def test_all_repeats(bench, soc, name, repeats):
    b, x = bench(soc), small_integers(repeats * 128, "float16")
    result, work, count = b.tensor("float16", 1), b.tensor("float16", 600), b.kernel.Scalar("int32", init_value=repeats)
    getattr(b.kernel, f"vec_reduce_{name}")(100, result, b.staged(x), work, count, 8)
    b.keep(result)
    assert b.run() == FOLDS[name](x.reshape(-1, 128)[:, :100].astype(float))


@pytest.mark.parametrize(("soc", "total"), [("Ascend910B1", 2048), ("Ascend310P3", 2050)])
def test_only_the_910b_adds_repeats_in_turn(bench, soc, total):
    b, x = bench(soc), np.repeat(np.array([2048, 0, 1, 1], "float16"), 16)
    result = b.tensor("float16", 1)
    b.kernel.vec_reduce_add(1, result, b.staged(x), b.tensor("float16", 4), 4, 1)
    b.keep(result)
    assert b.run() == total


def test_a_work_tensor_is_left_undefined(bench):
    b, x = bench("Ascend310P3"), np.ones(128, "float32")
    work = b.staged(x)
    b.kernel.vec_reduce_add(64, b.tensor("float32", 1), b.staged(x), work, 2, 8)
    b.keep(work)
    with pytest.raises(Trap, match="undefined bytes"):
        b.run()


@both_floats
@pytest.mark.parametrize("relation", ["lt", "le", "gt", "ge", "eq", "ne"])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_compare_and_select(bench, mode, relation, dtype, lanes):
    b, x, y = bench(), small_integers(2 * lanes, dtype), small_integers(2 * lanes, dtype, 1)
    left, right, bits = b.staged(x), b.staged(y), b.tensor("uint8", lanes // 4)
    getattr(b.kernel, f"vec_cmpv_{relation}")(bits, left, right, 2, 8, 8)
    b.kernel.vec_sel(lanes, mode, left, bits, left, 0.5 if mode == 1 else right, 2, 8, 8, 8)
    b.keep(left), b.keep(bits)
    (chosen, packed), holds = b.run(), getattr(x, f"__{relation}__")(y)
    assert_array_equal(packed, np.packbits(holds, bitorder="little"))
    assert_array_equal(chosen, np.where(holds if mode else np.tile(holds[:lanes], 2), x, 0.5 if mode == 1 else y))


def test_select_by_the_register(bench):
    b, x, y = bench("Ascend910A"), small_integers(50, "float32"), small_integers(50, "float32", 1)
    left, right = b.staged(x), b.staged(y)
    b.kernel.vsel(50, 0, left, b.kernel.vcmp_gt(50, left, right, 1, 1), left, right, 1, 1, 1, 1)
    b.keep(left)
    assert_array_equal(b.run(), np.maximum(x, y))


def test_sums_of_products_and_relu(bench):
    b, x, y = bench(), small_integers(128, "float32"), small_integers(128, "float32", 1)
    total, left, right = b.staged(y), b.staged(x), b.staged(y)
    b.kernel.vec_axpy(64, total, left, 3, 2, 8, 8)
    b.kernel.vmla(64, total, left, right, 2, 1, 1, 1, 8, 8, 8)
    b.kernel.vec_relu(64, total, total, 2, 8, 8)
    b.keep(total)
    assert_array_equal(b.run(), np.maximum(y + 3 * x + x * y, 0))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("round", [2, -2]), ("away-zero", [3, -3]), ("floor", [2, -3]), ("ceil", [3, -2]), ("to-zero", [2, -2])],
)
def test_scalar_conv_rounds_and_saturates(bench, mode, expected):
    b = bench()
    results, whole = b.tensor("int32", 3), b.kernel.Scalar("int32")
    for index, value in enumerate([2.5, -2.5, 1e20]):
        b.kernel.scalar_conv(mode, whole, b.kernel.Scalar("float32", init_value=value))
        results[index].set_as(whole)
    b.keep(results)
    assert b.run().tolist() == [*expected, 2**31 - 1]


def rows_over_their_length(b, x, *, through_scalars):
    """Eight rows of 64, each divided by its Euclidean length."""
    k, rows = b.kernel, b.staged(x)
    squares, lengths, spread = b.tensor("float32", 512), b.tensor("float32", 8), b.tensor("float32", 64)
    k.vec_mul(64, squares, rows, rows, 8, 8, 8, 8)
    k.vcadd(64, lengths, squares, 8, 1, 1, 8)
    if through_scalars:
        with k.for_range(0, 8) as row:
            length = k.Scalar("float32", init_value=lengths[row])
            k.scalar_sqrt(length, length)
            k.vec_muls(64, rows[row * 64], rows[row * 64], k.Scalar("float32", init_value=1 / length), 1, 8, 8)
    else:
        k.vsqrt(8, lengths, lengths, 1, 1, 1, 8, 8)
        k.vbcb(spread, lengths, 1, 1, 8)
        k.vdiv(64, rows, rows, spread, 8, 1, 1, 0, 8, 8, 1)
    b.keep(rows)


@pytest.mark.parametrize("through_scalars", [False, True])
def test_a_hand_tiled_norm_is_simulated_and_timed(bench, through_scalars):
    b, x = bench(), small_integers((8, 64), "float32")
    rows_over_their_length(b, x, through_scalars=through_scalars)
    assert_allclose(b.run().reshape(8, 64), x / np.linalg.norm(x, axis=1, keepdims=True), rtol=1e-6)
    events = time_launch(Trace(b.emulation.kernels["bench"]), {"input0": x.nbytes, "output0": x.nbytes}).events
    sums, reader, following = events[2:5]
    assert sums.end - sums.start == 14 + 8 * 7
    assert reader.start == sums.end + 32  # a Scalar waits for the Vector pipe as a dependent instruction does
    assert following.start >= reader.end


@pytest.mark.parametrize(
    ("soc", "repeats", "cycles"),
    [("Ascend910B1", 100, 14 + 700), ("Ascend310P3", 100, 3 * 14 + 2 * 32 + 7 * (100 + 2 + 1))],
)
def test_a_sum_costs_its_passes_and_holds_back_other_pipes(bench, soc, repeats, cycles):
    b = bench(soc)
    b.kernel.vec_reduce_add(64, b.tensor("float32", 1), b.tensor("float32", 64), b.tensor("float32", 100), repeats, 0)
    b.staged(np.ones(8, "float32"))
    total, load = time_launch(Trace(b.build()), {"input0": 32}).events
    assert (total.end, load.start) == (cycles, cycles + 32)


def column_sums(b, *, cleared=True, atomic_cores=4):
    k, x = b.kernel, small_integers((4, 8), "float32")
    source, sums = b.input(x), k.Tensor("float32", (8,), b.tik.scope_gm, "sums", is_atomic_add=cleared)
    with k.for_range(0, 4, block_num=4) as core:
        row = b.tensor("float32", 8)
        k.data_move(row, source[core * 8], 0, 1, 1, 0, 0)
        with k.if_scope(core < atomic_cores):
            k.set_atomic_add(1)
        k.data_move(sums, row, 0, 1, 1, 0, 0)
        k.set_atomic_add(0)
    k.BuildCCE("sums", [source], [sums])
    return x, simulate(b.emulation.kernels["sums"], [x], [32])[0]


@every_core
def test_cores_add_atomically(bench, soc):
    x, sums = column_sums(bench(soc))
    assert_array_equal(sums, x.sum(axis=0))


@pytest.mark.parametrize(("fault", "cause"), [({"cleared": False}, "is_atomic_add"), ({"atomic_cores": 3}, "added to")])
def test_atomic_faults(bench, fault, cause):
    with pytest.raises(Trap, match=cause):
        column_sums(bench(), **fault)


def test_an_atomic_move_has_the_dtype_of_its_mode(bench):
    b = bench()
    b.kernel.set_atomic_add("float32")
    with pytest.raises(Trap, match="set to float32"):
        b.keep(b.tensor("float16", 16))


def test_an_input_that_is_also_the_output_is_updated_in_place(bench):
    b, x = bench(), np.arange(16, dtype="float32")
    b.kernel.data_move(b.output("float32", 16)[8], b.staged(x), 0, 1, 1, 0, 0)
    simulate(b.build(), [x], [x])
    assert x.tolist() == 2 * list(range(8))


def test_run_in_place_leaves_the_callers_array_alone():
    x = np.arange(16, dtype="float32")
    with ops.emulate() as cann:
        tik = importlib.import_module("tbe.tik")
        k = tik.Tik()
        before, after = (k.Tensor("float32", (16,), tik.scope_gm, name) for name in ("before", "after"))
        half = k.Tensor("float32", (8,), tik.scope_ubuf, "half")
        k.data_move(half, before, 0, 1, 1, 0, 0)
        k.data_move(after[8], half, 0, 1, 1, 0, 0)
        k.BuildCCE("repeat", [before], [after])
        assert cann.run("repeat", x, in_place=True)[0].tolist() == 2 * list(range(8))
    assert x.tolist() == list(range(16))


def test_what_is_missing_says_so(bench):
    b = bench("Ascend310B1")
    with pytest.raises(AttributeError, match=r"stand-in for CANN lacks Tik\.vreduce"):
        b.kernel.vreduce()
    with pytest.raises(Trap, match="does not emulate the Cube"):
        b.tensor("float16", 256, "cbuf")
