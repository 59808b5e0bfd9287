"""The C interface that the frameworks call, here through ctypes."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops import bridge
from tbe_ops.core.binding import Layout
from tbe_ops.operators import judging as check
from tbe_ops.operators.rope.cases import rope_case


class CTensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )


def call(op_type, attributes, *inputs):
    outputs = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(CTensor))
    def allocate(context, index, output):
        outputs.append(np.empty(output[0].shape[: output[0].rank], output[0].dtype.decode()))
        return outputs[-1].ctypes.data

    def describe(array):
        if array is None:
            return CTensor()
        return CTensor(
            array.dtype.name.encode(), array.ndim, (ctypes.c_int64 * array.ndim)(*array.shape), array.ctypes.data
        )

    function = bridge.load().tbe_call
    function.restype = ctypes.c_char_p
    tensors = (CTensor * len(inputs))(*map(describe, inputs))
    if message := function(op_type.encode(), json.dumps(attributes).encode(), tensors, len(inputs), allocate, None):
        raise ValueError(message.decode())
    return outputs


def resolvers():
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    return [int(pid) for pid in children if b"bridge.resolver" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def test_every_plain_case_gives_the_bits_of_the_public_function():
    for operator, case in check.plan():
        inputs = [case.arguments.get(tensor.name) for tensor in operator.declaration.inputs]
        if any(isinstance(tensor, ops.Tensor) for tensor in inputs):
            continue
        layouts = [None if array is None else Layout(array.dtype.name, array.shape) for array in inputs]
        results = call(operator.declaration.op_type, operator.bind_call(layouts, case.arguments).attributes, *inputs)
        for result, expected in zip(results, check.as_tuple(operator.function(**case.arguments)), strict=True):
            assert (result.dtype, result.shape, result.tobytes()) == (
                expected.dtype,
                expected.shape,
                expected.tobytes(),
            )


def test_other_lengths_need_no_resolver():
    def run(batch, length):
        x = np.random.default_rng(0).standard_normal((batch, length, 2, 16), "float32")
        cos, sin = ops.rope_tables(length + batch, 16)
        np.testing.assert_array_equal(call("FusedRope", {}, x, cos, sin)[0], ops.rope(x, cos, sin))
        np.testing.assert_array_equal(
            call("FusedAddRmsNorm", {"axes": [2]}, x, x)[0], ops.add_rms_norm(x, x, axis=2)[0]
        )
        np.testing.assert_array_equal(call("FusedGeluMatMul", {}, x, ones(16, 5))[0], ops.gelu_matmul(x, ones(16, 5)))

    run(1, 0)
    (resolver,) = resolvers()
    os.kill(resolver, signal.SIGKILL)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [1, 3, 0, 2] * 4, [1, 32, 5, 700] * 4))
    assert not resolvers()
    assert call("FusedRmsNorm", {"epsilon": 0.0}, ones(3))[0].tolist() == [1, 1, 1]  # a new kind starts another


@pytest.mark.parametrize(
    ("rows", "changed", "shape"),
    [
        ("in order", ("cos", "sin"), (4, 8)),
        ("in order", ("sin",), (99, 8)),
        ("per batch", ("cos", "sin"), (2, 5, 8)),
        ("per batch", ("cos", "sin"), (3, 6, 8)),
        ("positions [S]", ("positions",), (4,)),
        ("positions [B, S]", ("positions",), (2, 5)),
    ],
)
def test_a_remembered_recipe_admits_no_bad_shape(rows, changed, shape):
    arguments = rope_case((3, 5, 2, 16), "float32", rows=rows).arguments
    inputs = {name: arguments[name] for name in ("x", "cos", "sin", "positions")}
    call("FusedRope", {}, *inputs.values())
    inputs.update({name: np.zeros(shape, inputs[name].dtype) for name in changed})
    with pytest.raises(ValueError, match=rf"rope: {changed[0]} has shape"):
        call("FusedRope", {}, *inputs.values())


def test_bad_calls_get_the_messages_of_the_public_functions():
    call("FusedAddRmsNorm", {}, ones(2, 4), ones(2, 4))
    with pytest.raises(ValueError, match=r"add_rms_norm: residual has shape \(3, 4\)"):
        call("FusedAddRmsNorm", {}, ones(2, 4), ones(3, 4))
    with pytest.raises(ValueError, match="residual is missing"):
        call("FusedAddRmsNorm", {}, ones(2, 4))
    with pytest.raises(ValueError, match="no operator type 'Fused'"):
        call("Fused", {}, ones(1))
    for position in (-1, 3):
        with pytest.raises(ValueError, match="outside its table"):
            call("FusedRope", {}, ones(1, 1, 1, 16), ones(3, 8), ones(3, 8), np.array([position]))


def test_a_missing_cpp_compiler_is_named(tmp_path):
    environment = {**os.environ, "TBE_OPS_CACHE": str(tmp_path), "CXX": "no-such-compiler"}
    command = [sys.executable, "-c", "import tbe_ops.bridge; tbe_ops.bridge.load()"]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stderr
    assert "no C++ compiler found: CXX is 'no-such-compiler'" in errors
