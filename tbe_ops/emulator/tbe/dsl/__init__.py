"""`tbe.dsl`. Each call checks what CANN checks and adds a `te.compute` with the exact maths."""

from tbe_ops.emulator.tbe.dsl.cast import cast_to, round
from tbe_ops.emulator.tbe.dsl.classifier import classify
from tbe_ops.emulator.tbe.dsl.elementwise import (
    set_value,
    vabs,
    vadd,
    vadds,
    vcmpsel,
    vdiv,
    vexp,
    vlog,
    vmax,
    vmaxs,
    vmin,
    vmins,
    vmul,
    vmuls,
    vrec,
    vrsqrt,
    vsqrt,
    vsub,
)
from tbe_ops.emulator.tbe.dsl.schedule import auto_schedule, build, compute, var, var_attr
from tbe_ops.emulator.tbe.dsl.shapes import broadcast, reduce_max, reduce_mean, reduce_sum

__all__ = [
    "auto_schedule",
    "broadcast",
    "build",
    "cast_to",
    "classify",
    "compute",
    "reduce_max",
    "reduce_mean",
    "reduce_sum",
    "round",
    "set_value",
    "vabs",
    "vadd",
    "vadds",
    "var",
    "var_attr",
    "vcmpsel",
    "vdiv",
    "vexp",
    "vlog",
    "vmax",
    "vmaxs",
    "vmin",
    "vmins",
    "vmul",
    "vmuls",
    "vrec",
    "vrsqrt",
    "vsqrt",
    "vsub",
]
