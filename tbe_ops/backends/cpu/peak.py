"""The rate at which this machine can multiply and add, as the limit to hold a product against."""

import time
from pathlib import Path

import numpy as np

from tbe_ops.backends.cpu import kernels
from tbe_ops.native import cache, host

_ITERATIONS = 2_000_000
_CHAINS = host.instruction_set().register_bytes * 3 // 4 // 64  # of 16 lanes, to cover the FMA latency


def fma_gflops() -> float:
    """Measured in float32 on all threads; the best of several runs."""
    kernel = cache.fetch("peak", kernels.toolchain_key(), _build, kernels.load_kernel)
    threads = host.thread_count()
    launch = kernels.launcher().prepare(kernel.plan, kernel.run, b"", b"", (), np.zeros(3, np.int64), 0)
    seconds = []
    for _ in range(15):
        start = time.perf_counter()
        launch(())
        seconds.append(time.perf_counter() - start)
    return threads * _ITERATIONS * _CHAINS * 16 * 2 / min(seconds) / 1e9


def _build(library: Path) -> None:
    from tbe_ops.backends.cpu.codegen import vector
    from tbe_ops.backends.cpu.codegen.builder import LANES
    from tbe_ops.backends.cpu.codegen.compiler import build_library
    from tbe_ops.backends.cpu.codegen.frame import Frame, Plan, TaskFrame
    from tbe_ops.backends.cpu.codegen.graph import Graph

    class Chains:
        def plan(self, frame: Frame) -> Plan:
            return Plan(tasks=frame.threads, local_floats=_CHAINS * LANES)

        def run(self, frame: TaskFrame) -> None:
            b, half = frame.b, vector.splat(0.5)
            chains = b.variables(_CHAINS)
            for chain in range(_CHAINS):
                b.assign(chains, chain, vector.splat(float(chain) + frame.task.astype("float32")))
            with b.loop(0, _ITERATIONS):
                for chain in range(_CHAINS):
                    b.assign(chains, chain, vector.fma(b.read(chains, chain), half, half))
            for chain in range(_CHAINS):
                b.store(frame.local, chain * LANES, b.read(chains, chain))

    build_library(Graph([], [], [], []), Chains(), host.instruction_set(), library)
