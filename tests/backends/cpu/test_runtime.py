"""The thread pool and the memory of results. Each program runs in its own process, with its own thread count."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tbe_ops as ops

PRELUDE = """
import hashlib, os, threading
import numpy as np
import tbe_ops as ops

def mebibytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024

random = np.random.default_rng(0)
x = random.standard_normal((301, 700), "float32")
w = random.standard_normal((700, 130), "float32")
"""


def run(program, threads=2):
    environment = {**os.environ, "TBE_OPS_THREADS": str(threads)}
    command = [sys.executable, "-c", PRELUDE + program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_results_do_not_depend_on_the_thread_count():
    program = """
results = [ops.layer_norm(x), ops.gelu_matmul(x, w), ops.gelu_matmul(x[:3], w), ops.gelu_matmul(x, w[:, :20])]
results += [ops.gelu_matmul(x[:rows], ops.pack_weight(w)) for rows in (3, 30)]
print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
"""
    assert len({run(program, threads) for threads in (1, 2, 7)}) == 1


def test_a_child_forked_during_calls_works_on_all_threads():
    program = """
expected = ops.layer_norm(x)
def keep_busy():
    while True:
        ops.layer_norm(x)
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(20):
    if (child := os.fork()) == 0:
        is_right = (ops.layer_norm(x) == expected).all()
        os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 3 else 1)
    print(os.waitpid(child, 0)[1])
"""
    assert run(program, threads=3).split() == ["0"] * 20


def test_memory_stays_flat_over_many_calls_of_many_lengths():
    program = """
rows = np.ones((3000, 16), "float32")
def call(count):
    for index in range(count):
        ops.layer_norm(rows[: index % 3000 if index % 8 == 0 else index % 5])
call(10_000)
before = mebibytes("VmRSS")
call(100_000)
print(mebibytes("VmRSS") - before)
"""
    assert float(run(program)) < 4


@pytest.mark.parametrize(
    "call", ["ops.layer_norm(x)", "ops.layer_norm(x, axis=0)", "ops.gelu_matmul(x, x[:1024, :64].copy())"]
)
def test_working_memory_is_bounded(call):
    program = f"""
x = np.ones((1024, 1024), "float16")
{call}
x = np.ones((96 * 1024, 1024), "float16")
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before = mebibytes("VmHWM")
y = {call}
print(mebibytes("VmHWM") - before - y.nbytes / 2**20)
"""
    assert float(run(program)) < 64


def test_a_result_owns_its_memory_and_outlives_later_calls():
    x = np.random.default_rng(0).standard_normal((256, 1024), "float32")
    first = ops.layer_norm(x)
    kept_view, expected = first[3], first[3].copy()
    del first
    grown = ops.layer_norm(-x)
    assert grown.flags.owndata
    grown.resize((512, 1024), refcheck=False)
    np.testing.assert_array_equal(kept_view, expected)
    np.testing.assert_array_equal(grown[3], -expected)


@pytest.mark.slow
def test_rows_beyond_two_to_the_31_elements():
    x = np.zeros((2**23 + 16, 256), "float16")
    x[-1] = np.arange(256)
    expected = ops.layer_norm(x[-1])
    ops.layer_norm(x, out=x)
    np.testing.assert_array_equal(x[-1], expected)
    assert not x[2**23].any()

    w = np.eye(256, 16, dtype="float16")
    np.testing.assert_allclose(ops.gelu_matmul(x, w)[-1], ops.gelu_matmul(x[-1], w))
    heads, (cos, sin) = x.reshape(1, -1, 2, 128), ops.rope_tables(4, 128)
    expected = ops.rope(heads[:, -1:], cos, sin, positions=np.array([3]))
    ops.rope(heads, cos, sin, positions=np.full(len(x), 3), out=heads)
    np.testing.assert_array_equal(heads[:, -1:], expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("offset", [0, 4, 16, 32])
def test_a_result_too_large_for_the_caches_may_start_anywhere(dtype, offset):
    rows = np.random.default_rng(0).normal(size=(4, 4096)).astype(dtype)
    x = np.tile(rows, (400, 1))
    block = np.zeros(x.nbytes + 128, np.uint8)
    start = -block.ctypes.data % 64 + offset
    out = ops.rms_norm(x, out=block[start : start + x.nbytes].view(dtype).reshape(x.shape))
    assert np.array_equal(out, np.tile(ops.rms_norm(rows), (400, 1)))
    assert not block[:start].any() and not block[start + x.nbytes :].any()
