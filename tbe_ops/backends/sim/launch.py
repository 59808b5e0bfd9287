"""From a binding to a function that simulates its kernel."""

import time
from collections.abc import Sequence

import numpy as np

from tbe_ops.backends.cpu.launch import Launch
from tbe_ops.backends.sim.binaries import Launchable, build
from tbe_ops.core.binding import Arrays, Binding, Layout
from tbe_ops.core.chips import Chip
from tbe_ops.core.declarations import Declaration
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.emulator.aicore.simulator import simulate
from tbe_ops.emulator.tbe.tik.program import TikProgram


def prepare(
    declaration: Declaration, layouts: Sequence[Layout | None], binding: Binding, chip: Chip, counters: np.ndarray
) -> Launch:
    def launch(inputs: Arrays, targets: Arrays | None = None) -> Arrays:
        results = tuple(
            np.empty(layout.storage_shape, layout.dtype) if target is None else target
            for layout, target in zip(binding.outputs, targets or [None] * len(binding.outputs), strict=True)
        )
        built = build(declaration, layouts, binding, chip) if any(result.size for result in results) else None
        given, start = tuple(array for array in inputs if array is not None), time.perf_counter_ns()
        if built and isinstance(built.program, TikProgram):
            run_program(built, given, results)
        elif built:
            with undisturbed():
                from tbe_ops.backends.sim.arguments import match  # these import TVM
                from tbe_ops.backends.sim.graphs import run_graph

            run_graph(match(built.program, given, storage_checked=True), results)
        counters[:] += (1, binding.rows, time.perf_counter_ns() - start)
        return results

    return launch


def run_program(built: Launchable, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
    """A kernel gets only addresses, and may declare an input with a narrower type."""
    declared = zip(inputs, built.program.inputs, strict=True)
    inputs = [array.reshape(-1).view(buffer.dtype) for array, buffer in declared]
    simulate(built.program, inputs, results, built.flowtable)
