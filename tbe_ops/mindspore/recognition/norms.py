"""LayerNorm and RMSNorm over the last axes, however a cell writes them."""

import contextlib
import dis
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn
from mindspore.graph.api import _pynative_executor

from tbe_ops.core.binding import Layout
from tbe_ops.mindspore import functions, guards, layers, nodes, operands
from tbe_ops.mindspore.recognition.findings import Findings, Unrecognised

_FLOATS = "float32", "float16", "bfloat16"
_SURE_SIGNS = {"rsqrt", "Rsqrt", "layer_norm", "rms_norm", "RmsNorm"}
_SIGNS = _SURE_SIGNS | {"sqrt", "Sqrt", "var", "std", "norm"}
_MAY_HIDE = re.compile(  # from a small input
    r"(as)?numpy|item|tolist|any|all|clamp\w*|clip\w*|where|select|(a|reduce)?(max|min)(imum)?|nan_?to_?num|is_?(nan|inf|finite)"
    r"|masked_?fill|random",
    re.IGNORECASE,
)
_LEADING_AXES = (6,), (2, 6), (2, 3, 6)
_QUEUES = 4  # through which PyNative mode passes a launch; each may hold an error
_USUAL_EPSILONS = 1e-5, 1e-6, 1e-7, 1e-8, 1e-12  # for one that is a default of some function

Dtypes = tuple[str, str | None, str | None]  # of x, of the weights, and of `to_float`


@dataclass(frozen=True)
class Norm:
    centred: bool
    epsilon: float
    gamma: str | None  # the names of the weights
    beta: str | None
    offset: float = 0.0  # added to gamma
    shape: tuple[int, ...] = (-1,)  # of the normalised axes
    ranks: Sequence[int] = range(1, 9)
    settings: tuple[tuple[str, Any], ...] = ()
    dtypes: frozenset[Dtypes] = frozenset()  # with which the stock cell gives this result, in x's dtype
    path: str = ""

    @property
    def operator(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def formula(self, x: np.ndarray, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True, dtype="float64") * self.centred
        y = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        y = y * (weights[self.gamma] + self.offset) if self.gamma else y
        return y + weights[self.beta] if self.beta else y

    def obstacle(self, cell: nn.Cell, layouts: Sequence[Layout] | None) -> str | None:
        weights = [guards.layout_of(getattr(cell, name)) for name in (self.gamma, self.beta) if name]
        if not guards.still_has(cell, self.settings) or not all(each and each.shape == self.shape for each in weights):
            return "it has been changed"
        of_weights, *others = {each.dtype for each in weights if each} or [None]
        narrowed = guards.float_type(cell)
        dtype = layouts[0].dtype if layouts else narrowed or of_weights or "float32"
        if others or (dtype, of_weights, narrowed) not in self.dtypes:
            return f"it is not confirmed for {dtype}"
        shape = layouts[0].shape if layouts else (1,) * (self.ranks[-1] - len(self.shape)) + self.shape
        if len(shape) not in self.ranks or self.shape not in ((-1,), shape[-len(self.shape) :]):
            return "it is not confirmed for this shape"
        inputs = [Layout(dtype, shape), *[None] * (1 + self.centred)]
        return nodes.refusal(self.operator, inputs, axis=tuple(range(-len(self.shape), 0)), epsilon=self.epsilon)


def find(cell: nn.Cell, found: Findings) -> None:
    kind = type(cell)
    if isinstance(cell, layers.LayerNorm | layers.RMSNorm) or cell.name_cells():
        return
    if kind.construct in (nn.LayerNorm.construct, mint.nn.LayerNorm.construct):
        norm = _of_stock(cell)
    elif kind.construct.__module__.startswith("mindspore."):
        return
    else:
        names = {name for code in _code(kind) for name in code.co_names}
        names |= {type(value).__name__ for value in vars(cell).values()}
        looks_alike = "norm" in kind.__name__.lower() or names & _SURE_SIGNS
        try:
            if not (looks_alike or names & _SIGNS):
                return
            if any(map(_MAY_HIDE.fullmatch, names)) or any(map(_orders, _code(kind))):
                raise Unrecognised("what it does may depend on its input's values or length")
            norm = _recognise(cell)
        except Unrecognised:
            if looks_alike:
                raise
            return

    _, x = inspect.signature(kind.construct).parameters
    arguments = [x, *(f"_tbe_suited(self.{name}, {x})" if name else "None" for name in (norm.gamma, norm.beta))]
    if norm.offset:
        arguments[1] = f"self.{norm.gamma}.astype('float32') + {norm.offset}"
    options = f"axis={tuple(range(-len(norm.shape), 0))}, epsilon={norm.epsilon!r}"
    found.sites.append(norm)
    found.names = {"_tbe_norm": functions.FUNCTIONS[norm.operator], "_tbe_suited": operands.suited}
    found.source = f"""def construct(self, {x}):
    if self._tbe_guard(0, {x}):
        return _tbe_norm({", ".join(arguments[: 2 + norm.centred])}, {options})
    return self._tbe_stock({x})
"""


def _of_stock(cell: nn.Cell) -> Norm:
    """MindSpore's own cells need no trial, and mint's does not run on every device."""
    shape = tuple(cell.normalized_shape)
    norm = Norm(True, 0.0, None, None, shape=shape, ranks=range(len(shape), 9), settings=guards.settings(cell))
    uniform = {(dtype, own, cast) for dtype in _FLOATS for own in (dtype, None) for cast in (dtype, None)}
    uniform |= {(dtype, "float32", dtype) for dtype in _FLOATS}
    if not isinstance(cell, nn.LayerNorm):
        gamma, beta = (name if getattr(cell, name) is not None else None for name in ("weight", "bias"))
        return replace(norm, epsilon=cell.eps, gamma=gamma, beta=beta, dtypes=frozenset(uniform))

    primitive = cell.layer_norm
    if type(primitive) is not ms.ops.LayerNorm:
        raise Unrecognised("its primitive has been replaced")
    firsts = primitive.begin_norm_axis, primitive.begin_params_axis
    ranks = [rank for rank in norm.ranks if all(first in (rank - len(shape), -len(shape)) for first in firsts)]
    if not ranks:
        raise Unrecognised("its weights span other axes than those that it normalises")
    dtypes = frozenset(uniform | {(dtype, "float32", None) for dtype in _FLOATS})
    return replace(norm, epsilon=primitive.epsilon, gamma="gamma", beta="beta", ranks=ranks, dtypes=dtypes)


def _code(kind: type) -> Iterator[CodeType]:
    """Of its methods, and of the functions outside MindSpore that they lead to."""
    bases = kind.__mro__[: kind.__mro__.index(nn.Cell)]
    members = [getattr(each, "__func__", each) for base in bases for each in vars(base).values()]
    found = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    for function in found:  # which grows
        yield function.__code__
        for called in map(function.__globals__.get, function.__code__.co_names * (function.__name__ != "__init__")):
            if inspect.isfunction(called) and called not in found and not called.__module__.startswith("mindspore."):
                found.append(called)


def _orders(code: CodeType) -> bool:
    return code.co_name != "__init__" and any(
        each.opname == "COMPARE_OP" and each.argval in ("<", "<=", ">", ">=") for each in dis.get_instructions(code)
    )


def _noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape)


