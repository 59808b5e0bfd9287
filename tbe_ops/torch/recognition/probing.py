"""Running a layer's code on small tensors of our own, so that one agreement holds for all inputs.

The code may only move elements and do smooth arithmetic on them. Two such formulas that agree at random points agree
everywhere. A clamp, a comparison or a branch on a length could hide where no probe goes, so each ends the probe.
"""

import functools
import random
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
Settings = tuple[tuple[str, Any], ...]  # the attributes that a module's code read, and their values

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ABSENT = object()

_ARITHMETIC = """add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv neg addcmul pow
    square sqrt rsqrt reciprocal mean sum var var_mean std norm linalg_norm linalg_vector_norm layer_norm rms_norm
    sigmoid tanh erf erfc exp gelu silu"""
_MOVES = """getitem setitem cat concat concatenate stack chunk split unbind narrow view view_as reshape reshape_as
    flatten unflatten squeeze unsqueeze transpose permute expand expand_as repeat repeat_interleave tile roll flip
    contiguous clone empty_like to type type_as float half bfloat16 double tensor dtype device dim ndim ndimension
    is_floating_point shape size"""
_SMOOTH = frozenset(f"{_ARITHMETIC} {_MOVES}".split())
_CONSTANTS = (int, float, str, tuple, type(None), torch.dtype, FunctionType, BuiltinFunctionType, functools.partial)
_FORGETTERS: list[Callable[[], None]] = []


class Unrecognised(Exception):
    """Its message is the reason in the report."""


class Misfit(Unrecognised):
    """The code broke no rule, and may be recognised on inputs of another shape."""


def _refuse_length(*_: object) -> NoReturn:
    raise Unrecognised("what it does depends on the size of its input")


class _Length(int):
    """A size that differs from call to call. It may shape or slice a tensor, and decides nothing."""

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __mod__ = __floordiv__ = __truediv__ = _refuse_length
    __add__ = __radd__ = __sub__ = __rsub__ = __pow__ = _refuse_length

    def __mul__(self, other: Any) -> Any:
        return _Length(int(self) * int(other)) if isinstance(other, int) else _refuse_length()

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return (type(other) is _Length and int(self) == int(other)) or _refuse_length()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _bounds(name: str, arguments: Any, options: Any) -> Iterator[tuple[int, Any]]:
    """The axes that a call cuts, and where. `x[:, :512]` cuts nothing off a small input."""
    if name == "split" and len(arguments) > 1:
        yield options.get("dim", arguments[2] if len(arguments) > 2 else 0), arguments[1]
    elif name in ("getitem", "setitem"):
        given = arguments[1] if type(arguments[1]) is tuple else arguments[1:2]
        index, shift = [each for each in given if each is not None], 0
        for place, each in enumerate(index):
            if each is ...:
                shift = len(index)
            elif type(each) is slice:
                yield from ((place - shift, each.start), (place - shift, each.stop))


class Watch(TorchFunctionMode):
    """Calls code, and refuses all that it must not do. `numbers` gathers the floats in its formula."""

    def __init__(self, *, width_is_fixed: bool = True) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self._width_is_fixed = width_is_fixed

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        versions, self._had_gradients = [each._version for each in tensors], torch.is_grad_enabled()
        states = _random_states()
        try:
            with self:
                result = function(*arguments, **options)
        except Unrecognised:
            raise
        except Exception as error:
            raise Misfit(f"it raises {type(error).__name__} on a small input") from error
        if versions != [each._version for each in tensors]:
            raise Unrecognised("it changes its input in place")
        if states != _random_states():
            raise Unrecognised("it draws random numbers")
        return result

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        if name == "set_grad_enabled" or torch.is_grad_enabled() != self._had_gradients:
            raise Unrecognised("it has a gradient of its own")
        if name in ("bool", "item", "gt", "ge", "lt", "le", "eq", "ne"):
            raise Unrecognised("what it does depends on the values of its input")
        if name not in _SMOOTH or options.get("rounding_mode"):
            raise Unrecognised(f"it uses {name}, which the operator does not")
        for axis, bound in _bounds(name, arguments, options):
            is_fixed = self._width_is_fixed and axis in (-1, arguments[0].ndim - 1)
            if type(bound) is int and abs(bound) > arguments[0].shape[axis] and not is_fixed:
                _refuse_length()
        self.numbers.update(each for each in (*arguments, *options.values()) if type(each) is float)
        if name not in ("shape", "size"):
            return function(*arguments, **options)
        *lengths, width = arguments[0].shape
        shape = (*map(_Length, lengths), width if self._width_is_fixed else _Length(width))
        asked = [*arguments[1:], *options.values()]
        return shape[asked[0]] if asked else shape


