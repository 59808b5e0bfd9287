"""The state of one kernel while it is traced."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.tbe.tik.program import Buffer, Call, Statement
from tbe_ops.emulator.tbe.tik.trap import Kind, Location, Trap
from tbe_ops.emulator.tbe.tik_support import tik_dtypes

_OWN_DIRECTORY = os.path.dirname(__file__) + os.sep
_LOST_PIPE = (
    "TIK emits data_move_multi_nd2nz without its pipe; call it in a new_stmt_scope, "
    'after scope_attr(tvm.thread_axis("cce"), "coproc_scope", 5)'
)


def here() -> Location:
    """The kernel's line: the innermost frame outside this package."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OWN_DIRECTORY) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def require(condition: object, cause: str, kind: Kind = "argument") -> None:
    if not condition:
        raise Trap(kind, cause, here())


def not_emulated(feature: str) -> Trap:
    return Trap("unsupported", f"the stand-in for CANN does not emulate {feature}", here())


def only_defaults(call: str, **changed: object) -> None:
    """Refuse each option that is true."""
    for name, value in changed.items():
        if value:
            raise not_emulated(f"{call}'s {name}")


class PartlyOffered:
    """A class of which CANN's has more members."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"the stand-in for CANN lacks {type(self).__name__}.{name}")


class CoreAxis:
    """`tvm.thread_axis("cce")`."""


@dataclass(eq=False)
class Scope:
    body: list[Statement]
    dead: bool = False  # constants show that it never runs
    awaits_nd_to_nz: bool = False  # scope_attr has put the rest of this scope on MTE2
    is_closed: bool = False  # that transfer has come, and nothing may share its pipe


class Recorder:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.scopes = [Scope([])]
        self.gm_buffers: list[Buffer] = []
        self.used_gm_buffers: set[Buffer] = set()
        self.input_scalars: list[str] = []
        self.in_multi_core_loop = False
        self.subblock_scope: Scope | None = None  # the body of the sub-block loop that is open
        self.has_subblocks = False
        self.lone_vector_call: Call | None = None  # the first call that needs a Vector core outside such a loop
        self.atomic_dtype: str | None = None  # of the last set_atomic_add in the source, which is what CANN checks
        self.built = False
        self._numbers = itertools.count()

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def new_variable(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, statement: Statement) -> None:
        require(not self.built, "BuildCCE has already closed this kernel")
        scope = self.scope
        is_nd_to_nz = isinstance(statement, Call) and statement.name == "data_move_multi_nd2nz"
        require(scope.awaits_nd_to_nz or not is_nd_to_nz, _LOST_PIPE)
        if scope.is_closed or (scope.awaits_nd_to_nz and not is_nd_to_nz):
            raise not_emulated("scope_attr over anything but one data_move_multi_nd2nz")
        scope.is_closed = is_nd_to_nz
        if isinstance(statement, Call):
            self._check_core(statement)
        scope.body.append(statement)

    def _check_core(self, call: Call) -> None:
        is_shared_state = call.name in ("set_atomic_add", "block_barrier")
        if self.subblock_scope:
            require(not call.is_cube_side, f"{call.name} needs the Cube core, but a sub-block is a Vector core")
            if is_shared_state or not call.operands:
                raise not_emulated(f"{call.name} in a sub-block")
        elif call.is_cube_side or call.name == "block_barrier_all":
            pass
        elif not (call.name == "scalar_load" and call.operands[0].buffer.scope == "GM"):  # every core reads its own
            self.lone_vector_call = self.lone_vector_call or call

    def check_assignable(self, scopes: Iterable[Scope]) -> None:
        """Each core has its own registers."""
        self.check_visible(scopes)
        if self.subblock_scope:
            own = self.scopes[self.scopes.index(self.subblock_scope) :]
            require(
                all(scope in own for scope in scopes), "a sub-block cannot set a Scalar that is declared outside it"
            )

    @contextmanager
    def inside(self, body: list[Statement], *, dead: bool = False) -> Iterator[None]:
        self.scopes.append(Scope([] if dead else body, dead or self.scope.dead))
        try:
            yield
        finally:
            self.scopes.pop()

    def check_visible(self, scopes: Iterable[Scope]) -> None:
        require(
            all(scope in self.scopes for scope in scopes),
            "a Tensor, Scalar or loop variable is used outside the scope that declared it",
        )

    def check_support(self, call: str, dtype: str = "") -> None:
        dtypes = tik_dtypes(self.chip, call) or frozenset()
        require(dtypes, f"{self.chip.name} has no {call}", "unsupported")
        require(not dtype or dtype in dtypes, f"{self.chip.name} has no {call} for {dtype}", "unsupported")
