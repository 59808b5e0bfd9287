"""A simulated AI Core. It runs the programs that the stand-in for `tbe.tik` builds."""

from tbe_ops.emulator.aicore.simulator import simulate
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.tbe.tik.trap import Trap

__all__ = ["Trace", "Trap", "simulate"]
