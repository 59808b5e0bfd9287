"""Finding LayerNorm and RMSNorm, with the transposes around them and a residual sum in front."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple, cast

from tbe_ops.patterns.algebra import ARITHMETIC, Algebra, Polynomial, symbol
from tbe_ops.patterns.graph import Shape, Step, Tensor, like, source, upstream
from tbe_ops.patterns.match import Match, beside, broadcasts, build, parameter, shown, widened

_LAYER, _RMS, _ROW = "FusedLayerNorm", "FusedRmsNorm", "FusedRowNorm"
_WITH_SUM = {_LAYER: "FusedAddLayerNorm", _RMS: "FusedAddRmsNorm"}
_X, _ROOT, _NORMALISED = map(symbol, ("x", "root", "normalised"))

STARTS = ("power", "normalise", _LAYER, _RMS, _ROW)


def matches(step: Step) -> Iterator[Match]:
    for norm in {"power": _spelled_out, "normalise": _whole}.get(step.kind, _ours)(step):
        for form in (norm,) if norm.fault else (*_without_transposes(norm), norm):
            if not form.fault:
                yield from _with_sum(form)
            if form is not norm or step.kind in ("power", "normalise"):
                yield form.but(inputs=_in_one_dtype(form))


def _in_one_dtype(norm: Match) -> list[Tensor]:
    dtype = norm.outputs[0].dtype if norm.outputs else None
    return [(beside if place else widened)(each, dtype) for place, each in enumerate(norm.inputs)]


def _ours(step: Step) -> Iterator[Match]:
    x = source(step.inputs[0])
    if x.shape and all(-len(x.shape) <= axis < len(x.shape) for axis in step["axes"]):
        axes = sorted(axis % len(x.shape) - len(x.shape) for axis in step["axes"])
        op_type = step.kind if step.kind != _ROW else _LAYER if step["centre"] else _RMS
        yield Match(op_type, step, [step.output], [x, *step.inputs[1:]], {"axes": axes, "epsilon": step["epsilon"]})


def _whole(step: Step) -> Iterator[Match]:
    attributes = {"axes": step["axes"], "epsilon": step["epsilon"]}
    norm = Match(_LAYER if step["centre"] else _RMS, step, (), [source(step.inputs[0])], attributes)
    if not step["axes"]:
        return iter([norm.but(fault="the rank of x is unknown")])
    return _with_parameters(norm, Algebra({step.output: _NORMALISED}), _NORMALISED)


class _Moment(NamedTuple):
    """The mean of a power of x."""

    power: int
    axes: tuple[int, ...] | None
    keepdims: bool | None  # None if it was taken of a value in which dropped axes were broadcast


def _mean(value: Polynomial, axes: tuple[int, ...] | None, keepdims: bool, times: int) -> Polynomial:
    """A mean is linear, so every way to write a variance comes to mean(x²) − mean(x)²."""
    result = value * 0
    is_aligned = all(each.keepdims for monomial in value.terms for each, _ in monomial if isinstance(each, _Moment))
    for monomial, factor in value.terms.items():
        powers = dict(monomial)
        power = powers.pop("x", 0)
        if not all(isinstance(each, _Moment) and each.axes == axes for each in powers):
            raise ArithmeticError("not a statistic of x alone")
        if not is_aligned:
            powers = {cast(_Moment, each)._replace(keepdims=None): count for each, count in powers.items()}
        term = Polynomial({frozenset(powers.items()): factor * times})
        result += term * symbol(_Moment(power, axes, keepdims if is_aligned else None)) if power else term
    return result


def _with_axes_again(x: Tensor, value: Polynomial, shape: Shape | None) -> Polynomial:
    """A reshape may give statistics back the axes that their mean dropped."""

    def kept(each: Hashable) -> Polynomial:
        if not (isinstance(each, _Moment) and each.axes and each.keepdims is not None and x.shape):
            raise ArithmeticError("not a statistic")
        if shape != tuple(1 if axis in each.axes else size for axis, size in enumerate(x.shape, -len(x.shape))):
            raise ArithmeticError("not in the shape of the rows")
        return symbol(each._replace(keepdims=True))

    if value.unknowns:
        raise ArithmeticError("not a statistic of x alone")
    result = _X * 0
    for monomial, factor in value.terms.items():
        result += math.prod((kept(each) ** power for each, power in monomial), start=_X * 0 + factor)
    return result


class _Floor(NamedTuple):
    """What a bound above 0 adds to a statistic."""

    bound: float


def _clamped(value: Polynomial, bound: float) -> Polynomial:
    """Keras guards against a variance that rounding has made negative."""
    if not any(value.equals(statistic) for _, _, statistic in _statistics(value)):
        raise ArithmeticError("the bound may take effect")
    return value + symbol(_Floor(bound)) if bound > 0 else value


def _statistics(value: Polynomial) -> Iterator[tuple[_Moment, Polynomial, Polynomial]]:
    """For each mean square in the value, what a norm divides and what it takes the root of: LayerNorm's, RMSNorm's."""
    for square in (each for each in value.symbols if isinstance(each, _Moment) and each.power == 2):
        mean = symbol(square._replace(power=1))
        yield square, _X - mean, symbol(square) - mean**2
        yield square, _X, symbol(square)


def _spelled_out(root: Step) -> Iterator[Match]:
    if abs(root["exponent"]) == 0.5:
        found = [forms for x in _averaged(root.inputs[0]) if (forms := _divided_by(root, x))]
        # The earliest x that will do is the true one, since a LayerNorm is also a norm of x − mean.
        yield from min(found, key=lambda forms: not forms[0].outputs, default=())


def _averaged(radicand: Tensor) -> list[Tensor]:
    """What x may be, earliest first: it is at most a square and a difference away from a mean."""
    before = upstream(radicand, [*ARITHMETIC, "at_least", "reshape"])
    found = [step.inputs[0] for each in before if (step := each.made_by("mean"))]
    for kinds in (("power", "mul"), ("sub", "add")):
        steps = [step for each in found if (step := upstream(each, ["cast"])[-1].made_by(*kinds))]
        found += [operand for step in steps for operand in step.inputs if operand.number is None]
    return sorted(dict.fromkeys(map(source, found)), key=lambda each: each.place)


def _divided_by(root: Step, x: Tensor) -> list[Match]:
    """Nothing unless the root is that of a statistic of x."""
    known = {x: _X, root.output: _ROOT ** (2 * root["exponent"])}
    algebra = Algebra(known, mean=_mean, at_least=_clamped, reshape=partial(_with_axes_again, x))
    radicand = algebra.of(root.inputs[0])
    spread = radicand - radicand.constant
    for square, numerator, statistic in _statistics(radicand):
        attributes = {"axes": list(square.axes or ()), "epsilon": radicand.constant}
        norm = Match(_RMS if numerator is _X else _LAYER, root, (), [x], attributes)
        for floor in (each for each in spread.symbols if isinstance(each, _Floor)):
            if spread.equals(statistic + symbol(floor)):
                return [norm.but(fault=f"it takes the mean of the squares to be at least {floor.bound:g}")]
        if spread.solve(statistic.__add__, 1):
            return [norm.but(fault="epsilon is not a single constant")]
        if not spread.equals(statistic, math.inf):
            continue
        if not spread.equals(statistic):
            factor = spread.terms[frozenset({(square, 1)})]
            return [norm.but(fault=f"it takes the root of {factor:.4g} times the mean of the squares")]
        if not square.axes:
            return [norm.but(fault="the rank of x is unknown" if x.shape is None else "its mean's axes are not known")]
        if not square.keepdims:
            return [norm.but(fault="its mean drops the axes that it reduces")]
        normalised = numerator / _ROOT
        found = list(_with_parameters(norm, algebra, normalised))
        return found or [norm.but(fault=_undivided(algebra, root, normalised))]
    return []


def _undivided(algebra: Algebra, root: Step, normalised: Polynomial) -> str:
    values = [value for _, value in algebra.onward(root.output)]
    if any(value.constant and (value - value.constant).equals(_ROOT) for value in values):
        return "epsilon is added after the root"
    if any(value.equals(normalised, math.inf) or value.solve(normalised.__mul__, 1, math.inf) for value in values):
        return "a constant factor is mixed into its division by the root"
    symbols = algebra.of(root.inputs[0]).symbols.union(*(value.symbols for value in values))
    if len({each.axes for each in symbols if isinstance(each, _Moment)}) > 1:
        return "its means are over different axes"
    return "the statistics are not those of the tensor that they divide, or reach it by more than arithmetic"


def _with_parameters(norm: Match, algebra: Algebra, normalised: Polynomial) -> Iterator[Match]:
    formulas: dict[tuple[str, ...], Callable[..., Polynomial]] = {
        (): lambda: normalised,
        ("gamma",): lambda gamma: normalised * gamma,
        ("beta",): lambda beta: normalised + beta,
        ("gamma", "beta"): lambda gamma, beta: normalised * gamma + beta,
    }
    for y, value in algebra.onward(norm.step.output):
        for names, formula in formulas.items():
            found = value.solve(formula, len(names))
            if found is not None and (norm.op_type == _LAYER or "beta" not in names):
                yield _given(norm.but(outputs=[y]), dict(zip(names, found, strict=True)))


def _given(norm: Match, tensors: dict[str, Tensor]) -> Match:
    (x,), axes, parameters = norm.inputs, norm.attributes["axes"], []
    for name, tensor in tensors.items():
        if not (found := parameter(tensor, x.shape, axes)):
            return norm.but(fault=f"{name} is {shown(tensor)}, and does not span exactly the axes {axes} of {shown(x)}")
        parameters.append(found)
    if list(tensors) == ["beta"]:
        if not all(isinstance(size, int) for size in parameters[0].shape or ()):
            return norm.but(fault="it has a beta of open size and no gamma")
        parameters.insert(0, build("full", [], like(parameters[0]), value=1))
    return norm.but(inputs=[x, *parameters])


def _without_transposes(norm: Match) -> Iterator[Match]:
    """A transpose that is undone after the norm only says which axes are meant."""
    if not (before := norm.inputs[0].made_by("transpose")):
        return
    order = before["order"]
    axes = [order[axis] - len(order) for axis in norm.attributes["axes"]]
    for after in norm.outputs[0].read_by("transpose"):
        if [order[axis] for axis in after["order"]] == sorted(order) and axes == sorted(axes):
            inputs = [source(before.inputs[0]), *norm.inputs[1:]]
            yield norm.but(outputs=[after.output], inputs=inputs, attributes={**norm.attributes, "axes": axes})


def _with_sum(norm: Match) -> Iterator[Match]:
    total, *parameters = _in_one_dtype(norm)
    if not (step := total.made_by("add")) or broadcasts(*step.inputs):
        return
    terms = [source(term) if source(term).dtype == total.dtype else term for term in step.inputs]
    added = norm.but(op_type=_WITH_SUM[norm.op_type], outputs=[*norm.outputs, total], inputs=[*terms, *parameters])
    if terms[0].shape is None or terms[0].shape != terms[1].shape:
        added = added.but(step=step, fault=f"the sum of {shown(terms[0])} and {shown(terms[1])} may broadcast")
    yield added
