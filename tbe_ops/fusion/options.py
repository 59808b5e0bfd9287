"""What the user asks of `fuse`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.input_shapes import DeclaredShapes, InputShapes, Shapes, complete_shapes, expected_shapes
from tbe_ops.fusion.verification import Progress, no_progress
from tbe_ops.operators.registry import find_operator, operators

DTYPES = ("float16",)


@dataclass(frozen=True)
class Options:
    """As the arguments of `fuse`, but checked."""

    target: str = "atc"
    soc: str | None = None
    verify: bool = False
    only: Collection[str] = ()  # functions' names
    skip: Collection[str] = ()
    force: bool = False
    dtype: str | None = None
    keep_dtype: Collection[str] = ()  # the names of the model's nodes that `dtype` is not for
    input_shape: Shapes = field(default_factory=dict)
    dynamic_dims: str | None = None
    inputs: Path | None = None
    progress: Progress = no_progress  # of verification
    # From `convert`: those that ATC's precision mode allows. The nodes of ours that a model came with must then run.
    roundings: Collection[tuple[str, str]] | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise ArgumentError(f"dtype is {self.dtype!r}; it must be {' or '.join(map(repr, DTYPES))}, or None")
        if self.inputs is not None and not self.verify:
            raise ArgumentError("--inputs gives the inputs for --verify; add that")
        if both := sorted({*self.only} & {*self.skip}):
            raise ArgumentError(f"--only and --skip both name {both[0]}")

    def expected_shapes(self, inputs: DeclaredShapes) -> list[InputShapes]:
        """One or more sets of shapes that the model will be fed. They serve to decide and to verify, never to prove."""
        return expected_shapes(complete_shapes(inputs, self.input_shape), self.dynamic_dims)

    def exclusion(self, name: str) -> str | None:
        """Why the operator is not wanted. The name of an operator also covers its variants."""
        names = {name, operators()[name].declaration.variant_of}
        if names.intersection(self.skip):
            return "--skip leaves it out"
        return "--only leaves it out" if self.only and names.isdisjoint(self.only) else None


def operator_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """From one name or several, as they are typed."""
    given = names if isinstance(names, Iterable) and not isinstance(names, str) else [] if names is None else [names]
    return tuple(dict.fromkeys(find_operator(str(name).strip()).name for name in given))
