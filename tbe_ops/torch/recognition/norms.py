"""LayerNorm and RMSNorm over the last axis, however a module writes them."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tbe_ops.torch import functions, layers
from tbe_ops.torch.recognition import code
from tbe_ops.torch.recognition.findings import Findings, Site
from tbe_ops.torch.recognition.probing import (
    FLOATS,
    Probe,
    Settings,
    Unrecognised,
    Watch,
    agrees,
    hold,
    noise,
    own_tensors,
    remembered,
)
from tbe_ops.torch.serving import is_in_order, serves

_NAMES_IN_A_NORM = {"rsqrt", "sqrt", "mean", "var", "std", "norm", "vector_norm", "layer_norm", "rms_norm"}
_LEADING_AXES = ((6,), (2, 6), (2, 3, 6), (1, 2, 3, 6))


@dataclass(frozen=True)
class Norm:
    centred: bool
    epsilon: float
    gamma: str | None  # the names of the weights
    beta: str | None
    offset: float  # added to gamma
    width: int | None  # None for any
    keeps_strides: bool = False
    settings: Settings = ()
    result_dtypes: tuple[tuple[tuple[torch.dtype, Any], torch.dtype], ...] = ()  # by those of x and the weights

    def formula(self, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        x = x.double() - x.double().mean(-1, keepdim=True) * self.centred
        y = x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        y = y * (weights[self.gamma].double() + self.offset) if self.gamma else y
        return y + weights[self.beta] if self.beta else y


def find(module: nn.Module, found: Findings) -> None:
    kind: Any = type(module)
    if kind.__module__.startswith("torch.nn.modules") or isinstance(module, layers.NORMS):
        return
    names = code.names_in_methods(kind)
    looks_alike = "norm" in kind.__name__.lower() or bool(names & {"rsqrt", "layer_norm", "rms_norm"})
    if module._modules.keys() - {"parametrizations"} or not (looks_alike or names & _NAMES_IN_A_NORM):
        return
    try:
        norm = _recognise(module)
    except Unrecognised as reason:
        if looks_alike:
            found.left.append(str(reason))
        return
    found.methods["forward"] = _forward(kind.forward, norm)
    found.sites.append(Site("", "layer_norm" if norm.centred else "rms_norm"))


@remembered
def _recognise(module: nn.Module, probe: Probe) -> Norm:
    if module._modules:
        raise Unrecognised("its weights are parametrized")
    if len(inspect.signature(type(module).forward).parameters) != 2:
        raise Unrecognised("it takes more than one input")
    shapes = {name: tuple(tensor.shape) for name, tensor in own_tensors(module).items()}
    vectors = [name for name, shape in shapes.items() if len(shape) == 1]
    if len(shapes) > 2 or len(vectors) < len(shapes) or len(set(shapes.values())) > 1:
        raise Unrecognised("its weights are not one scale and one shift along the last axis")
    stated = shapes[vectors[0]] if vectors else getattr(module, "normalized_shape", None)
    width = stated[-1] if isinstance(stated, tuple) else None
    if width == 1:
        raise Unrecognised("its weights are single numbers")
    weights = {name: noise(*shapes[name], seed=seed) for seed, name in enumerate(vectors, 1)}

    watch = Watch(width_is_fixed=width is not None)
    transposed = noise(2, 3, 5, width or 24, seed=0).transpose(1, 2)
    keeps_strides = not getattr(next(probe.results(watch, transposed, weights)), "is_contiguous", bool)()
    numbers = set(watch.numbers)
    # Rows from far below the root of any epsilon to far above, with a mean that tells the two norms apart.
    scales = torch.tensor([1e-7, 1e-5, 1e-3, 0.03, 1.0, 1e3], dtype=torch.float32)[:, None]
    inputs = [(noise(*axes, width or 8 * len(axes), seed=0) + 0.5) * scales for axes in _LEADING_AXES]
    pairs = [(x, y) for x in inputs for y in probe.results(watch, x, weights)]
    for norm in _candidates(vectors, numbers, width):
        if all(agrees(y, norm.formula(x, weights)) for x, y in pairs):
            dtypes = tuple(_result_dtypes(norm, probe, weights, numbers))
            return replace(norm, keeps_strides=keeps_strides, result_dtypes=dtypes, settings=probe.settings)
    raise Unrecognised("its result is not that of LayerNorm or RMSNorm over the last axis")


def _candidates(vectors: list[str], numbers: set[float], width: int | None) -> Iterator[Norm]:
    epsilons = [*sorted(number for number in numbers if number > 0), layers.DEFAULT_RMS_EPSILON]
    roles = dict.fromkeys(itertools.permutations([*vectors, None, None], 2))
    for (gamma, beta), centred, offset, epsilon in itertools.product(roles, (False, True), (0.0, 1.0), epsilons):
        if (centred or not beta) and (gamma or not offset):
            yield Norm(centred, epsilon, gamma, beta, offset, width)


def _result_dtypes(norm: Norm, probe: Probe, weights: Mapping[str, Tensor], numbers: set[float]) -> Iterator[Any]:
    """For each pair of dtypes in which the module computes the same, with autocast and without."""
    for of_x, of_weights in itertools.product(FLOATS, FLOATS if weights else [None]):
        x, watch = noise(2, 3, norm.width or 24, seed=0, dtype=of_x), Watch()
        cast = {name: weight.to(of_weights) for name, weight in weights.items()}
        try:
            results = list(probe.results(watch, x, cast))
            for narrow in FLOATS[1:]:
                with torch.autocast("cpu", narrow):
                    results.append(next(probe.results(watch, x, cast)))
        except Unrecognised:
            continue
        expected = norm.formula(x, cast)
        if watch.numbers == numbers and all(agrees(y, expected, torch.bfloat16) for y in results):
            dtype, *others = {y.dtype for y in results}
            if not others and dtype in (of_x, torch.float32):
                yield (of_x, of_weights), dtype


@functools.cache
def _forward(stock: Callable[..., Any], norm: Norm) -> Callable[..., Any]:
    result_dtypes, settings, epsilon = dict(norm.result_dtypes), norm.settings, norm.epsilon
    name = "layer_norm" if norm.centred else "rms_norm"
    operator = getattr(functions, name)

    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        if len(inputs) != 1 or named or not hold(settings, self):
            return stock(self, *inputs, **named)
        (x,) = inputs
        gamma = getattr(self, norm.gamma) if norm.gamma else None
        beta = getattr(self, norm.beta) if norm.beta else None
        weight = beta if gamma is None else gamma
        dtype = result_dtypes.get((x.dtype, getattr(weight, "dtype", None))) if isinstance(x, Tensor) else None
        if dtype is None or (gamma is None) != (norm.gamma is None) or layers.autocast_widens(x):
            return stock(self, x)
        wide = x if x.dtype is dtype else x.to(dtype)
        if norm.offset:
            gamma = gamma.float() + norm.offset  # type: ignore[union-attr]
        elif gamma is not None and gamma.dtype is not dtype:
            gamma = gamma.float()
        weights = (gamma, beta) if norm.centred else (gamma,)
        if not (serves(name, wide, *weights) and x.ndim > 1 and _fits(x, norm.width, weights)):
            return stock(self, x)
        if not norm.keeps_strides or is_in_order(x):
            return operator(wide, *weights, epsilon=epsilon)
        if x.ndim > 2 and is_in_order(x.transpose(-3, -2)):  # heads before tokens
            return operator(wide.transpose(-3, -2), *weights, epsilon=epsilon).transpose(-3, -2)
        return stock(self, x)

    return forward


def _fits(x: Tensor, width: int | None, weights: tuple[Tensor | None, ...]) -> bool:
    for weight in weights:
        if weight is not None and weight.shape != (width,):
            return False
    return width is None or x.shape[-1] == width
