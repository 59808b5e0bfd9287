"""Operators as a TBE user writes them, built on the stand-in and executed with `run`."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tbe_ops as ops

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/your-own-operator.md").read_text(), re.S
)


@pytest.fixture
def cann():
    with ops.emulate("Ascend310P3") as entered:
        yield entered


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def unknown(*shape):
    return {"shape": shape, "range": [(1, None) if dim == -1 else (dim, dim) for dim in shape]}


def build_dynamic(mode, ins, compute, params=None):
    """`compute` takes the DSL, the placeholders and the reduce axes, if there are any."""
    from tbe import dsl, tvm
    from tbe.common.context.op_context import OpContext
    from tbe.common.utils.shape_util import variable_shape

    schedules, tensor_lists = [], []
    with OpContext("dynamic"):
        for variant in dsl.classify(ins, mode, params):
            described = [item for item in variant if isinstance(item, dict) and "value" not in item]
            axes = [item if isinstance(item, list) else item["value"] for item in variant[len(described) :]]
            with dsl.compute():
                shapes = variable_shape(described, "elewise" if mode == "broadcast" else mode)
                inputs = [tvm.placeholder(shape, "float32", f"x{i}") for i, shape in enumerate(shapes)]
                outputs = compute(dsl, *inputs, *axes)
            with tvm.target.cce():
                schedules.append(dsl.auto_schedule(outputs))
            tensor_lists.append([*inputs, *outputs])
        dsl.build(schedules, {"name": "k", "tensor_list": tensor_lists})


def build_classic(shape, dtype, compute):
    import te.lang.cce as cce
    from te import tvm

    x = tvm.placeholder(shape, dtype, "x")
    y = compute(cce, x)
    with tvm.target.cce():
        cce.cce_build_code(cce.auto_schedule(y), {"name": "k", "tensor_list": [x, y]})


def assert_results(results, *expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("index", range(2))
def test_the_manuals_examples(index):
    exec(EXAMPLES[index], {})


def test_elewise_for_any_shape(cann):
    build_dynamic("elewise", [unknown(-1, -1)] * 2, lambda dsl, a, b: [dsl.vmul(a, dsl.vabs(b))])
    for x in normal(3, 37), normal(1, 1), normal(9, 4).T:
        assert_results(cann.run("k", x, x), x * abs(x))
    x = normal(3, 4)
    for inputs, message in [
        ((x,), r"2 inputs \(x0, x1\), got 1"),
        ((x, x.astype("float16")), "array of float32, got float16"),
        ((x, [1.0]), "got list"),
        ((x, x.T), r"shape \(3, 4\), got \(4, 3\)"),
        ((x[None], x[None]), r"not for \(1, 3, 4\)"),
    ]:
        with pytest.raises(ops.ArgumentError, match=message):
            cann.run("k", *inputs)
    with pytest.raises(ops.ArgumentError, match="built so far: k"):
        cann.run("other", x)
    with pytest.raises(ops.ArgumentError, match="gives the shapes"):
        cann.run("k", x, x, output_shapes=[(5,)])


def test_broadcast_decided_at_run_time(cann):
    from tbe.common.utils.shape_util import broadcast_shapes

    def subtract(dsl, a, b):
        *_, full = broadcast_shapes(a.shape, b.shape)
        return [dsl.vsub(dsl.broadcast(a, full), dsl.broadcast(b, full))]

    build_dynamic("broadcast", [unknown(-1, -1)] * 2, subtract)
    for a, b in (normal(3, 1), normal(1, 5)), (normal(5), normal(2, 5)):
        assert_results(cann.run("k", a, b), a - b)
    with pytest.raises(ops.ArgumentError, match="cannot broadcast"):
        cann.run("k", normal(2, 3), normal(2, 4))
    with pytest.raises(RuntimeError, match="use broadcast"):
        build_dynamic("broadcast", [unknown(-1, -1)] * 2, lambda dsl, a, b: [dsl.vsub(a, b)])


@pytest.mark.parametrize(("axes", "keepdims"), [([2], False), ([0, 1], True)])
def test_reduce(cann, axes, keepdims):
    ins = [unknown(-1, -1, 6), {"shape": [len(axes)], "value": axes, "rel_pos_to_reduce": "axis"}]
    build_dynamic("reduce", ins, lambda dsl, x, axes: [dsl.reduce_min(x, axes, keepdims)], {"keepdims": keepdims})
    x = normal(3, 5, 6)
    assert_results(cann.run("k", x), x.min(tuple(axes), keepdims=keepdims))


def test_tuple_reduce(cann):
    ins = [unknown(-1, -1, 6), [0, 1]]
    build_dynamic("tuple_reduce", ins, lambda dsl, x, axes: dsl.tuple_sum([x, dsl.vmul(x, x)], axes))
    x = normal(3, 5, 6)
    assert_results(cann.run("k", x), x.sum((0, 1)), (x * x).sum((0, 1)))
    with pytest.raises(RuntimeError, match="does not fit the pattern TupleReduce"):
        build_dynamic("tuple_reduce", ins, lambda dsl, x, axes: [dsl.reduce_sum(x, axes), dsl.reduce_max(x, axes)])


def test_a_norm_that_also_returns_a_statistic(cann):
    def softmax(dsl, x, axes):
        top = dsl.reduce_max(x, axes, True)
        powers = dsl.vexp(dsl.vsub(x, dsl.broadcast(top, x.shape)))
        return [dsl.vdiv(powers, dsl.broadcast(dsl.reduce_sum(powers, axes, True), x.shape)), top]

    build_dynamic("norm", [unknown(-1, -1, -1), [2]], softmax)
    for x in normal(2, 3, 21), normal(2, 3, 1):
        assert_results(cann.run("k", x), np.exp(x) / np.exp(x).sum(2, keepdims=True), x.max(2, keepdims=True))


def test_te_rounds_to_float16_silently_and_the_classic_scheduler_converts_back():
    x = normal(4, 6)
    with ops.emulate("Ascend910A") as cann:
        build_classic([24], "float32", lambda cce, x: cce.vrelu(x))
    np.testing.assert_array_equal(
        cann.run("k", x)[0], np.maximum(x, 0).astype("float16").astype("float32"), strict=True
    )


def test_fusion_manager_registers_a_static_compute(cann):
    from tbe.common.register import get_op_compute
    from te.platform.fusion_manager import fusion_manager

    fusion_manager.register("Mine")(normal)
    assert get_op_compute("Mine", "static").get_func() is normal


@pytest.mark.parametrize(
    "statement", ["import te.lang.dynamic", "from tbe.dsl import conv", "from topi import generic", "tbe.dsl.gemm"]
)
def test_what_is_missing_says_so(cann, statement):
    with pytest.raises((ImportError, AttributeError), match=r"stand-in.* lack"):
        exec(statement, {"tbe": importlib.import_module("tbe")})


def test_te_is_gone_after_the_block():
    with ops.emulate():
        importlib.import_module("te.lang.cce")
    assert not [name for name in sys.modules if name.partition(".")[0] == "te"]
