"""What happens between a public function and its kernel: conversion, checks, `out` and formats."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tbe_ops.backends import usage
from tbe_ops.backends.cpu import kernels
from tbe_ops.backends.cpu import launch as cpu
from tbe_ops.core.arrays import as_array, dense, is_lazy, overlaps_itself
from tbe_ops.core.binding import Arrays, Binding, Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import Declaration, packaged_declarations
from tbe_ops.core.errors import TORCH_CONVERSION, ArgumentError, DtypeError, in_call_of
from tbe_ops.core.formats import Tensor, holding
from tbe_ops.core.interruptions import undisturbed

# bind(declaration, *input layouts, *options) checks the arguments and works out the call.
Bind = Callable[..., Binding]

DEFAULT_SOC = "Ascend910B1"
_BACKENDS = ("cpu", "sim")
REMEMBERED_CALLS = 512  # for each operator, so that memory stays flat as lengths vary


class Dispatcher:
    def __init__(self, stem: str, bind: Bind, *, works_in_place: bool = True) -> None:
        self._name, self._bind, self._works_in_place = stem.removeprefix("fused_"), bind, works_in_place
        self._shortcuts: dict[object, cpu.Launch] = {}
        self._signature: Callable[..., bytes | None] = lambda *_: None  # until there is a launcher
        self._resolve_again = functools.lru_cache(REMEMBERED_CALLS, typed=True)(self._resolve)

    @property
    def _declaration(self) -> Declaration:
        if self._name not in packaged_declarations():
            raise ArgumentError("it has no declaration in impl/declarations/; see docs/adding-an-operator.md")
        return packaged_declarations()[self._name]

    def bind(self, layouts: tuple[Layout | None, ...], options: tuple[Any, ...]) -> Binding:
        return self._bind(self._declaration, *layouts, *options)

    def call(self, tensors: tuple[Any, ...], options: tuple[Any, ...], out: Any, backend: str, soc: str) -> Any:
        """The results, as a tuple. Dense arrays like those of an earlier call go straight to the kernel."""
        arrays = tensors
        formats: tuple[object, ...] = ()
        try:
            if type(tensors[0]) is Tensor or (signature := self._signature(tensors, options)) is None:
                arrays, formats = _unwrap(tensors)
                signature = self._signature(arrays, options)
            shortcut = self._shortcuts.get((signature, formats, options, backend, soc))
        except TypeError:  # an option is a list
            shortcut = None
        try:
            if shortcut and out is None:
                results = shortcut(arrays)
                return holding(tensors[0], results) if type(tensors[0]) is Tensor else results
            return self._call_with_checks(tensors, options, out, backend, soc)
        except ArgumentError as error:
            names = (declared.name for declared in self._declaration.inputs)
            culprit = (
                dict(zip(names, tensors, strict=True)).get(error.tensor) if isinstance(error, DtypeError) else None
            )
            raise in_call_of(self._name, error, _conversion(culprit)) from None

    def _call_with_checks(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], out: Any, backend: str, soc: str
    ) -> Any:
        described = [
            (None, None) if tensor is None and declared.optional else _describe(tensor, declared.name)
            for tensor, declared in zip(tensors, self._declaration.inputs, strict=True)
        ]
        arrays, layouts = zip(*described, strict=True)
        resolve = self._resolve_again if all(map(_is_exact_key, (*options, backend, soc))) else self._resolve
        binding, launch = resolve(layouts, backend, soc, *options)
        targets = self._targets(out, binding.outputs, arrays)

        inputs = tuple(None if array is None else dense(array) for array in arrays)
        direct = tuple(
            target if target is not None and _can_write_directly(target, inputs) else None for target in targets
        )
        results = launch(inputs, direct)
        for target, result in zip(targets, results, strict=True):
            if target is not None and target is not result:
                target[...] = result

        self._signature = kernels.launcher().signature
        given, formats = _unwrap(tensors)
        keeps_layout = not isinstance(tensors[0], Tensor) or set(binding.outputs) == {layouts[0]}
        if resolve is self._resolve_again and keeps_layout and (signature := self._signature(given, options)):
            if len(self._shortcuts) >= REMEMBERED_CALLS:
                self._shortcuts.clear()
            self._shortcuts[signature, formats, options, backend, soc] = launch
        return tuple(
            _present(given, result if target is None else target, layout, like=tensors[0])
            for given, target, result, layout in zip(
                _spread(out, len(results)), targets, results, binding.outputs, strict=True
            )
        )

    @undisturbed()
    def _resolve(
        self, layouts: tuple[Layout | None, ...], backend: str, soc: str, *options: Any
    ) -> tuple[Binding, cpu.Launch]:
        if not isinstance(backend, str) or backend not in _BACKENDS:
            raise ArgumentError(f"backend is {backend!r}; it must be {' or '.join(map(repr, _BACKENDS))}")
        chip = find_chip(soc)
        binding = self.bind(layouts, options)
        if backend == "cpu":
            launch = cpu.prepare(self._declaration, binding, usage.counters[self._name])
        else:
            from tbe_ops.backends.sim import launch as sim  # the simulator takes a while to import

            launch = sim.prepare(self._declaration, layouts, binding, chip, usage.counters[self._name])
        if binding.prepare or binding.finish:
            launch = functools.partial(_launch_with_hooks, binding, launch)
        return binding, launch

    def _targets(self, out: Any, outputs: tuple[Layout, ...], inputs: Arrays) -> list[Any]:
        """The arrays that the caller wants the results in, or None for each that is to be new."""
        targets = [
            None if given is None else _check_target(given, layout)
            for given, layout in zip(_spread(out, len(outputs)), outputs, strict=True)
        ]
        wanted = [target for target in targets if target is not None]
        if any(np.shares_memory(*pair) for pair in itertools.combinations(wanted, 2)):
            raise ArgumentError("two arrays in out overlap")
        if not self._works_in_place:
            for array, declared in zip(inputs, self._declaration.inputs, strict=True):
                if array is not None and any(np.shares_memory(array, target) for target in wanted):
                    raise ArgumentError(f"out overlaps {declared.name}; this operator cannot work in place")
        return targets


def _conversion(tensor: Any) -> str:
    """How the caller gives this kind of tensor another dtype."""
    if isinstance(tensor, Tensor):
        return 'dataclasses.replace({tensor}, data={tensor}.data.astype("{dtype}"))'
    if hasattr(tensor, "astype"):
        return '{tensor}.astype("{dtype}")'
    if hasattr(tensor, "resolve_neg"):
        return TORCH_CONVERSION
    return 'ops.to_nd({tensor}).astype("{dtype}")'


def _unwrap(tensors: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[object, ...]]:
    """The data of those that are `Tensor`s, and a key that holds their places and formats."""
    arrays = [*tensors]
    formats: tuple[object, ...] = ()
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor):
            arrays[place] = tensor.data
            formats += (place, tensor.format, tensor.ori_shape, tensor.ori_format)
    return tuple(arrays), formats


def _describe(tensor: Any, name: str) -> tuple[np.ndarray, Layout]:
    if not isinstance(tensor, Tensor):
        array = as_array(tensor, name)
        return array, Layout(_dtype_name(array.dtype), array.shape)
    layout = Layout(_dtype_name(tensor.data.dtype), tensor.ori_shape, tensor.format, tensor.ori_format)
    if tensor.data.shape != layout.storage_shape:
        raise ArgumentError(f"{name}.data has shape {tensor.data.shape}; it must be {layout.storage_shape}")
    return tensor.data, layout


@functools.lru_cache(64)
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # takes NumPy microseconds


def _is_exact_key(value: object) -> bool:
    """Keys record an option's type but not its members', so only a tuple of plain integers may be one."""
    if isinstance(value, tuple):
        return all(type(member) is int for member in value)
    return isinstance(value, Hashable)


def _spread(out: Any, count: int) -> tuple[Any, ...]:
    """`out` is the first result's place, or a tuple with a place or None for each result."""
    if not isinstance(out, tuple):
        return (out, *[None] * (count - 1))
    if len(out) != count:
        raise ArgumentError(f"out is a tuple of {len(out)}; the operator has {count} result{'s' * (count > 1)}")
    return out


