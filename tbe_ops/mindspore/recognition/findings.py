"""What examining one cell gives."""

from dataclasses import dataclass, field
from typing import Any

from tbe_ops.mindspore.guards import Site


class Unrecognised(Exception):
    """Its text says why a cell is left as it is."""


@dataclass
class Findings:
    """`source` is a `construct` that asks `self._tbe_guard` before it uses each of the sites."""

    sites: list[Site] = field(default_factory=list)
    source: str = ""
    names: dict[str, Any] = field(default_factory=dict)  # what it sees, besides the globals of `module`
    module: str = __name__