def _tensor(values: np.ndarray, dtype: str = "float32") -> Tensor:
    return Tensor(values.astype("float32")).astype(getattr(ms, dtype))


def _agrees(result: Any, expected: np.ndarray, dtype: str = "float32") -> bool:
    if not isinstance(result, Tensor) or (nodes.dtype_name(result.dtype), result.shape) != (dtype, expected.shape):
        return False
    error = np.abs(result.astype(ms.float32).asnumpy() - expected).max(-1)
    return bool((error <= (2e-5 if dtype == "float32" else 2**-5) * np.abs(expected).max(-1)).all())


def _trial(cell: nn.Cell, weights: Mapping[str, np.ndarray], dtype: str = "float32") -> nn.Cell:
    """A copy with telling weights, since ones and zeros hide what they are for. It has no hooks."""
    twin = nn.Cell.__new__(type(cell))
    nn.Cell.__init__(twin)
    vars(twin).update(guards.own_attributes(cell))
    for name, values in weights.items():
        twin.insert_param_to_cell(name, Parameter(_tensor(values, dtype), name))
    return twin


def _result(function: Any, x: Tensor) -> Any:
    try:
        result = function(x)
        if isinstance(result, Tensor):
            result.astype(ms.float32).asnumpy()  # a launch fails only here
    except Exception:  # anyone's code, on an input that it may not be made for
        for _ in range(_QUEUES):  # or the errors of its later launches would surface in the user's next call
            with contextlib.suppress(Exception):
                _pynative_executor.sync()
        return None
    return result


