"""Picks the schedule that fits a graph, and has TVM compile the result."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tbe_ops.backends.cpu.codegen.across_rows import AcrossRowsSchedule
from tbe_ops.backends.cpu.codegen.constants import WithConstants, is_single_constant
from tbe_ops.backends.cpu.codegen.elementwise import ElementwiseSchedule
from tbe_ops.backends.cpu.codegen.evaluator import DTYPES
from tbe_ops.backends.cpu.codegen.frame import CpuSchedule, kernel_functions
from tbe_ops.backends.cpu.codegen.graph import Graph, element_type, is_constant, trace, upstream
from tbe_ops.backends.cpu.codegen.norm import NormSchedule
from tbe_ops.backends.cpu.codegen.plain import PlainSchedule
from tbe_ops.backends.cpu.codegen.product import ProductSchedule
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


def schedule_for(graph: Graph) -> CpuSchedule:
    """The first fast schedule that accepts the graph, or else plain loops."""
    tensors = upstream([*(tensor for tensor in graph.inputs if tensor is not None), *graph.outputs])
    for tensor in tensors:
        if element_type(tensor) not in DTYPES:
            raise NotImplementedError(
                f"{tensor.op.name} is {element_type(tensor)}, but the CPU backend computes only in {', '.join(DTYPES)}"
            )
    constants = list(filter(is_single_constant, graph.outputs))
    if 0 < len(constants) < len(graph.outputs):
        others = [output for output in graph.outputs if not is_single_constant(output)]
        return WithConstants(constants, others, schedule_for(replace(graph, outputs=others)))
    if all(len(tensor.shape) and not any(is_constant(size, 0) for size in tensor.shape) for tensor in tensors):
        for kind in (ElementwiseSchedule, RowwiseSchedule, ProductSchedule, AcrossRowsSchedule, NormSchedule):
            if schedule := kind.accepting(graph):
                return schedule
    return PlainSchedule(graph)


def build_library(graph: Graph, schedule: CpuSchedule, isa: InstructionSet, library: Path) -> None:
    object_file = library.with_suffix(".o")
    build_module(graph, schedule, isa).write_to_file(str(object_file))
    link_library([object_file, "-lm"], library)


def build_module(graph: Graph, schedule: CpuSchedule, isa: InstructionSet) -> Any:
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
