"""`tbe.tvm`: placeholders, scalar expressions and hand-written computes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.expr import IterVar, Node, PrimExpr, apply, as_refusal, dtype_of, unwrap, wrap
from tbe_ops.emulator.tbe.graph import HAND_WRITTEN, Tensor, as_index, as_shape, make_node, to_te
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal
from tbe_ops.emulator.tbe.tik.recorder import CoreAxis

__all__ = [
    "Tensor",
    "abs",
    "all",
    "any",
    "compute",
    "const",
    "exp",
    "floordiv",
    "floormod",
    "log",
    "max",
    "min",
    "placeholder",
    "reduce_axis",
    "select",
    "sqrt",
    "sum",
    "thread_axis",
    "var",
]

Scalar = PrimExpr | float
Axes = IterVar | Sequence[IterVar]


def placeholder(
    shape: Sequence[Any], dtype: str | None = None, name: str = "placeholder", attrs: Mapping[str, Any] | None = None
) -> Tensor:
    with as_refusal("placeholder"):
        return Tensor(te.placeholder(as_shape(shape), dtype or "float32", name), attrs)


def compute(
    shape: Sequence[Any],
    fcompute: Callable[..., Scalar],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Tensor:
    """A tensor given by a function of its indices. Whatever its tag, `auto_schedule` refuses it."""
    dims = as_shape(shape)
    parameters = inspect.getfullargspec(fcompute)
    if parameters.defaults or parameters.kwonlyargs or parameters.varkw:
        raise refusal(f"the function of compute {name!r} may have no default or keyword parameters")

    def body(*indices: Node) -> Node:
        return unwrap(fcompute(*map(wrap, indices)))

    return Tensor(make_node(HAND_WRITTEN, name, dims, body), attrs)


def const(value: float, dtype: str | None = None) -> PrimExpr:
    if not isinstance(value, int | float):
        raise refusal(f"const takes a Python number, got {type(value).__name__}")
    return wrap(unwrap(value, dtype))


def var(name: str = "tindex", dtype: str | None = None) -> PrimExpr:
    with as_refusal("var"):
        return wrap(te.var(name, dtype or "int32"))


def reduce_axis(dom: Sequence[Any], name: str = "rv") -> IterVar:
    begin, end = (as_index(bound) for bound in dom)
    return IterVar(te.reduce_axis((begin.astype(dtype_of(end)), end), name))


def thread_axis(dom: str | None = None) -> CoreAxis:
    """Only as the node of TIK's `scope_attr`."""
    if dom != "cce":
        raise not_emulated(f"the thread axis {dom!r}")
    return CoreAxis()


def select(cond: PrimExpr, t: Scalar, f: Scalar) -> PrimExpr:
    """`t` where `cond` holds, else `f`. Both are evaluated, and their dtypes must agree."""

    def branch(value: Scalar, other: Scalar) -> Node:
        beside_int64 = isinstance(value, int) and isinstance(other, PrimExpr) and other.dtype == "int64"
        return unwrap(value, "int64" if beside_int64 else None)

    chosen, otherwise = branch(t, f), branch(f, t)
    if dtype_of(chosen) != dtype_of(otherwise):
        raise refusal(f"select needs branches of one dtype, got {dtype_of(chosen)} and {dtype_of(otherwise)}")
    with as_refusal("select"):
        return wrap(tirx.Select(unwrap(cond), chosen, otherwise))


def all(*args: PrimExpr) -> PrimExpr:
    return apply(tirx.all, *args)


def any(*args: PrimExpr) -> PrimExpr:
    return apply(tirx.any, *args)


def abs(x: Scalar) -> PrimExpr:
    return apply(tirx.abs, x)


def exp(x: Scalar) -> PrimExpr:
    return apply(tirx.exp, x)


def log(x: Scalar) -> PrimExpr:
    return apply(tirx.log, x)


def sqrt(x: Scalar) -> PrimExpr:
    return apply(tirx.sqrt, x)


def floordiv(a: Scalar, b: Scalar) -> PrimExpr:
    return apply(tirx.floordiv, a, b)


def floormod(a: Scalar, b: Scalar) -> PrimExpr:
    return apply(tirx.floormod, a, b)


def _reduce_or_combine(reducer: Callable[..., Node], expr: Scalar, axis: Axes | Scalar) -> PrimExpr:
    """As in TVM, a reducer given a second value in place of axes combines the two."""
    if not isinstance(axis, IterVar | list | tuple):
        return apply(reducer, expr, axis)
    axes = [axis] if isinstance(axis, IterVar) else axis
    for item in axes:
        if not isinstance(item, IterVar):
            raise refusal(f"a reduction runs over axes from reduce_axis, got {item!r}")
    return wrap(reducer(unwrap(expr), axis=[to_te(item) for item in axes]))


def sum(expr: Scalar, axis: Axes) -> PrimExpr:
    return _reduce_or_combine(te.sum, expr, axis if isinstance(axis, list | tuple) else [axis])  # type: ignore[list-item]


def max(expr: Scalar, axis: Axes | Scalar) -> PrimExpr:
    return _reduce_or_combine(te.max, expr, axis)


def min(expr: Scalar, axis: Axes | Scalar) -> PrimExpr:
    return _reduce_or_combine(te.min, expr, axis)