def _recognise(cell: nn.Cell) -> Norm:
    if len(inspect.signature(type(cell).construct).parameters) != 2 or type(cell).construct.__code__.co_argcount != 2:
        raise Unrecognised("it takes more than one input")
    shapes = {name: each.shape for name, each in cell.parameters_and_names(expand=False)}
    holds_tensors = any(isinstance(value, Tensor) for value in vars(cell).values()) or any(True for _ in cell.buffers())
    shape, *others = set(shapes.values()) or [(-1,)]
    if holds_tensors or others or len(shape) != 1 or shape == (1,) or len(shapes) > 2:
        raise Unrecognised("its tensors are not one scale and one shift along the last axis")
    weights = {name: _noise(*shape, seed=seed) for seed, name in enumerate(shapes, 1)}
    twin = _trial(cell, weights)

    # Rows from far below the root of any epsilon to far above, with a mean that tells the two norms apart.
    scales = np.array([1e-7, 1e-5, 1e-3, 0.03, 1.0, 1e3])[:, None]
    inputs = [(_noise(*axes, shape[0] if shapes else 8 * len(axes)) + 0.5) * scales for axes in _LEADING_AXES]
    trials = [(x, _result(twin.set_train(trains), _tensor(x))) for x in inputs for trains in (True, False)]
    trials = [(x, y) for x, y in trials if y is not None]
    if not trials:
        raise Unrecognised("it does not run on a small input here")
    fits = (
        norm for norm in _candidates(cell, [*shapes]) if all(_agrees(y, norm.formula(x, weights)) for x, y in trials)
    )
    if (norm := next(fits, None)) is None:
        raise Unrecognised("its result is not that of LayerNorm or RMSNorm over the last axis")

    x = _noise(*trials[0][0].shape) + 0.5
    _confirm_gradients(norm, twin, x, weights)
    ranks, dtypes = sorted({x.ndim for x, _ in trials}), frozenset(_dtypes(norm, cell, x, weights))
    return replace(norm, shape=shape, ranks=ranks, settings=guards.settings(cell), dtypes=dtypes)


def _candidates(cell: nn.Cell, weights: list[str]) -> Iterator[Norm]:
    numbers = [value for _, value in guards.settings(cell)]
    numbers += [constant for code in _code(type(cell)) for constant in code.co_consts]
    epsilons = [*(number for number in numbers if isinstance(number, float) and number > 0), *_USUAL_EPSILONS]
    roles = dict.fromkeys(itertools.permutations([*weights, None, None], 2))
    for (gamma, beta), centred, offset, epsilon in itertools.product(roles, (False, True), (0.0, 1.0), epsilons):
        if (centred or not beta) and (gamma or not offset):
            yield Norm(centred, float(epsilon), gamma, beta, offset)


def _confirm_gradients(norm: Norm, twin: nn.Cell, x: np.ndarray, weights: Mapping[str, np.ndarray]) -> None:
    """A `stop_gradient` does not show in the result. Each gradient is held to the formula's slope along it."""
    dy, parameters = _noise(*x.shape, seed=3), [getattr(twin, name) for name in weights]
    found = _result(ms.grad(lambda x: twin(x) * _tensor(dy), 0, parameters or None), _tensor(x))
    if found is None:
        raise Unrecognised("its gradients cannot be tried here")
    values = {"": x, **weights}
    for name, gradient in zip(values, (found[0], *found[1]) if weights else [found], strict=True):
        step = 1e-6 * _noise(*values[name].shape, seed=4)
        ahead, behind = (values | {name: values[name] + each} for each in (step, -step))
        slope = ((norm.formula(ahead[""], ahead) - norm.formula(behind[""], behind)) * dy).sum() / 2
        terms = gradient.asnumpy() * step
        if not abs(terms.sum() - slope) <= 1e-4 * np.linalg.norm(terms):
            raise Unrecognised("its gradients are not those of its result")


def _dtypes(norm: Norm, cell: nn.Cell, x: np.ndarray, weights: Mapping[str, np.ndarray]) -> Iterator[Dtypes]:
    """bfloat16 is taken to go as float16 does, since the CPU has few kernels for it."""
    for of_x in "float32", "float16":
        for of_weights, narrowed in itertools.product({of_x, "float32"}, (None, of_x)):
            twin = _trial(cell, weights, of_weights)
            result = _result(twin.to_float(getattr(ms, narrowed)) if narrowed else twin, _tensor(x, of_x))
            if _agrees(result, norm.formula(x, weights), of_x):
                found = of_x, of_weights if weights else None, narrowed
                yield found
                yield tuple("bfloat16" if each == "float16" else each for each in found)  # type: ignore[misc]
