"""Running a graph that the DSL built for a chip. Its schedule there is CANN's own, so the CPU's schedule stands in."""

import functools
import math
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tbe_ops.backends.cpu import kernels
from tbe_ops.backends.cpu.codegen.compiler import build_library, schedule_for
from tbe_ops.backends.cpu.codegen.graph import Graph
from tbe_ops.backends.sim.arguments import ArgumentFit
from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.graph import walk
from tbe_ops.emulator.tbe.kernel import Variant
from tbe_ops.native import host


def run_graph(matched: ArgumentFit, results: Sequence[np.ndarray]) -> None:
    """Fill `results`, which are dense."""
    for result, shape in zip(results, matched.output_shapes, strict=True):
        if result.size != math.prod(shape):
            raise ArgumentError(f"the kernel gives an output of shape {shape}, where {result.shape} was expected")
    if not any(result.size for result in results):
        return
    compiled, size_names = _compile(matched.variant)
    sizes = struct.pack(f"{len(size_names)}q", *(matched.sizes[name] for name in size_names))
    outputs = tuple(results)
    launch = kernels.launcher().prepare(compiled.plan, compiled.run, sizes, b"", outputs, np.zeros(3, np.int64), 0)
    launch(matched.inputs, outputs)


@functools.lru_cache(64)
def _compile(variant: Variant) -> tuple[kernels.Kernel, list[str]]:
    isa = host.instruction_set()
    read = walk(variant.outputs)
    sizes = {size.name: size for tensor in read for size in tensor.shape if isinstance(size, tirx.Var)}
    inputs = [tensor if tensor in set(read) else None for tensor in variant.inputs]
    graph = Graph(inputs, list(variant.outputs), list(sizes.values()), [])
    with tempfile.TemporaryDirectory(prefix="tbe-ops-") as scratch, kernels.compiling():
        library = Path(scratch, "graph.so")
        build_library(graph, schedule_for(graph), isa, library)
        return kernels.load_kernel(library), list(sizes)
