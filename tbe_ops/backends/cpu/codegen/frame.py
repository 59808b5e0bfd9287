"""The two functions of a kernel, with the arguments that native/runtime.h gives them."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tbe_ops.backends.cpu.codegen import vector
from tbe_ops.backends.cpu.codegen.builder import (
    LANES,
    VECTOR_BYTES,
    Buffer,
    Expr,
    TirBuilder,
    ceil_div,
    clamp,
    div,
    floor_divmod,
    int64,
    is_full,
    maximum,
    minimum,
    mod,
    pointer_type,
    splat,
)
from tbe_ops.backends.cpu.codegen.graph import Graph, Tensor, TensorKey, element_type, is_placeholder, key
from tbe_ops.emulator.apache_tvm import tirx, tvm
from tbe_ops.native.host import InstructionSet

_BAD_INDEX = 1  # as in runtime.h

# Handing a task to a polling thread costs about as much as passing over this many elements.
_ELEMENTS_WORTH_A_TASK = 16 * 1024
_TASKS_PER_THREAD = 8
_STREAMED_BYTES = 12 * 2**20  # with its input, about what a last-level cache keeps
_STREAM_ALIGNMENT = 16  # which is all that NumPy and MindSpore give their arrays

_SIZE_ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: lambda a, b: floor_divmod(a, b)[0],
    tirx.FloorMod: lambda a, b: floor_divmod(a, b)[1],
    tirx.Min: minimum,
    tirx.Max: maximum,
}


@dataclass(frozen=True)
class Plan:
    tasks: Expr
    steps: Expr = 1
    shared_floats: Expr = 0
    local_floats: Expr = 0


class Frame:
    """What `plan` knows: the sizes and the thread count."""

    def __init__(self, graph: Graph, isa: InstructionSet) -> None:
        self.b = TirBuilder(isa)
        self.parameters: list[Expr] = []
        sizes = self.b.view(self.parameter("sizes"), "int64", "sizes")
        self.threads = self.parameter("threads", "int64")
        self.variables = {size: self.b.read(sizes, index) for index, size in enumerate(graph.sizes)}

    def size(self, expr: Expr) -> Expr:
        if isinstance(expr, tirx.IntImm):
            return int(expr)
        if isinstance(expr, tirx.Var):
            return self.variable(expr)
        if isinstance(expr, tirx.Cast):
            return self.size(expr.value)
        if type(expr) in _SIZE_ARITHMETIC:
            return _SIZE_ARITHMETIC[type(expr)](self.size(expr.a), self.size(expr.b))
        raise NotImplementedError(f"a dimension must be arithmetic on constants and variables, not {expr}")

    def variable(self, variable: Expr) -> Expr:
        if variable not in self.variables:
            raise NotImplementedError(f"the graph uses the variable {variable.name}, which the kernel is not given")
        return self.variables[variable]

    def shape(self, tensor: Tensor) -> list[Expr]:
        return [self.size(size) for size in tensor.shape]

    def element_count(self, tensors: Sequence[Tensor]) -> Expr:
        return int64(sum(product(self.shape(tensor)) for tensor in tensors))

    def tasks_for(self, pieces: Expr, elements: Expr) -> Expr:
        """How many tasks a pass over `elements` should have, if it can be cut into `pieces`."""
        wanted = clamp(div(elements, _ELEMENTS_WORTH_A_TASK), 1, self.threads * _TASKS_PER_THREAD)
        return self.b.let(clamp(wanted, 1, pieces), "tasks")

    def parameter(self, name: str, dtype: str | None = None) -> Expr:
        self.parameters.append(tirx.Var(name, dtype or pointer_type()))
        return self.parameters[-1]


class TaskFrame(Frame):
    """What `run` knows besides: the data, and which task of which step it is."""

    def __init__(self, graph: Graph, isa: InstructionSet) -> None:
        super().__init__(graph, isa)
        self.graph = graph
        b = self.b
        addresses = b.view(self.parameter("tensors"), "int64", "tensors")
        scalars = b.view(self.parameter("scalars"), "float32", "scalars")
        self.shared = b.view(self.parameter("shared"), "float32", "shared")
        self.local = b.view(self.parameter("local"), "float32", "local")
        self.step = self.parameter("step", "int64")
        self.task = self.parameter("task", "int64")
        self._status = b.view(self.parameter("status"), "int32", "status")
        self.variables.update({scalar: b.read(scalars, index) for index, scalar in enumerate(graph.scalars)})
        given = {index: tensor for index, tensor in enumerate(graph.inputs + graph.outputs) if tensor is not None}
        self._addresses = {key(tensor): b.read(addresses, index) for index, tensor in given.items()}
        self._sources = [self._addresses[key(tensor)] for tensor in graph.inputs if tensor is not None]
        self._buffers = {
            key(tensor): b.view(
                tirx.reinterpret(pointer_type(), self._addresses[key(tensor)]),
                vector.storage_dtype(element_type(tensor)),
                f"tensor{index}",
            )
            for index, tensor in given.items()
        }
        self._computed: set[TensorKey] = set()
        self._streams: Expr = False
        self.hidden_one = b.let(minimum(self.threads, 1))  # a 1 that LLVM cannot fold
        self.minus_one = b.let(splat((self.hidden_one * -1).astype("float32")))

    def refuse_index(self) -> None:
        self.b.assign(self._status, 0, tirx.const(_BAD_INDEX, "int32"))
        self.b.leave()

    def buffer(self, tensor: Tensor) -> Buffer:
        if key(tensor) not in self._buffers:
            raise NotImplementedError(f"the graph reads {tensor.op.name}, which is not among the kernel's inputs")
        return self._buffers[key(tensor)]

    def hold(self, tensor: Tensor, buffer: Buffer) -> None:
        """From here on, `tensor` is read from `buffer` rather than computed."""
        self._buffers[key(tensor)] = buffer
        self._computed.add(key(tensor))

    def is_in_memory(self, tensor: Tensor) -> bool:
        return is_placeholder(tensor) or key(tensor) in self._computed

    def offset(self, tensor: Tensor, indices: Sequence[Expr]) -> Expr:
        offset = 0
        for index, size in zip(indices, self.shape(tensor), strict=True):
            offset = offset * size + index
        return offset

    def write(self, tensor: Tensor, indices: Sequence[Expr], stored: Expr, count: Expr = LANES) -> None:
        """Put a vector, already in the storage type, along an output's last axis."""
        for streams in self.b.branches(is_full(count) and self._streams):
            if streams:
                self.b.stream(self.buffer(tensor), self.offset(tensor, indices), stored)
            else:
                self.b.store(self.buffer(tensor), self.offset(tensor, indices), stored, count)

    @contextmanager
    def writing(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """Here `write` bypasses the caches if the outputs would not stay in them, which saves reading them first."""
        if not outputs or not self._sources:
            yield
            return
        shape = self.shape(outputs[0])
        total = product(shape) * sum(element_bytes(tensor) for tensor in outputs)
        misalignment = sum(mod(self._addresses[key(tensor)], _STREAM_ALIGNMENT) for tensor in outputs)
        if len(shape) > 1:
            misalignment += mod(shape[-1], LANES)
        # An output that is also an input has just been read.
        in_place = [self._addresses[key(output)].equal(source) for output in outputs for source in self._sources]
        self._streams = self.b.let(tirx.all(total >= _STREAMED_BYTES, misalignment < 1, tirx.Not(tirx.any(*in_place))))
        yield
        self._streams = False

    def share_of_vectors(self, size: Expr, tasks: Expr, task: Expr | None = None) -> tuple[Expr, Expr]:
        """The range of an axis that falls to this task, starting at a multiple of 16."""
        begin, end = self.share(ceil_div(size, LANES), tasks, task)
        return self.b.let(minimum(begin * LANES, size)), self.b.let(minimum(end * LANES, size))

    def share(self, pieces: Expr, tasks: Expr, task: Expr | None = None) -> tuple[Expr, Expr]:
        """The range of `pieces` that falls to this task."""
        task = self.task if task is None else task
        return self.b.let(div(pieces * task, tasks), "begin"), self.b.let(div(pieces * (task + 1), tasks), "end")


class CpuSchedule(Protocol):
    def plan(self, frame: Frame) -> Plan: ...

    def run(self, frame: TaskFrame) -> None: ...


def element_bytes(tensor: Tensor) -> int:
    return int(tvm.DataType(vector.storage_dtype(element_type(tensor))).bits) // 8


def product(values: Sequence[Expr]) -> Expr:
    return math.prod(values, start=1)


def kernel_functions(graph: Graph, schedule: CpuSchedule, isa: InstructionSet) -> dict[str, Any]:
    frame = Frame(graph, isa)
    fields = frame.b.view(frame.parameter("plan"), "int64", "plan")
    if graph.outputs:  # so a schedule may count on an element in at least one output
        with frame.b.when(frame.element_count(graph.outputs) < 1):
            for index in range(4):
                frame.b.assign(fields, index, 0)
            frame.b.leave()
    plan = schedule.plan(frame)
    scratch_bytes = [ceil_div(floats, LANES) * VECTOR_BYTES for floats in (plan.shared_floats, plan.local_floats)]
    for index, value in enumerate([plan.steps, plan.tasks, *scratch_bytes]):
        frame.b.assign(fields, index, int64(value))

    task_frame = TaskFrame(graph, isa)
    schedule.run(task_frame)
    return {name: f.b.function(name, f.parameters) for name, f in (("plan", frame), ("run", task_frame))}
