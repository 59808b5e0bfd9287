import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_correct, assert_identical, assert_refused, assert_within_twice_torch, call, check_cases

import tbe_ops as ops
from tbe_ops.core import accuracy
from tbe_ops.core.cases import DTYPES
from tbe_ops.operators.rope.cases import rope_case

NAME = "rope"
ROWS = ["in order", "per batch", "positions [S]", "positions [B, S]"]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@check_cases("rope")
def test_check_cases(arguments):
    assert_correct(NAME, arguments)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize("mode", ["half", "interleaved"])
def test_any_shape(mode, layout, rows):
    # Each combination compiles a kernel, so the remaining choices are drawn once for it.
    rng = np.random.default_rng(list(f"{mode} {layout} {rows}".encode()))
    dtype, head = str(rng.choice(DTYPES)), int(rng.choice([2, 6, 34, 64, 96, 256]))
    options = {
        "rotary_dim": 2 * int(rng.integers(1, head // 2 + 1)) if rng.random() < 0.5 else None,
        "per_element": rng.random() < 0.5,
        "table_dtype": str(rng.choice([dtype, "float32"])),
    }

    @given(st.integers(0, 3), st.integers(0, 20), st.integers(0, 20), st.integers(0, 999))
    def holds(batch, second, third, seed):
        case = rope_case((batch, second, third, head), dtype, mode, layout, rows=rows, seed=seed, **options)
        assert_correct(NAME, case.arguments)

    holds()


@pytest.mark.parametrize("dtype", DTYPES)
def test_error_is_at_most_twice_pytorchs(dtype):
    def in_torch(x, cos, sin, **_):
        import torch

        cos, sin = (torch.cat([table, table], -1)[: x.shape[1], None].to(x.dtype) for table in (cos, sin))
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    assert_within_twice_torch(NAME, rope_case((2, 37, 4, 128), dtype).arguments, in_torch)


def test_int32_and_int64_positions_agree():
    arguments = rope_case((2, 5, 3, 8), "float16", rows="positions [B, S]").arguments
    assert_identical(call(NAME, arguments, positions=arguments["positions"].astype("int32")), call(NAME, arguments))


@pytest.mark.parametrize("position", [12, -1, 2**32])
def test_positions_beyond_the_table_are_refused_on_every_call(position):
    arguments = rope_case((2, 5, 3, 8), "float16", rows="positions [B, S]").arguments
    assert_correct(NAME, arguments)
    arguments["positions"][1, 4] = position
    assert_refused(NAME, arguments, {}, ["positions", str(position)])


def test_decoding_one_position_matches_the_whole_sequence():
    arguments = rope_case((2, 5, 3, 8), "float16").arguments
    step = call(NAME, arguments, x=arguments["x"][:, 3:4], positions=np.array([3]))
    assert_identical(step, call(NAME, arguments)[:, 3:4])


@pytest.mark.parametrize("dtype", DTYPES)
def test_tables_are_accurate_at_long_lengths(dtype):
    angles = np.outer(np.arange(131072), 500000.0 ** (-np.arange(0, 8, 2) / 8))
    cos, sin = ops.rope_tables(131072, 8, base=500000.0, dtype=dtype)
    assert cos.dtype == sin.dtype == dtype
    assert accuracy.measure(cos, np.cos(angles)).faults == accuracy.measure(sin, np.sin(angles)).faults == ()


def test_tables_default_to_base_10000_in_float32():
    cos, sin = ops.rope_tables(2, 4)
    assert cos.dtype == np.float32
    np.testing.assert_allclose(np.arctan2(sin, cos), [[0, 0], [1, 0.01]], rtol=1e-6)
    assert ops.rope_tables(0, 4)[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("length", -1), ("length", 2.5), ("rotary_dim", 3), ("rotary_dim", 0), ("base", 0), ("dtype", "int32")],
)
def test_bad_table_arguments_are_refused(name, value):
    assert_refused("rope_tables", {"length": 4, "rotary_dim": 8}, {name: value}, [name, str(value)])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": ones(5, 3, 8)}, ["x", "(5, 3, 8)"]),
        ({"x": ones(2, 5, 3, 7)}, ["7"]),
        ({"mode": "neox"}, ["mode", "neox", "half", "interleaved"]),
        ({"layout": "SBND"}, ["layout", "SBND", "BSND", "BNSD"]),
        ({"rotary_dim": 3}, ["rotary_dim", "3"]),
        ({"rotary_dim": 10}, ["rotary_dim", "10", "8"]),
        ({"rotary_dim": -2}, ["rotary_dim", "-2"]),
        ({"rotary_dim": 4.5}, ["rotary_dim", "4.5"]),
        ({"cos": ones(12, 3), "sin": ones(12, 3)}, ["cos", "3", "4"]),
        ({"cos": ones(4), "sin": ones(4)}, ["cos", "(4,)"]),
        ({"cos": ones(3, 5, 4), "sin": ones(3, 5, 4)}, ["cos", "(3, 5, 4)"]),
        ({"cos": ones(2, 4, 4), "sin": ones(2, 4, 4)}, ["cos", "(2, 4, 4)"]),
        ({"sin": ones(11, 4)}, ["sin", "(11, 4)"]),
        ({"sin": ones(12, 4, dtype="float16")}, ["sin", "float16"]),
        ({"sin": None}, ["sin"]),
        ({"positions": np.arange(4)}, ["positions", "(4,)"]),
        ({"positions": np.zeros((3, 5), "int64")}, ["positions", "(3, 5)"]),
        ({"positions": ones(5)}, ["positions", "float32"]),
        ({"positions": np.arange(5), "cos": ones(2, 5, 4), "sin": ones(2, 5, 4)}, ["positions"]),
    ],
)
def test_bad_arguments_are_refused(changes, words):
    assert_refused(NAME, rope_case((2, 5, 3, 8), "float32").arguments, changes, words)
