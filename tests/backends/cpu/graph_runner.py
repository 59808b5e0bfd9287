"""Compiling a graph that a test has written in the DSL, and running it between guards."""

import ctypes
import mmap
import struct
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tbe_ops.backends.cpu import kernels
from tbe_ops.backends.cpu.codegen.compiler import build_library, schedule_for
from tbe_ops.backends.cpu.codegen.graph import Graph
from tbe_ops.emulator import emulate
from tbe_ops.emulator.tbe.graph import to_te
from tbe_ops.native import host

GUARD_BYTES, GUARD = 256, 0xA5


@contextmanager
def tracing():
    with emulate("Ascend910B1"):
        from tbe import dsl, tvm
        from tbe.common.context.op_context import OpContext

        with OpContext("dynamic"):
            yield dsl, tvm


def before_a_guard_page(array):
    """A copy that ends where the readable memory ends."""
    length = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + length), mmap.PAGESIZE, 0) == 0
    guarded = np.ndarray(array.shape, array.dtype, memory, length - array.nbytes)
    guarded[...] = array
    return guarded


class CompiledGraph:
    def __init__(self, inputs, outputs, sizes=()):
        graph = Graph(*([to_te(each) for each in group] for group in (inputs, outputs, sizes)), [])
        schedule = schedule_for(graph)
        self.schedule = type(schedule).__name__
        self._dtypes = [np.dtype(output.dtype) for output in outputs]
        with tempfile.TemporaryDirectory() as folder:
            build_library(graph, schedule, host.instruction_set(), Path(folder, "graph.so"))
            self._kernel = kernels.load_kernel(Path(folder, "graph.so"))

    def launcher(self, sizes, results):
        packed, counters = struct.pack(f"{len(sizes)}q", *sizes), np.zeros(3, np.int64)
        return kernels.launcher().prepare(self._kernel.plan, self._kernel.run, packed, b"", tuple(results), counters, 0)

    def __call__(self, arrays, shapes, sizes=()):
        """The outputs, of `shapes`. Nothing around them and no input may change."""
        lengths = [int(np.prod(shape)) * dtype.itemsize for shape, dtype in zip(shapes, self._dtypes, strict=True)]
        blocks = [np.full(length + 2 * GUARD_BYTES, GUARD, np.uint8) for length in lengths]
        results = tuple(
            np.ndarray(shape, dtype, block, GUARD_BYTES)
            for shape, dtype, block in zip(shapes, self._dtypes, blocks, strict=True)
        )
        inputs = tuple(map(before_a_guard_page, arrays))
        self.launcher(sizes, results)(inputs, results)
        assert all((block[:GUARD_BYTES] == GUARD).all() and (block[-GUARD_BYTES:] == GUARD).all() for block in blocks)
        assert [each.tobytes() for each in inputs] == [each.tobytes() for each in arrays]
        return results
