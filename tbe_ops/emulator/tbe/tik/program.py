"""What `BuildCCE` leaves in `Emulation.kernels`. Sizes, offsets and addresses are bytes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.tbe.tik.trap import Location, Trap

BLOCK = 32
SUBBLOCKS = 2  # the Vector cores beside each Cube core of a split chip
BARRIERS = ("block_barrier", "block_barrier_all")
CUBE_MEMORIES = frozenset(("L1", "L0A", "L0B", "L0C"))
Pipe = Literal["S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"]
Code = str  # a Python expression over the kernel's variables and the functions of `arithmetic.py`
Fields = Mapping[str, int]


def capacities(chip: Chip) -> dict[str, int]:
    return {"UB": chip.ub_size, "L1": chip.l1_size, "L0A": chip.l0a_size, "L0B": chip.l0b_size, "L0C": chip.l0c_size}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(eq=False)
class Buffer:
    """The storage of one declared tensor."""

    name: str
    scope: str  # GM, UB, L1, L0A, L0B or L0C
    dtype: str
    shape: tuple[int, ...]
    size: int  # as declared; in GM that may be far more than the real buffer
    location: Location
    is_workspace: bool = False
    zeroed: bool = False  # `is_atomic_add`: cleared before the launch
    address: int = 0  # of the first copy, in its on-chip memory
    copies: int = 1  # the product of `thread_num` over the loops around it


# The register that holds a comparison's bits for one repeat
CMPMASK = Buffer("cmpmask", "CMPMASK", "uint8", (16,), 16, Location("<the core>", 0))


class Pattern(NamedTuple):
    """The bytes that an instruction touches, counted from the operand's address.

    They lie in [start, end), as runs of `run` bytes repeated by each (count, stride) of `steps`, outermost first.
    A vector mask may leave out part of the runs.
    """

    start: int
    end: int
    run: int
    steps: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        return self.run * math.prod(count for count, _ in self.steps)


@dataclass(frozen=True, eq=False)
class CallOperand:
    buffer: Buffer
    dtype: str
    offset: Code
    alignment: int
    reads: bool
    writes: bool


@dataclass(frozen=True, eq=False)
class Call:
    """One instruction in the kernel's source. The destination is the first operand."""

    name: str
    pipe: Pipe
    operands: tuple[CallOperand, ...]
    fields: Mapping[str, Code]  # integer arguments, under CANN's names
    limits: Mapping[str, tuple[int, int]]
    footprint: Callable[["Call", Fields], tuple[Pattern, ...]]
    location: Location
    options: Mapping[str, Any] = field(default_factory=dict)  # arguments that are always constant
    value: Code = "None"  # the scalar operand
    result: str | None = None  # the variable that a scalar load sets

    @cached_property
    def is_cube_side(self) -> bool:
        """Whether a split chip runs it on the Cube core."""
        return any(operand.buffer.scope in CUBE_MEMORIES for operand in self.operands)

    def check_fields(self, fields: Fields) -> None:
        for name, value in fields.items():
            low, high = self.limits[name]
            if not low <= value <= high:
                raise Trap("field", f"{self.name}'s {name} must be from {low} to {high}, got {value}", self.location)

    def resolve(self, fields: Fields, subblock: int = 0) -> "ResolvedCall":
        self.check_fields(fields)
        return ResolvedCall(self, fields, self.footprint(self, fields), subblock)


@dataclass(frozen=True, eq=False)
class ResolvedCall:
    """A call with its fields resolved. Instructions that differ only in address share one, so it is a cache key."""

    call: Call
    fields: Fields
    patterns: tuple[Pattern, ...]  # one for each of `call.operands`
    subblock: int = 0  # which of the block's Vector cores runs it


@dataclass(frozen=True)
class Assign:
    variable: str
    value: Code
    location: Location


@dataclass(frozen=True)
class Allocate:
    """An on-chip tensor begins its life, with undefined contents. It ends with the enclosing body."""

    buffer: Buffer


@dataclass
class Loop:
    variable: str
    begin: Code
    end: Code
    location: Location
    threads: int = 1
    multi_core: bool = False
    over_subblocks: bool = False  # each round runs on a Vector core of its own
    body: list["Statement"] = field(default_factory=list)
    copy_strides: dict[str, int] = field(default_factory=dict)  # by scope, from one thread's tensors to the next's


@dataclass
class Arm:
    condition: Code
    location: Location
    body: list["Statement"] = field(default_factory=list)


@dataclass
class Branch:
    """Runs the first arm whose condition holds. A plain scope is one arm that always does."""

    arms: list[Arm]


Statement = Call | Assign | Allocate | Loop | Branch


class ScalarArgument(NamedTuple):
    name: str
    dtype: str
    variable: str


@dataclass(frozen=True, eq=False)
class TikProgram:
    name: str
    chip: Chip
    inputs: tuple[Buffer | ScalarArgument, ...]
    outputs: tuple[Buffer, ...]
    workspaces: tuple[Buffer, ...]
    flowtable: tuple[Buffer | ScalarArgument, ...]
    body: list[Statement]
    buffers: tuple[Buffer, ...]  # on-chip
    usage: Mapping[str, int]  # the most that each on-chip memory holds, every thread's copy counted
    compile_info: Mapping[str, Any]
    location: Location  # of BuildCCE
    has_subblocks: bool = False

    @property
    def arguments(self) -> tuple[Buffer | ScalarArgument, ...]:
        """In the order of the launch."""
        return self.inputs + self.outputs + self.workspaces + self.flowtable
