"""What a kernel did wrong, and where."""

from typing import Literal, NamedTuple

Kind = Literal[
    "argument",  # a call that CANN's front end refuses
    "unsupported",  # an instruction, dtype or data path that the chip lacks
    "capacity",  # more tensors than an on-chip buffer holds
    "field",  # a value that does not fit the instruction's field
    "alignment",
    "overrun",
    "overlap",  # operands that overlap in a way the hardware does not order
    "uninitialised",
    "race",  # two cores at one GM byte with no barrier between them
    "barrier",
    "overflow",
    "arithmetic",  # a scalar division by zero, or one whose rounding is not defined
]


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Trap(RuntimeError):
    """Raised while the kernel is traced if its constants show the fault, otherwise while it runs."""

    def __init__(self, kind: Kind, cause: str, location: Location | None = None) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause, self.location = kind, cause, location
        self.core: int | None = None

    def __str__(self) -> str:
        core = "" if self.core is None else f" on core {self.core}"
        return f"{self.location}: {self.kind}{core}: {self.cause}"
