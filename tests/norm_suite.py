"""The tests that all four norms share. Each norm's file subclasses `NormSuite`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_correct, assert_identical, assert_refused, assert_within_twice_torch, call

import tbe_ops as ops
from tbe_ops.core.cases import DTYPES, stored
from tbe_ops.operators.judging import as_tuple
from tbe_ops.operators.norms.cases import norm_case

STORAGES = [
    ("ND", "ND"),
    ("NCHW", "NCHW"),
    ("NHWC", "NCHW"),
    ("NC1HWC0", "NCHW"),
    ("NC1HWC0", "NHWC"),
    ("FRACTAL_NZ", "ND"),
]


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


class NormSuite:
    name: str
    inputs: tuple[str, ...]

    def arguments(self, shape, dtype="float16", *where, **options):
        return norm_case(self.inputs, shape, dtype, *where, **options).arguments

    def well_conditioned(self, shape, dtype, axis=-1, format="ND", ori_format="ND", *, seed):
        """Values whose float32 sum is exact: a short row of near-equal sums would magnify that rounding."""
        arguments = self.arguments(shape, dtype, axis, seed=seed)
        for name in {"x", "residual"} & set(self.inputs):
            rounded = np.round(arguments[name].astype(np.float64) * 2**16) / 2**16
            arguments[name] = stored(rounded.astype(dtype), format, ori_format)
        return arguments

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_any_shape(self, dtype):
        @given(st.integers(0, 3), st.integers(0, 40), st.integers(1, 70) | st.integers(1, 2100), st.integers(0, 999))
        def holds(batch, length, width, seed):
            assert_correct(self.name, self.well_conditioned((batch, length, width), dtype, seed=seed))

        holds()

    @pytest.mark.parametrize(("format", "ori_format"), STORAGES)
    def test_any_axes_in_any_format(self, format, ori_format):
        # Each example compiles a kernel. Drawn from a generator, so that none is spent on the simplest case.
        rng = np.random.default_rng(list(f"{self.name} {format} {ori_format}".encode()))
        for seed in range(1 if format in ("NCHW", "NHWC") else 3):
            rank = 4 if ori_format != "ND" else int(rng.integers(2, 5))
            shape = tuple(int(length) for length in rng.choice([1, 2, 3, 5, 16, 17, 35], rank))
            axis = tuple(sorted(int(index) for index in rng.choice(rank, rng.integers(1, rank + 1), replace=False)))
            assert_correct(self.name, self.well_conditioned(shape, DTYPES[seed], axis, format, ori_format, seed=seed))

    @pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0), (1, 1), (3, 16), (2, 50)])
    def test_padded_formats_take_any_batch(self, batch, length):
        assert_correct(self.name, self.arguments((batch, length, 40), "float16", -1, "FRACTAL_NZ"))
        assert_correct(self.name, self.arguments((batch, 19, length, 7), "float16", 1, "NC1HWC0", "NCHW"))

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_error_is_at_most_twice_pytorchs(self, dtype):
        assert_within_twice_torch(self.name, self.arguments((2, 64, 768), dtype), self.in_torch)

    def test_float32_weights_with_bfloat16_x(self):
        assert_correct(self.name, self.arguments((2, 9, 100), "bfloat16", weight_dtype="float32"))

    def test_each_weight_is_optional(self):
        for name in {"gamma", "beta"} & set(self.inputs):
            assert_correct(self.name, self.arguments((2, 9, 100)), **{name: None})

    def test_negative_axes_count_from_the_end(self):
        arguments = self.arguments((2, 9, 100))
        for axis in (2, (2,), (-1,), np.int64(2)):
            assert_identical(call(self.name, arguments, axis=axis), call(self.name, arguments, axis=-1))

    def test_epsilon_and_its_default_reach_the_kernel(self):
        arguments = self.arguments((2, 9, 100), "float32")
        small = {name: arguments[name] / 1024 for name in {"x", "residual"} & set(self.inputs)}
        for epsilon in ({}, {"epsilon": 1e-12}, {"epsilon": 0.25}):
            assert_correct(self.name, arguments, **small, **epsilon)

    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_a_bad_value_spoils_only_its_own_row(self, poison):
        arguments = self.arguments((1, 9, 100))
        clean = as_tuple(call(self.name, arguments))[0]
        arguments["x"][0, 4, 50] = poison
        y = as_tuple(call(self.name, arguments))[0]
        assert np.isnan(y[0, 4, 50])
        assert_identical(np.delete(y, 4, axis=1), np.delete(clean, 4, axis=1))

    def test_out_may_be_a_formatted_x(self):
        arguments = self.arguments((2, 19, 5, 7), "float16", 1, "NC1HWC0", "NCHW")
        expected = as_tuple(call(self.name, arguments))[0]
        call(self.name, arguments, out=arguments["x"])
        assert_identical(arguments["x"], expected)

    @pytest.mark.parametrize(
        ("changes", "words"),
        [
            ({"axis": 3}, ["axis", "3"]),
            ({"axis": -4}, ["axis", "-4"]),
            ({"axis": (2, -1)}, ["axis"]),
            ({"axis": ()}, ["axis"]),
            ({"axis": 1.5}, ["axis", "1.5"]),
            ({"axis": "last"}, ["axis", "last"]),
            ({"axis": None}, ["axis", "None"]),
            ({"epsilon": -1.0}, ["epsilon", "-1"]),
            ({"epsilon": float("nan")}, ["epsilon", "nan"]),
            ({"epsilon": float("inf")}, ["epsilon", "inf"]),
            ({"epsilon": 10**400}, ["epsilon"]),
            ({"epsilon": "small"}, ["epsilon", "small"]),
            ({"gamma": ones(7)}, ["gamma", "7", "8"]),
            ({"gamma": ones(3, 8)}, ["gamma", "(3, 8)"]),
            ({"gamma": ones(8, dtype="bfloat16")}, ["gamma", "bfloat16"]),
            ({"x": ones()}, ["x"]),
        ],
    )
    def test_bad_arguments_are_refused(self, changes, words):
        assert_refused(self.name, self.arguments((2, 3, 8)), changes, words)

    @pytest.mark.parametrize(("good", "bad"), [(2, 2.0), ((2,), (2.0,)), ([2], [2.0])])
    def test_a_bad_axis_is_refused_after_an_equal_good_one(self, good, bad):
        arguments = self.arguments((2, 3, 8))
        assert_correct(self.name, arguments, axis=good)
        assert_refused(self.name, arguments, {"axis": bad}, ["axis", "2.0"])


class AddNormSuite(NormSuite):
    def test_the_sum_is_rounded_once(self):
        arguments = self.arguments((2, 9, 100))
        assert_identical(call(self.name, arguments)[1], arguments["x"] + arguments["residual"])

    def test_the_unrounded_sum_is_normalised(self):
        arguments = self.arguments((1, 2, 100))
        # In float16 these sums would be multiples of 2, and then infinite.
        assert_correct(self.name, arguments, x=np.full((1, 2, 100), 3000, "float16"))
        large = np.linspace(40000, 60000, 200).astype("float16").reshape(1, 2, 100)
        y, total = assert_correct(self.name, arguments, x=large, residual=large)
        assert np.isfinite(y).all() and np.isinf(total).all()

    @pytest.mark.parametrize("targets", [("x", "residual"), ("residual", "x")])
    def test_out_may_be_both_inputs(self, targets):
        arguments = self.arguments((2, 33, 1000))
        expected = call(self.name, arguments)
        out = tuple(arguments[name] for name in targets)
        y, total = call(self.name, arguments, out=out)
        assert y is out[0] and total is out[1]
        assert_identical(out, expected)

    def test_bad_residuals_and_output_pairs_are_refused(self):
        arguments, y = self.arguments((2, 3, 8)), ones(2, 3, 8)
        for changes, words in [
            ({"residual": None}, ["residual"]),
            ({"residual": ones(3, 8)}, ["residual", "(3, 8)", "(2, 3, 8)"]),
            ({"residual": ones(2, 3, 8, dtype="float32")}, ["residual", "float32"]),
            ({"residual": ops.to_format(y, "FRACTAL_NZ")}, ["residual", "FRACTAL_NZ"]),
            ({"out": (y, y)}, ["out"]),
            ({"out": (y, ones(2, 3, 9))}, ["out", "(2, 3, 9)"]),
            ({"out": (y, y.copy(), y.copy())}, ["out"]),
        ]:
            assert_refused(self.name, arguments, changes, words)
