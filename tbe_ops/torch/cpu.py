"""Running a kernel on CPU tensors, through native/runtime/tensors.c.

It runs on PyTorch's own OpenMP threads. Those spin between operators, so a second pool would wait for cores.
"""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from tbe_ops.backends import usage
from tbe_ops.backends.cpu import kernels, launch
from tbe_ops.backends.dispatch import REMEMBERED_CALLS
from tbe_ops.core.binding import Binding, Layout
from tbe_ops.core.declarations import attributes_from_node
from tbe_ops.core.errors import TORCH_CONVERSION, ArgumentError, in_call_of
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.operators.registry import Operator
from tbe_ops.torch.tensors import Inputs, Values, as_tuple, dtype_name, named_values, to_array, to_tensor

Key = tuple[bytes | None, Values]  # the first part tells the inputs' dtypes and shapes


class Kernels:
    """An operator's. With `run(inputs, values)`, dense tensors like those of an earlier call go straight to theirs."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._direct: dict[Key, launch.Launch] = {}
        self._prepared: dict[Key, tuple[Binding, launch.Launch]] = {}
        self.run: Callable[[Inputs, Values], Any] = self._first_run

    def _first_run(self, inputs: Inputs, values: Values) -> Any:
        """The launcher is built now, and not at the import."""
        self.run = functools.partial(_launcher().run_tensors, self._direct, self._run_with_checks)
        return self.run(inputs, values)

    def _run_with_checks(self, inputs: Inputs, values: Values, signature: bytes | None) -> Any:
        if signature is None and not all(each is None or each.is_contiguous() for each in inputs):
            return self.run(tuple(each if each is None else each.contiguous() for each in inputs), values)
        try:
            try:
                binding, start = self._prepared[signature, values]
            except (KeyError, TypeError):  # a value that cannot be hashed is refused there
                binding, start = self._prepare(inputs, values, signature)
            if binding.prepare:
                arrays = tuple(None if each is None else to_array(each) for each in inputs)
                changes = zip(inputs, arrays, binding.prepare(arrays), strict=True)
                inputs = tuple(tensor if new is old else to_tensor(new) for tensor, old, new in changes)
        except ArgumentError as error:
            raise in_call_of(self._operator.name, error, TORCH_CONVERSION) from None
        results = _launcher().launch_tensors(start, inputs)
        if binding.finish:
            binding.finish(tuple(map(to_array, as_tuple(results))))
        return results

    @undisturbed()
    def _prepare(self, inputs: Inputs, values: Values, signature: bytes | None) -> tuple[Binding, launch.Launch]:
        declaration = self._operator.declaration
        layouts = [None if each is None else Layout(dtype_name(each.dtype), tuple(each.shape)) for each in inputs]
        binding = self._operator.bind(layouts, attributes_from_node(declaration, named_values(declaration, values)))
        if signature is None:
            raise ArgumentError("an input has no memory to read; its storage may have been freed")
        start = launch.prepare(declaration, binding, usage.counters[self._operator.name])
        if len(self._prepared) >= REMEMBERED_CALLS:
            self._prepared.clear()
            self._direct.clear()
        self._prepared[signature, values] = binding, start
        if not (binding.prepare or binding.finish):  # those look at the data of every call
            self._direct[signature, values] = start
        return binding, start


@functools.cache
def _launcher() -> ModuleType:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it needs
    try:
        team = [ctypes.cast(library[name], ctypes.c_void_p).value for name in ("GOMP_parallel", "omp_get_thread_num")]
    except AttributeError:  # a build without OpenMP
        team = [0, 0]
    kernels.launcher().adopt(to_dlpack, torch._C._from_dlpack, torch.get_num_threads, *team)
    return kernels.launcher()
