"""The norms as CANN calls them: entry function, `check_supported` and `op_select_format`."""

import inspect
import itertools
import json
import math
from random import Random

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import combinations_on, declarations
from tbe_ops.core.locations import OP_INFO
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.apache_tvm import te, tvm

STEMS = ("fused_layer_norm", "fused_rms_norm", "fused_add_layer_norm", "fused_add_rms_norm")
SOCS = ("Ascend910B1", "Ascend910A", "Ascend310P3", "Ascend310B1")

# By the formats of x and gamma: x's logical shape, its original format, and the axes. Blocked lengths leave padding.
EXAMPLES = {
    ("ND", "ND"): ((-1, -1, 70), "ND", [-1]),
    ("NCHW", "ND"): ((-1, 35, -1, -1), "NCHW", [1]),
    ("NHWC", "ND"): ((-1, -1, -1, 35), "NHWC", [3]),
    ("NC1HWC0", "ND"): ((-1, -1, -1, 35), "NHWC", [-1]),
    ("NC1HWC0", "NC1HWC0"): ((-1, 35, 3, 5), "NCHW", [1, 2, 3]),
    ("FRACTAL_NZ", "ND"): ((-1, -1, 70), "ND", [-1]),
    ("FRACTAL_NZ", "FRACTAL_NZ"): ((-1, 21, 70), "ND", [-2, -1]),
}

each_norm = pytest.mark.parametrize("stem", STEMS)


def tensor(ori_shape, dtype="float16", format="ND", ori_format="ND"):
    """A tensor as CANN describes it."""

    def blocks(length):
        return -1 if length == -1 else math.ceil(length / 16)

    shape = ori_shape
    if format == "FRACTAL_NZ":
        shape = (*ori_shape[:-2], blocks(ori_shape[-1]), blocks(ori_shape[-2]), 16, 16)
    elif format == "NC1HWC0":
        n, c, h, w = (ori_shape[ori_format.index(letter)] for letter in "NCHW")
        shape = (n, blocks(c), h, w, 16)
    ranges = [(1, None) if length < 0 else (length, length) for length in shape]
    return {
        "shape": shape,
        "ori_shape": ori_shape,
        "format": format,
        "ori_format": ori_format,
        "dtype": dtype,
        "range": ranges,
    }


def parameter_shape(shape, axes):
    return tuple(length if {axis, axis - len(shape)} & set(axes) else 1 for axis, length in enumerate(shape))


def arguments(stem, x, gamma=None, axes=(-1,), epsilon=1e-5, **others):
    """Positional arguments in op info's order. beta is like gamma, and the rest like x, unless they are given."""
    declaration = declarations()[stem.removeprefix("fused_")]
    tensors = {"gamma": gamma, "beta": gamma, **others}
    return [*(tensors.get(item.name, x) for item in declaration.tensors), axes, epsilon]


def build(stem, args, soc="Ascend910B1", mode="dynamic"):
    with emulate(soc) as emulation:
        from tbe.common.context.op_context import OpContext
        from tbe.common.register import get_operator

        load_impl(stem)
        with OpContext(mode):
            get_operator(declarations()[stem.removeprefix("fused_")].op_type).get_func()(*args, "kernel")
    return emulation.kernels["kernel"]


def ask(stem, function, args, soc="Ascend910B1"):
    with emulate(soc):
        return getattr(load_impl(stem), function)(*args)


def listed_combinations(stem, soc):
    return [tuple(row.values()) for row in combinations_on(declarations()[stem.removeprefix("fused_")], find_chip(soc))]


def offered_combinations(stem, args, soc="Ascend910B1"):
    table = json.loads(ask(stem, "op_select_format", args, soc))
    entry = next(iter(json.loads((OP_INFO / f"{stem}.json").read_text()).values()))
    assert {group: keys["name"] for group, keys in table.items()} == {
        group: keys["name"] for group, keys in entry.items() if "name" in keys
    }
    assert all(keys["unknownshape_format"] == keys["format"] for keys in table.values())
    columns = (zip(keys["dtype"].split(","), keys["format"].split(","), strict=True) for keys in table.values())
    return list(zip(*columns, strict=True))


