"""How `patch` replaces one class of module."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Swap:
    """A subclass for the instances of one class."""

    replacement: type
    operators: dict[str, str]  # by the path of the layer below the module; "" is the module itself
    obstacle: Callable[[nn.Module], str | None] = lambda _: None
