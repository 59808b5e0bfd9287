"""What holds for a call of any operator. A new operator is covered through the first case of its reference."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    VIEWS,
    WRITABLE_VIEWS,
    assert_correct,
    assert_identical,
    assert_refused,
    call,
    compilations,
    first_input,
    to_torch,
)

import tbe_ops as ops
from tbe_ops.operators.judging import as_tuple, plan
from tbe_ops.operators.registry import operators

NOT_PRODUCTS = [name for name, each in operators().items() if not each.declaration.uses_cube]

every_operator = pytest.mark.parametrize("name", operators())


def example(name, dtype="float16"):
    return next(case.arguments for _, case in plan([name]) if case.label.startswith(dtype))


def call_on(name, arguments, x, **changes):
    """With `x` as the first input."""
    return call(name, arguments | {first_input(name): x}, **changes)


def arrays(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def with_length(arguments, length):
    """The inputs shaped like the first, repeated or cut to `length` along the first axis."""
    shape = next(iter(arguments.values())).shape
    like_x = {name: value for name, value in arrays(arguments).items() if value.shape == shape}
    return arguments | {name: np.resize(value, (length, *shape[1:])) for name, value in like_x.items()}


@every_operator
def test_the_reference_has_the_public_signature(name):
    operator = operators()[name]
    public = inspect.signature(operator.function).parameters
    own = inspect.signature(getattr(operator.part("reference"), name)).parameters
    assert {name: each.kind for name, each in own.items()} == {
        name: each.kind for name, each in public.items() if name not in ("out", "backend", "soc")
    }


@every_operator
@pytest.mark.parametrize("view", VIEWS)
def test_the_memory_layout_of_an_input_does_not_matter(name, view):
    arguments = example(name)
    for key, array in arrays(arguments).items():
        assert_correct(name, arguments, **{key: VIEWS[view](array)})


@every_operator
def test_a_broadcast_input(name):
    arguments = example(name)
    for key, array in arrays(arguments).items():
        assert_correct(name, arguments, **{key: np.broadcast_to(array[:1], array.shape)})


@every_operator
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_dlpack_inputs(name, dtype):
    arguments = example(name, dtype)
    tensors = {key: to_torch(array) for key, array in arrays(arguments).items()}
    expected = call(name, arguments)
    assert_identical(call(name, arguments, **tensors), expected)
    assert_identical(call_on(name, arguments, tensors[first_input(name)].mT.contiguous().mT), expected)


@every_operator
@pytest.mark.parametrize("view", ["dense", *WRITABLE_VIEWS])
def test_out_is_filled_and_returned(name, view):
    arguments = example(name)
    expected = as_tuple(call(name, arguments))
    out = WRITABLE_VIEWS.get(view, np.copy)(np.full_like(expected[0], np.nan))
    result = as_tuple(call(name, arguments, out=out))
    assert result[0] is out
    assert_identical(result, expected)


@every_operator
def test_nothing_around_out_is_written(name):
    arguments = example(name)
    y = as_tuple(call(name, arguments))[0]
    memory = np.full(y.size + 512, 7, y.dtype)
    call(name, arguments, out=memory[256:-256].reshape(y.shape))
    assert (memory[:256] == 7).all() and (memory[-256:] == 7).all()


@pytest.mark.parametrize("name", NOT_PRODUCTS)
@pytest.mark.parametrize("view", ["dense", "strided"])
def test_out_may_be_x(name, view):
    arguments = example(name)
    expected = call(name, arguments)
    x = WRITABLE_VIEWS.get(view, np.copy)(arguments[first_input(name)])
    assert_identical(call_on(name, arguments, x, out=x), expected)
    assert_identical(x, as_tuple(expected)[0])


@pytest.mark.parametrize("name", NOT_PRODUCTS)
def test_out_may_partly_overlap_x(name):
    arguments = example(name)
    expected, shape = call(name, arguments), arguments[first_input(name)].shape
    memory = np.concatenate([arguments[first_input(name)].ravel(), np.zeros(64, "float16")])
    assert_identical(call_on(name, arguments, memory[:-64].reshape(shape), out=memory[64:].reshape(shape)), expected)


@every_operator
def test_a_result_outlives_later_calls(name):
    arguments = example(name)
    view = as_tuple(call(name, arguments))[0][1:]
    kept = view.copy()
    for _ in range(4):
        call_on(name, arguments, -arguments[first_input(name)])
    assert_identical(view, kept)


@every_operator
def test_one_compilation_serves_every_length(name):
    arguments = example(name)
    call(name, arguments)
    before = compilations()
    for length in (0, 1, 2, 7, 16, 33):
        assert_correct(name, with_length(arguments, length))
    assert compilations() == before


@every_operator
def test_stats_count_calls(name):
    arguments = example(name)
    call(name, arguments)
    before = ops.stats()["operators"][name]["calls"]
    call(name, arguments)
    after = ops.stats()["operators"][name]
    assert after["calls"] == before + 1
    assert after["mean_rows"] > 0 and after["mean_latency_us"] > 0


def test_threads_get_the_results_of_a_single_thread():
    calls = [(name, with_length(example(name), length)) for length in (1, 3, 20) for name in operators()]
    expected = [call(*each) for each in calls]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: call(*each), calls * 5))
    for result, wanted in zip(results, expected * 5, strict=True):
        assert_identical(result, wanted)


@every_operator
@pytest.mark.parametrize("dtype", ["float64", "int32", "bool", "complex64", "object"])
def test_other_dtypes_are_refused(name, dtype):
    arguments = example(name)
    for key, array in arrays(arguments).items():
        assert_refused(name, arguments, {key: array.astype(dtype)}, [key, dtype, "astype"])


@every_operator
def test_big_endian_input(name):
    arguments = example(name)
    expected = call(name, arguments)
    assert_identical(call_on(name, arguments, arguments[first_input(name)].astype(">f2")), expected)


@every_operator
def test_bad_arguments_are_refused(name):
    arguments = example(name)
    x, y = first_input(name), as_tuple(call(name, arguments))[0]
    for changes, words in [
        ({x: None}, [x, "None"]),
        ({x: "x.npy"}, [x, "str"]),
        ({x: np.ma.masked_array(arguments[x])}, [x, "masked"]),
        ({"soc": "Ascend999"}, ["Ascend999", "Ascend910B1"]),
        ({"backend": "cuda"}, ["backend", "cuda", "cpu"]),
        ({"out": y[1:]}, ["out", str(y[1:].shape), str(y.shape)]),
        ({"out": y.astype("float64")}, ["out", "float64"]),
        ({"out": y.astype("bfloat16")}, ["out", "bfloat16"]),
        ({"out": VIEWS["read-only"](y)}, ["out", "read-only"]),
        ({"out": [0.0]}, ["out", "list"]),
    ]:
        assert_refused(name, arguments, changes, words)
