"""`tbe.common.context`."""

from tbe_ops.emulator.tbe.common.op_context import get_context

__all__ = ["get_context"]
