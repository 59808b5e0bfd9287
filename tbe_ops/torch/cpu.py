"""Running a kernel on CPU tensors, by their addresses.

It runs on PyTorch's own OpenMP threads. Those spin between operators, so a second pool would wait for cores.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from tbe_ops.backends import usage
from tbe_ops.backends.cpu import kernels, launch
from tbe_ops.backends.dispatch import REMEMBERED_CALLS
from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import attributes_from_node, options_from_attributes
from tbe_ops.core.errors import TORCH_CONVERSION, ArgumentError, in_call_of
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.operators.registry import Operator
from tbe_ops.torch.tensors import Inputs, Values, as_tuple, dtype_name, named_values, to_array, to_tensor

Prepared = Callable[[list[Any]], list[torch.Tensor]]  # from dense inputs to the results

_LARGE_BYTES = 0


def runner(operator: Operator) -> Callable[[Inputs, Values], Any]:
    """A call like an earlier one goes straight to its kernel."""
    known: dict[tuple[Any, ...], Prepared] = {}

    def run(inputs: Inputs, values: Values) -> Any:
        dense = [tensor if tensor is None else tensor.contiguous() for tensor in inputs]
        key = (values, *[tensor if tensor is None else (tensor.dtype, tensor.shape) for tensor in dense])
        try:
            prepared = known[key]
        except (KeyError, TypeError):
            prepared = _prepare(operator, dense, values)  # refuses a value that cannot be hashed
            if len(known) >= REMEMBERED_CALLS:
                known.clear()
            known[key] = prepared
        lend = _lender()
        lend(torch.get_num_threads())
        try:
            results = prepared(dense)
        finally:
            lend(0)
        return tuple(results) if len(results) > 1 else results[0]

    return run


@undisturbed()
def _prepare(operator: Operator, inputs: list[Any], values: Values) -> Prepared:
    declaration = operator.declaration
    layouts = [None if each is None else Layout(dtype_name(each.dtype), tuple(each.shape)) for each in inputs]
    attributes = named_values(declaration, values)
    try:
        binding = operator.bind(layouts, attributes_from_node(declaration, attributes))
    except ArgumentError as error:
        raise in_call_of(operator.name, error, TORCH_CONVERSION) from None
    if binding.prepare or binding.finish:
        return functools.partial(_through_arrays, operator, options_from_attributes(declaration, attributes))
    start = launch.prepare(declaration, binding, usage.counters[operator.name])
    outputs = [(each.shape, getattr(torch, each.dtype)) for each in binding.outputs]

    def in_large_blocks(inputs: list[Any]) -> list[torch.Tensor]:
        return list(map(to_tensor, start(tuple(map(_address, inputs)))))

    def in_own_tensors(inputs: list[Any]) -> list[torch.Tensor]:
        results = [torch.empty(shape, dtype=dtype) for shape, dtype in outputs]
        start(tuple(map(_address, inputs)), tuple(map(_address, results)))
        return results

    return in_large_blocks if binding.outputs[0].size * outputs[0][1].itemsize >= _LARGE_BYTES else in_own_tensors


def _address(tensor: torch.Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise ArgumentError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
    return address


def _through_arrays(operator: Operator, options: dict[str, Any], inputs: list[Any]) -> list[torch.Tensor]:
    """For a binding that looks at the data."""
    named = zip(operator.declaration.inputs, inputs, strict=True)
    arrays = {each.name: to_array(tensor) for each, tensor in named if tensor is not None}
    return list(map(to_tensor, as_tuple(operator.function(**arrays, **options))))


@functools.cache
def _lender() -> Callable[[int], None]:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it needs
    try:
        entries = [
            ctypes.cast(library[name], ctypes.c_void_p).value for name in ("GOMP_parallel", "omp_get_thread_num")
        ]
    except AttributeError:  # a build without OpenMP
        return lambda _: None
    return functools.partial(kernels.launcher().borrow_team, *entries)