def _check_target(given: Any, layout: Layout) -> np.ndarray:
    if is_lazy(given):
        raise ArgumentError("out is a lazily negated or conjugated view; pass a plain tensor, as from torch.empty")
    array, found = _describe(given, "out")
    if found.dtype != layout.dtype or array.shape != layout.storage_shape:
        raise ArgumentError(
            f"out is {found.dtype} of shape {array.shape}; it must be {layout.dtype} of shape {layout.storage_shape}"
        )
    if isinstance(given, Tensor) and not found.is_stored_like(layout):
        raise ArgumentError(f"out is {found.shape} in {found.format}; it must be {layout.shape} in {layout.format}")
    if not array.flags.writeable:
        raise ArgumentError("out is read-only")
    if overlaps_itself(array):
        raise ArgumentError("out overlaps itself, as an expanded view does; pass an array with room for every element")
    return array


def _can_write_directly(target: np.ndarray, inputs: Arrays) -> bool:
    """A kernel may overwrite an input element for element. Any other overlap goes through a new array."""
    if not (target.flags.carray and target.dtype.isnative):
        return False
    return all(
        array is None or array is target or not np.may_share_memory(array, target) or _are_the_same(array, target)
        for array in inputs
    )


def _are_the_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.ctypes.data == b.ctypes.data


def _launch_with_hooks(binding: Binding, launch: cpu.Launch, inputs: Arrays, *results: Arrays) -> Arrays:
    finished = launch(binding.prepare(inputs) if binding.prepare else inputs, *results)
    if binding.finish:
        binding.finish(finished)
    return finished


def _present(given: Any, array: np.ndarray, layout: Layout, like: Any) -> np.ndarray | Tensor:
    if isinstance(given, Tensor):
        return given
    return Tensor(array, layout.format, layout.shape, layout.ori_format) if isinstance(like, Tensor) else array
