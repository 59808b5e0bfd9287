"""Picks the schedule that fits a graph, and has TVM compile the result."""

from pathlib import Path
from typing import Any

from tbe_ops.backends.cpu.codegen.frame import Schedule, kernel_functions
from tbe_ops.backends.cpu.codegen.graph import Graph, trace
from tbe_ops.backends.cpu.codegen.norm import NormSchedule
from tbe_ops.backends.cpu.codegen.product import ProductSchedule, is_product
from tbe_ops.backends.cpu.codegen.rowwise import RowwiseSchedule
from tbe_ops.core.kernel_spec import KernelSpec
from tbe_ops.emulator.apache_tvm import tvm
from tbe_ops.native.host import InstructionSet, link_library

_LLVM_OPTIONS = [
    "-enable-tbaa:bool=0",  # TVM would promise that no output is also an input
    "-unroll-runtime:bool=0",  # the schedules unroll what pays; more only slows compiling
]


def compile_kernel(spec: KernelSpec, isa: InstructionSet, library: Path) -> None:
    graph = trace(spec)
    build_library(graph, schedule_for(graph), isa, library)


def schedule_for(graph: Graph) -> Schedule:
    if not graph.reductions:
        return RowwiseSchedule(graph)
    return ProductSchedule(graph) if is_product(graph) else NormSchedule(graph)


def build_library(graph: Graph, schedule: Schedule, isa: InstructionSet, library: Path) -> None:
    object_file = library.with_suffix(".o")
    build_module(graph, schedule, isa).write_to_file(str(object_file))
    link_library([object_file, "-lm"], library)


def build_module(graph: Graph, schedule: Schedule, isa: InstructionSet) -> Any:
    target = tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": f"{isa.machine}-linux-gnu",
            "mcpu": isa.llvm_cpu,
            "mattr": ["+avx512bf16"] * isa.has_bfloat16,
            "cl-opt": _LLVM_OPTIONS,
        }
    )
    functions = {name: f.with_attr("target", target) for name, f in kernel_functions(graph, schedule, isa).items()}
    # The functions are already loops over flat buffers with a C signature, so they need none of TVM's lowering passes.
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), target)
