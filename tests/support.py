"""Helpers for testing operators through their public functions."""

import re

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.core.accuracy import THRESHOLD
from tbe_ops.operators import judging as check
from tbe_ops.operators.registry import operators


def check_cases(name):
    """Parametrise `arguments` over the cases of `tbe-ops check`."""
    cases = check.cases_of(operators()[name])
    return pytest.mark.parametrize("arguments", [case.arguments for case in cases], ids=[case.label for case in cases])


def first_input(name):
    return operators()[name].declaration.inputs[0].name


def call(name, arguments, **changes):
    return getattr(ops, name)(**(arguments | changes))


def storage(value):
    return value.data if isinstance(value, ops.Tensor) else value


def snapshot(arguments):
    return [storage(value).tobytes() for value in arguments.values() if isinstance(value, np.ndarray | ops.Tensor)]


def assert_correct(name, arguments, **changes):
    """Call an operator; check accuracy, dtype, format and padding, and that its inputs are unchanged."""
    arguments = arguments | changes
    before = snapshot(arguments)
    result = call(name, arguments)
    assert snapshot(arguments) == before
    assert check.judge(operators()[name], arguments, result).faults == ()
    x = arguments[first_input(name)]
    for output in check.as_tuple(result):
        assert type(output) is type(x)
        assert storage(output).dtype == (arguments.get("out_dtype") or storage(x).dtype)
        if isinstance(x, ops.Tensor):
            assert (output.format, output.ori_format, output.data.shape) == (x.format, x.ori_format, x.data.shape)
    return result


def assert_identical(actual, expected):
    for left, right in zip(check.as_tuple(actual), check.as_tuple(expected), strict=True):
        left, right = storage(left), storage(right)
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        np.testing.assert_array_equal(left.astype(np.float64), right.astype(np.float64))


def assert_refused(name, arguments, changes, words):
    """The error names the operator and has each of `words`, and no kernel was compiled for the call."""
    before = compilations()
    with pytest.raises(ops.ArgumentError) as raised:
        call(name, arguments, **changes)
    message = str(raised.value)
    assert [word for word in (name, *words) if not re.search(rf"(?<!\w){re.escape(word)}(?!\w)", message)] == [], (
        message
    )
    assert compilations() == before


def compilations():
    return ops.stats()["compilations"]


def to_torch(array):
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def assert_within_twice_torch(name, arguments, torch_function):
    """`torch_function` takes the same arguments, with arrays as tensors of the same dtype."""
    tensors = {key: to_torch(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()}
    theirs = check.as_tuple(torch_function(**tensors))
    ours = check.as_tuple(call(name, arguments))
    for our, their, expected in zip(ours, theirs, check.expected_outputs(operators()[name], arguments), strict=True):
        our_error, their_error = np.abs(our.astype(np.float64) - expected), np.abs(their.double().numpy() - expected)
        # PyTorch is also an independent witness for the reference.
        assert their_error.mean() < THRESHOLD[our.dtype.name] * np.abs(expected).mean()
        assert our_error.mean() <= 2 * their_error.mean()
        assert our_error.max() <= 2 * their_error.max()


def _strided(array):
    view = np.ones((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[..., ::2]
    view[...] = array
    return view


def _sliced(array):
    view = np.ones([length + 3 for length in array.shape], array.dtype)[(np.s_[1:-2],) * array.ndim]
    view[...] = array
    return view


def _unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def _off_by_one_element(array):
    return np.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape)


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


# Each gives the same values in writable memory that is laid out differently.
WRITABLE_VIEWS = {
    "strided": _strided,
    "sliced": _sliced,
    "transposed": lambda array: array.copy(order="F"),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": _unaligned,
    "off by one element": _off_by_one_element,
}
VIEWS = WRITABLE_VIEWS | {"read-only": _read_only}
