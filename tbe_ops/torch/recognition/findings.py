"""What is found in one module."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


def stock_class(module: Any) -> Any:
    """The class that it had before `patch`, as far as its methods go."""
    return getattr(type(module), "stock_class", type(module))


class Site(NamedTuple):
    """Work that an operator can do."""

    path: str  # of the layer below the module; "" is the module itself
    operator: str
    obstacle: str | None = None  # which may be gone by the next call
    otherwise: "Site | None" = None


@dataclass
class Findings:
    methods: dict[str, Callable[..., Any]] = field(default_factory=dict)  # to run in place of those so named
    sites: list[Site] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # why it, or a part of it, only looks like such work
