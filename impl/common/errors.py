"""How an operator says that it cannot take its arguments."""

from __future__ import annotations

from typing import Sequence


class UnsupportedError(RuntimeError):
    """The operator cannot run on these arguments. The message says why."""


class UnsupportedDtypeError(UnsupportedError):
    """With the facts, so that a caller can say how to convert a tensor in its own framework."""

    def __init__(self, message: str, tensor: str, fitting: Sequence[str]) -> None:
        super().__init__(message)
        self.tensor, self.fitting = tensor, fitting


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)
