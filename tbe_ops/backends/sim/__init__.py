"""`backend="sim"`: an operator's CANN entry function, built for a chip on the stand-in, and run on simulated cores."""

from tbe_ops.backends.sim.binaries import Launchable, build

__all__ = ["Launchable", "build"]
