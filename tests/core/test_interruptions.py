"""Ctrl-C and fork during the first compilation. Each case is a new process with an empty cache."""

import os
import signal
import subprocess
import sys

import pytest

from tbe_ops.core.interruptions import interruptible, undisturbed

# `disturb` is called as each of the named modules is first looked for, and as each C compiler starts.
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import tbe_ops as ops

signal.signal(signal.SIGINT, signal.default_int_handler)
backend, *moments = sys.argv[1:]

def reach(moment):
    if moment in moments:
        moments.remove(moment)
        disturb()

class Finder:
    def find_spec(self, name, *_):
        reach(name)

sys.meta_path.insert(0, Finder())
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and reach("cc"))

def compute():
    y = ops.rms_norm(np.array([[3, 3], [4, 4]], "float32"), axis=0, backend=backend)  # in the DSL on a chip too
    np.testing.assert_allclose(y[:, 0], [0.8485, 1.1314], atol=1e-4)
"""

INTERRUPT = """
def disturb():
    signal.raise_signal(signal.SIGINT)

interrupts = 0
while moments:
    try:
        compute()
        sys.exit(f"Ctrl-C was lost, or {moments} never came")
    except KeyboardInterrupt:
        interrupts += 1
compute()
assert interrupts and signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""

FORK = """
reached = threading.Event()

def disturb():
    reached.set()
    time.sleep(0.2)

threading.Thread(target=compute).start()
assert reached.wait(100)
if (child := os.fork()) == 0:
    signal.alarm(60)
    compute()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def run(program, cache, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *arguments]
    environment = os.environ | {"TBE_OPS_CACHE": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_the_call_after_ctrl_c_works(tmp_path, backend):
    run(INTERRUPT, tmp_path, backend, "tvm.te", "tbe_ops.backends.cpu.codegen.frame", "cc", "cc")


@pytest.mark.parametrize(("backend", "moment"), [("cpu", "tvm.te"), ("sim", "tbe_ops.backends.cpu.codegen.frame")])
def test_a_child_forked_meanwhile_can_compile(tmp_path, backend, moment):
    run(FORK, tmp_path, backend, moment)


def test_ctrl_c_waits_for_the_outermost_block_or_for_a_wait():
    steps = []
    previous = signal.signal(signal.SIGINT, lambda *_: steps.append("handled"))
    try:
        with undisturbed():
            with undisturbed():
                signal.raise_signal(signal.SIGINT)
            steps.append("inner block left")
            with interruptible():
                signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            steps.append("finished")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert steps == ["inner block left", "handled", "handled", "finished", "handled"]