def apart(probe: Callable[[], T]) -> T:
    """Autocast, inference mode, the default device and every tracer belong to a thread, so a new one has none."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).result()


def _random_states() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def noise(*shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32).to(dtype)


def agrees(actual: Any, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Within the rounding of `dtype`."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    tolerance = 1e-5 if dtype is torch.float32 else 0.05
    return torch.allclose(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


def comparable(value: Any) -> Any:
    """Equal for the copies of one function, which each layer may hold."""
    if type(value) is functools.partial:
        return value.func, value.args, tuple(value.keywords.items())
    return value.__func__ if type(value) is MethodType else value


def hold(settings: Settings, module: Any) -> bool:
    for name, value in settings:  # noqa: SIM110  (a generator would double the time)
        if comparable(getattr(module, name, ABSENT)) != value:
            return False
    return True


class _Unannounced:
    def __init_subclass__(cls) -> None:
        pass


def quiet_bases(kind: type) -> tuple[type, ...]:
    """For a subclass that stays out of any registry that `__init_subclass__` fills."""
    is_told = any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
    return (_Unannounced, kind) if is_told and not issubclass(kind, _Unannounced) else (kind,)


def stand_in(kind: type, attribute: Callable[[Any, str], Any]) -> Any:
    """An object with the code of `kind` and no state: `attribute` answers for all but its properties."""

    class StandIn(*quiet_bases(kind)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name == "__class__" or isinstance(getattr(kind, name, None), property):
                return object.__getattribute__(self, name)
            return attribute(self, name)

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(name)

        def __setattr__(self, name: str, value: object) -> NoReturn:
            raise Unrecognised(f"it sets self.{name}")

    return object.__new__(StandIn)


class Probe:
    """Runs a module's `forward` on other weights. It leaves the module as it is, and fires none of its hooks."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._read = module, dict[str, Any]()
        self._given: Mapping[str, Any] = {}
        self._stand_in = stand_in(type(module), self._attribute)

    @property
    def settings(self) -> Settings:
        return tuple(self._read.items())

    def results(self, watch: Watch, x: Tensor, weights: Mapping[str, Tensor]) -> Iterator[Any]:
        """In training, and then in inference."""
        for training in (True, False):
            self._given = {**weights, "training": training}
            with torch.set_grad_enabled(training):
                result = watch.call(type(self._module).forward, self._stand_in, x)
            yield result

    def _attribute(self, owner: Any, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        value = getattr(self._module, name, ABSENT)
        if type(value) is MethodType and value.__self__ is self._module:
            self._read[name] = value.__func__
            return MethodType(value.__func__, owner)
        if not (value is ABSENT or isinstance(value, _CONSTANTS)):
            raise Unrecognised(f"it depends on self.{name}, a {type(value).__name__}")
        self._read[name] = comparable(value)
        if value is ABSENT:
            raise AttributeError(name)
        return value


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """FSDP keeps weights as plain attributes."""
    everything = vars(module) | module._parameters | module._buffers
    return {name: value for name, value in everything.items() if isinstance(value, Tensor)}


def remembered(recognise: Callable[[nn.Module, Probe], T]) -> Callable[[nn.Module], T]:
    """Probes only one of the modules that have the same code, settings and shapes of weights."""
    known: dict[Any, list[tuple[Settings, Any]]] = {}
    _FORGETTERS.append(known.clear)

    def recall(module: nn.Module) -> T:
        shapes = tuple((name, tensor.shape) for name, tensor in own_tensors(module).items())
        outcomes = known.setdefault((type(module), type(module).forward, shapes), [])
        for settings, outcome in outcomes:
            if hold(settings, module):
                return outcome
        probe = Probe(module)
        outcome = apart(lambda: recognise(module, probe))
        outcomes.append((probe.settings, outcome))
        return outcome

    return recall


def until_forgotten(function: Callable[..., T]) -> Callable[..., T]:
    """A cache for what holds only while the globals of the probed code stay as they are."""
    cached = functools.cache(function)
    _FORGETTERS.append(cached.cache_clear)
    return cached


def forget() -> None:
    for each in _FORGETTERS:
        each()