@each_norm
@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("mode", ["dynamic", "static"])
@pytest.mark.parametrize("share", [4, pytest.param(1, marks=pytest.mark.slow)], ids=["a quarter", "all"])
def test_the_listed_combinations_build(stem, soc, mode, share):
    declaration, listed = declarations()[stem.removeprefix("fused_")], listed_combinations(stem, soc)
    for combination in Random(stem + soc + mode).sample(listed, len(listed) // share):
        shape, ori_format, axes = EXAMPLES[combination[0][1], combination[len(declaration.inputs) - 1][1]]
        if mode == "static":
            shape = tuple(5 if length == -1 else length for length in shape)
        tensors = [
            tensor(parameter_shape(shape, axes) if item.optional else shape, dtype, format, ori_format)
            for item, (dtype, format) in zip(declaration.tensors, combination, strict=True)
        ]
        assert ask(stem, "check_supported", [*tensors, axes, 1e-5], soc) == (True, "")
        kernel = build(stem, [*tensors, axes, 1e-5], soc, mode)
        if mode == "static" and combination[0][1] in ("ND", "NHWC"):  # rows along the last stored axis are in TIK
            assert [item.dtype for item in (*kernel.inputs, *kernel.outputs)] == [dtype for dtype, _ in combination]
            assert not kernel.flowtable
            continue
        for case in kernel.variants:
            assert case.pattern == "Norm"
            assert [str(item.dtype) for item in case.tensor_list] == [dtype for dtype, _ in combination]


@each_norm
@pytest.mark.parametrize("function", [None, "check_supported", "op_select_format"])
def test_arguments_and_defaults_follow_op_info(stem, function):
    declaration = declarations()[stem.removeprefix("fused_")]
    with emulate():
        parameters = list(inspect.signature(getattr(load_impl(stem), function or stem)).parameters.values())
    expected = [(attribute.name, attribute.default) for attribute in declaration.attributes] + [("kernel_name", stem)]
    assert [(item.name, item.default) for item in parameters[len(declaration.tensors) :]] == expected


@pytest.mark.parametrize("given", [(), ("gamma",), ("beta",)])
def test_an_absent_input_is_no_kernel_argument(given):
    args = arguments("fused_add_layer_norm", tensor((-1, 70)), beta=None)
    for name in given:
        args[2 + (name == "beta")] = tensor((70,))
    (case,) = build("fused_add_layer_norm", args).variants
    assert [str(item.op.name) for item in case.inputs] == ["x", "residual", *given]


@each_norm
def test_gamma_supplies_an_unknown_length(stem):
    (case,) = build(stem, arguments(stem, tensor((-1, -1)), tensor((513,)))).variants
    assert case.axis_map.storage_shape == (-1, 513)


def test_unknown_dimensions_keep_their_ranges():
    x = {**tensor((-1, 70)), "range": [(2, 64), (70, 70)]}
    (case,) = build("fused_rms_norm", arguments("fused_rms_norm", x)).variants
    assert case.axis_map.storage_range == ((2, 64), (70, 70))


def run(kernel, shape, memories):
    """Run the case for the storage `shape` on flat float32 memory, as a chip would."""
    case = kernel.select(shape)
    shapes = case.tensor_shapes(shape)
    memories = memories + [np.full(shape, np.nan, "float32").ravel() for _ in case.outputs]
    arrays = [
        tvm.runtime.tensor(memory[: math.prod(view)].reshape(view))
        for memory, view in zip(memories, shapes, strict=True)
    ]
    tvm.compile(te.create_prim_func(case.tensor_list), target={"kind": "llvm", "opt-level": 0})(*arrays)
    return [array.numpy().ravel() for array in arrays[len(case.inputs) :]]


def memory(array, format, ori_format, padding):
    """The array's elements in storage order, with `padding` wherever it has none."""
    if format == "ND":
        return array.astype("float32").ravel()
    data, is_real = (
        ops.to_format(values.astype("float32"), format, ori_format=ori_format).data.ravel()
        for values in (array, np.ones_like(array))
    )
    return np.where(is_real, data, np.float32(padding))


def axis_sets(rank):
    return [axes for count in range(1, rank + 1) for axes in itertools.combinations(range(rank), count)]


@pytest.mark.parametrize(
    ("format", "ori_format", "shape", "axes"),
    [
        *(("NC1HWC0", "NCHW", (2, 19, 3, 4), axes) for axes in axis_sets(4)),
        *(("NC1HWC0", "NHWC", (2, 3, 4, 19), axes) for axes in axis_sets(4)),
        *(("FRACTAL_NZ", "ND", (2, 21, 35), axes) for axes in axis_sets(3) if axes not in [(0, 1), (0, 2)]),
        ("NC1HWC0", "NCHW", (2, 3, 3, 4), (1,)),
        ("NC1HWC0", "NCHW", (2, 32, 3, 4), (0, 1)),
        ("FRACTAL_NZ", "ND", (2, 21, 32), (0, 2)),
        ("ND", "ND", (2, 3, 4, 5), (1, 3)),
        ("ND", "ND", (2, 7, 1), (1,)),
        ("ND", "ND", (3, 1), (1,)),
    ],
    ids=str,
)
def test_the_merged_graph_is_right_with_gamma_in_the_offered_format(format, ori_format, shape, axes):
    stem = "fused_add_layer_norm"
    random = np.random.default_rng(0)
    x, residual = random.normal(3, 1, (2, *shape)).astype("float32")
    gamma, beta = random.normal(0, 1, (2, *parameter_shape(shape, axes))).astype("float32")
    total = x.astype("float64") + residual
    centred = total - total.mean(axes, keepdims=True)
    y = centred / np.sqrt(total.var(axes, keepdims=True) + 1e-5) * gamma + beta

    def describe(x_format, gamma_format):
        padded = {"NC1HWC0": [ori_format.find("C")], "FRACTAL_NZ": [1, 2], "ND": []}[format]
        dynamic = tuple(length if axis in (*axes, *padded) else -1 for axis, length in enumerate(shape))
        x_info = tensor(dynamic, "float32", x_format, ori_format)
        return arguments(stem, x_info, tensor(gamma.shape, "float32", gamma_format, ori_format), axes)

    (gamma_format,) = {row[2][1] for row in offered_combinations(stem, describe("ND", "ND")) if row[0][1] == format}
    inputs = [memory(array, format, ori_format, np.nan) for array in (x, residual)]
    # An ND gamma is read to the end of its last block.
    beyond = np.full(15 * gamma.size, np.nan, "float32")
    inputs += [np.append(memory(array, gamma_format, ori_format, np.nan), beyond) for array in (gamma, beta)]
    stored_shape = tensor(shape, "float32", format, ori_format)["shape"]
    results = run(build(stem, describe(format, gamma_format)), stored_shape, inputs)
    for result, expected in zip(results, (y, total), strict=True):
        np.testing.assert_allclose(result, memory(expected, format, ori_format, 0), rtol=0, atol=1e-5)


def test_axes_follow_a_tensor_that_cann_has_transposed():
    x = {**tensor((-1, 5, 7, 35), ori_format="NHWC"), "format": "NCHW", "shape": (-1, 35, 5, 7)}
    (case,) = build("fused_rms_norm", arguments("fused_rms_norm", x, tensor((35,)))).variants
    assert [case.axis_map.axis_groups[axis] for axis in case.axis_map.reduce_axes] == [(1,)]


@each_norm
@pytest.mark.parametrize("soc", SOCS)
def test_the_offered_combinations_are_exactly_those_in_op_info(stem, soc):
    offered = set()
    for shape, ori_format, axes in EXAMPLES.values():
        x, gamma = (tensor(item, ori_format=ori_format) for item in (shape, parameter_shape(shape, axes)))
        offered.update(offered_combinations(stem, arguments(stem, x, gamma, axes), soc))
    assert offered == set(listed_combinations(stem, soc))


@pytest.mark.parametrize(
    ("shape", "ori_format", "axes", "gamma_shape", "formats"),
    [
        ((-1, 70), "ND", [-1], (70,), {"ND", "FRACTAL_NZ"}),
        ((70,), "ND", [-1], (70,), {"ND"}),
        ((-2,), "ND", [-1], (70,), {"ND"}),
        ((2, 21, 35), "ND", [0, 2], (2, 35), {"ND"}),
        ((-1, 35, 3, 5), "NCHW", [1], (35,), {"ND", "NCHW", "NC1HWC0", "FRACTAL_NZ"}),
        ((-1, -1, 3, 5), "NCHW", [3], (5,), {"ND", "NCHW", "FRACTAL_NZ"}),
        ((-1, 3, 5, 35), "NHWC", [1, 2, 3], (3, 5, 35), {"ND", "NHWC", "FRACTAL_NZ"}),
    ],
)
def test_a_blocked_format_is_offered_only_where_it_builds(shape, ori_format, axes, gamma_shape, formats):
    args = arguments("fused_rms_norm", tensor(shape, ori_format=ori_format), tensor(gamma_shape), axes)
    assert {row[0][1] for row in offered_combinations("fused_rms_norm", args)} == formats


ROWS = tensor((-1, 70))
IMAGE = tensor((2, 35, 3, 5), format="NC1HWC0", ori_format="NCHW")


@each_norm
@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"x": tensor((4, 8), "int32")}, "x is int32"),
        ({"x": tensor((-2,))}, "rank must be known"),
        ({"x": tensor((0, 8))}, "is empty"),
        ({"x": tensor((-1, -1))}, "the size of its axis . must be known"),
        ({"x": tensor((-1, 70), format="FRACTAL_NZ"), "axes": [0]}, "the size of its axis . must be known"),
        ({"x": tensor((2, -1, 3, 5), format="NC1HWC0", ori_format="NCHW")}, "axis 1 .* is padded in NC1HWC0"),
        ({"x": tensor((21, -1), format="FRACTAL_NZ"), "axes": [0]}, "axis 1 .* is padded in FRACTAL_NZ"),
        ({"x": tensor((4, 8), format="FRACTAL_Z")}, "x is in FRACTAL_Z, but must be in ND"),
        ({"x": {**IMAGE, "ori_format": "ND"}}, "4-D NCHW or NHWC original"),
        ({"x": {**IMAGE, "shape": (2, 5, 3, 5, 8)}}, r"must be stored as \[2, 3, 3, 5, 16\]"),
        ({"x": {**tensor((8,)), "format": "FRACTAL_NZ"}}, "2 or more dimensions"),
        ({"x": ROWS, "axes": [2]}, "one or more from -2 to 1"),
        ({"x": ROWS, "axes": []}, "one or more from -2 to 1"),
        ({"x": ROWS, "axes": None}, "axes is None"),
        ({"x": ROWS, "axes": [1, -1]}, "names an axis of x .* twice"),
        ({"x": ROWS, "epsilon": -1e-5}, "epsilon is .*; it must be"),
        ({"x": ROWS, "epsilon": None}, "epsilon is .*; it must be"),
        ({"x": ROWS, "y": tensor((-1, 70), "float32")}, "y has dtype float32"),
        ({"x": ROWS, "y": tensor((-1, 70), format="FRACTAL_NZ")}, "y is .* must be like x"),
        ({"x": ROWS, "gamma": tensor((70,), "bfloat16")}, "gamma has dtype bfloat16.* float16 or float32"),
        ({"x": ROWS, "gamma": tensor((71,))}, r"gamma has shape \(71,\).* must be \(70,\)"),
        ({"x": ROWS, "gamma": tensor((2, 70))}, r"gamma has shape \(2, 70\)"),
        ({"x": IMAGE, "gamma": tensor((35, 3, 5)), "axes": [1, 2, 3]}, "gamma.* is not stored in the order"),
        ({"x": IMAGE, "gamma": tensor((2, 35)), "axes": [0, 1]}, "gamma.* is not stored in the order"),
        ({"x": ROWS, "gamma": tensor((1, 70), format="FRACTAL_NZ")}, "gamma.* is not stored in the order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_built_is_refused_with_its_reason(stem, given, reason):
    args = arguments(stem, **given)
    supported, why = ask(stem, "check_supported", args)
    assert supported is False
    with pytest.raises(RuntimeError, match=reason) as raised:
        build(stem, args)
    assert str(raised.value) == why


@pytest.mark.parametrize("soc", ["Ascend910A", "Ascend310P3"])
def test_bfloat16_is_refused_on_chips_without_it(soc):
    args = arguments("fused_rms_norm", tensor((-1, 70), "bfloat16"))
    assert ask("fused_rms_norm", "check_supported", args, soc) == (
        False,
        "x is bfloat16, but on this chip it must be float16 or float32",
    )


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"x": ROWS, "residual": tensor((-1, 1))}, "residual has shape (-1, 1); for x of shape (-1, 70)"),
        ({"x": ROWS, "residual": tensor((-1, 70), "float32")}, "residual has dtype float32"),
        ({"x": tensor((-1, -1)), "gamma": tensor((70,)), "beta": tensor((71,))}, "beta has shape (71,)"),
        ({"x": tensor((2,) * 7, format="FRACTAL_NZ")}, "at most 8"),
    ],
)
def test_the_inputs_must_agree_and_fit_the_tiling(given, reason):
    supported, why = ask("fused_add_layer_norm", "check_supported", arguments("fused_add_layer_norm", **given))
    assert supported is False
    assert reason in why
