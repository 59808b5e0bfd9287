"""Running a graph that the DSL built for a chip. Its schedule there is CANN's own, so the CPU's schedule stands in."""

import functools
import struct
import tempfile
from pathlib import Path

import numpy as np

from tbe_ops.backends.cpu import kernels
from tbe_ops.backends.cpu.codegen.compiler import build_library, schedule_for
from tbe_ops.backends.cpu.codegen.graph import Graph
from tbe_ops.core.binding import Arrays
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.kernel import Case, Kernel
from tbe_ops.native import host


def run_graph(kernel: Kernel, inputs: Arrays, results: Arrays) -> None:
    case = kernel.select(inputs[0].shape)
    compiled, size_names = _compile(case)
    values = case.variables(inputs[0].shape)
    sizes = struct.pack(f"{len(size_names)}q", *(values[name] for name in size_names))
    launch = kernels.launcher().prepare(compiled.plan, compiled.run, sizes, b"", results, np.zeros(3, np.int64), 0)
    launch(inputs, results)


@functools.lru_cache(64)
def _compile(case: Case) -> tuple[kernels.Kernel, list[str]]:
    isa = host.instruction_set()
    sizes = {size.name: size for tensor in case.tensor_list for size in tensor.shape if isinstance(size, tirx.Var)}
    graph = Graph(list(case.inputs), list(case.outputs), list(sizes.values()), [])
    with tempfile.TemporaryDirectory(prefix="tbe-ops-") as scratch, kernels.compiling():
        library = Path(scratch, "graph.so")
        build_library(graph, schedule_for(graph), isa, library)
        return kernels.load_kernel(library), list(sizes)
