import inspect
import pickle

import numpy as np
import pytest
from unusual import FLOATS, HALVES, POOL

import tbe_ops as ops
from tbe_ops.core.binding import Layout, Relation, bind_declared, infer
from tbe_ops.core.declarations import Attribute, Declaration, Input, Output, attributes_from_options, forms


def halves(*shapes):
    return [None if shape is None else Layout("float16", shape) for shape in shapes]


def outputs(declaration, shapes, **options):
    found, _ = infer(declaration, halves(*shapes), attributes_from_options(declaration, options))
    return [(layout.dtype, layout.shape) for layout in found]


def test_outputs_follow_arithmetic_on_named_sizes():
    assert outputs(HALVES, [(3, 5, 7, 12), None], parts=3) == [("float16", (3, 5, 7, 4)), ("float32", (7, 10))]
    assert outputs(HALVES, [(-1, 12), (1, -1)]) == [("float16", (-1, 6)), ("float32", (-1, 10))]


def test_outputs_follow_the_axes_that_an_attribute_names():
    rest = [("float32", (2, 1, 4)), ("int64", ())]
    assert outputs(POOL, [(2, 3, 4), (2, 4)], over=(-1, 0)) == [("float16", (1, 3, 1)), *rest]
    assert outputs(POOL, [(-1, 3, -1), (2, 4)], over=(0, 2), keep=False) == [("float16", (3,)), *rest]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 7), None], "with W = 7, parts = 2, 7 is not divisible by 2"),
        ([(3, 0), None], "with W = 0, a size would be -2"),
        ([(8,), None], r"packed has shape \(8,\); it must be \[B, ..., W\]"),
        ([(3, 8), (2, 8)], r"extra has shape \(2, 8\); .* it must be \[1\|B, >=W\] with B = 3, W = 8"),
        ([(3, 8), (3, 7)], r"extra has shape \(3, 7\)"),
        ([None, (3, 8)], "packed is missing"),
    ],
)
def test_a_refusal_names_the_sizes(shapes, message):
    with pytest.raises(ops.ArgumentError, match=message):
        outputs(HALVES, shapes)


def test_a_kernel_is_compiled_for_the_sizes_in_arithmetic_and_serves_the_others():
    binding = bind_declared(HALVES, halves((3, 5, 7, 12), (1, 20)), {"parts": 2})
    assert [spec.shape for spec in binding.view.inputs] == [(3, "...", 12), ("extra.0", "extra.1")]
    assert [spec.shape for spec in binding.view.outputs] == [(3, "...", 6), (7, 10)]
    assert binding.view.sizes["..."] == 35
    assert binding.open_output_dims() == [[None, (0, 1), (0, 2), None], [None, None]]
    assert binding.conditions == [((1, 0), Relation.IS_ONE_OR_EQUALS, (0, 0)), ((1, 1), Relation.IS_AT_LEAST, (0, 3))]


def test_an_integer_may_name_an_axis_or_give_a_size():
    attributes = [Attribute("axis", -1, axes_of="x"), Attribute("k", 2)]
    results = [Output("rest", "x", forms.reduced("axis")), Output("top", "x", "k")]
    declaration = Declaration("Top", "top", "", [Input("x", FLOATS)], results, attributes)
    assert outputs(declaration, [(2, 3, 4)], axis=1) == [("float16", (2, 4)), ("float16", (2,))]
    with pytest.raises(ops.ArgumentError, match="k = -3, a size would be -3"):
        outputs(declaration, [(2, 3, 4)], k=-3)


def test_a_size_that_the_check_reads_is_not_left_open():
    declaration = Declaration("Even", "even", "", [X], [Y], check=lambda sizes, _: sizes["K"])
    assert bind_declared(declaration, halves((3, 4)), {}).open_axes == ([0],)


X, Y = Input("x", FLOATS, "..., K"), Output("y", "x")


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"outputs": [Output("x", "x")]}, "'x' .* is used twice"),
        ({"outputs": [Output("out", "x")]}, "'out' .* is reserved"),
        ({"outputs": []}, "needs an input and an output"),
        ({"outputs": [Output("y", "half", "K")]}, "dtype 'half'"),
        ({"outputs": [Output("y", "x", "N")]}, "'N' needs a size that no earlier input gives"),
        ({"outputs": [Output("y", "x", "1|K")]}, "not one value"),
        ({"outputs": [Output("y", "x", forms.like("z"))]}, "comes from 'z'"),
        ({"outputs": [Output("y", "x", forms.reduced("axes"))]}, "comes from 'axes'"),
        ({"outputs": [Output("y", "x", forms.sizes("K", mode="a"))]}, "never holds"),
        ({"outputs": [Output("y", "x", dtype_attribute="dtype")]}, "'dtype' must be an attribute"),
        ({"inputs": [X, Input("a", "x", optional=True), Input("b", "x")]}, "required inputs must come first"),
        ({"attributes": [Attribute("mode", "a")]}, "needs choices"),
        ({"attributes": [Attribute("scales", [1.0])]}, "no bool, int"),
        ({"attributes": [Attribute("a", 1), Attribute("b", int)]}, "required attributes must come first"),
        ({"attributes": [Attribute("lambda", 1.0)]}, "'lambda' is no identifier"),
        ({"attributes": [Attribute("cap", float("inf"))]}, "not finite"),
        ({"attributes": [Attribute("axis", -1)]}, "axis needs axes_of"),
        ({"known_on_chip": ["N"]}, "'N' is to be known"),
    ],
)
def test_a_faulty_declaration_is_refused(changes, fault):
    with pytest.raises(ValueError, match=f"the declaration of Bad: .*{fault}"):
        Declaration("Bad", "bad", "", **{"inputs": [X], "outputs": [Y], **changes})


@pytest.mark.parametrize("text", ["..., ...", "K ** 2", "1.5", "K,", "f(K)"])
def test_a_shape_that_cannot_be_read_is_refused(text):
    with pytest.raises(ValueError, match="the s"):
        forms.sizes(text)


def test_a_function_has_a_real_signature_docstring_and_source():
    assert str(inspect.signature(ops.rms_norm)).startswith("(x: Any, gamma: Any = None, *, axis: int | ")
    assert ops.rms_norm.__doc__.startswith("x / sqrt(mean(x²) + epsilon)")
    assert "def rms_norm(" in inspect.getsource(ops.rms_norm)
    assert pickle.loads(pickle.dumps(ops.rms_norm)) is ops.rms_norm
    with pytest.raises(TypeError, match=r"rms_norm\(\) got an unexpected keyword argument 'eps'"):
        ops.rms_norm(np.ones(2, "float32"), eps=1)
