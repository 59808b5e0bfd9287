"""From a graph to a kernel: `compute`, `auto_schedule` and `build`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tbe_ops.emulator.apache_tvm import te
from tbe_ops.emulator.emulation import current
from tbe_ops.emulator.tbe import tvm_api
from tbe_ops.emulator.tbe.common.op_context import ComputeScope, compute_scope, operator_state
from tbe_ops.emulator.tbe.common.para_check import check_kernel_name
from tbe_ops.emulator.tbe.dsl.operands import require_tensor
from tbe_ops.emulator.tbe.dsl.patterns import NORM, match_pattern
from tbe_ops.emulator.tbe.expr import PrimExpr
from tbe_ops.emulator.tbe.graph import PLACEHOLDER, Tensor, kind_of, walk
from tbe_ops.emulator.tbe.kernel import Case, Kernel, Layout
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal


class Schedule:
    """Opaque to operator code, which only hands it to `build`."""

    def __init__(self, pattern: str, outputs: Sequence[te.Tensor], layout: Layout | None) -> None:
        self._pattern = pattern
        self._outputs = outputs
        self._layout = layout


@contextmanager
def compute(_operator: None = None) -> Iterator[None]:
    """Begin one case. Its `auto_schedule` may follow the block, as long as it comes before the next."""
    operator_state("compute").scope = ComputeScope()
    yield


def var(name: str, bound: Any = None, dtype: str = "int32", addition: Any = None) -> PrimExpr:
    """A run-time value that the operator's own tiling code must supply."""
    operator_state("var")
    if name.startswith("_"):
        raise refusal(f"the name of a variable may not start with _, got {name!r}")
    return tvm_api.var(name, dtype)


def var_attr(name: str, bound: Any = None, dtype: str = "int32", addition: Any = None) -> PrimExpr:
    """An attribute whose value arrives at run time."""
    return var(name, bound, dtype, addition)


def auto_schedule(outs: Tensor | Sequence[Tensor], option: Any = None) -> Schedule:
    state, scope = operator_state("auto_schedule"), compute_scope("auto_schedule")
    if not current()._open_targets:
        raise refusal("auto_schedule must be called inside `with tvm.target.cce():`")
    if option is not None:
        raise not_emulated("auto_schedule's option")
    outputs = [require_tensor("auto_schedule", out) for out in (outs if isinstance(outs, list | tuple) else [outs])]
    if not outputs or len(set(outputs)) != len(outputs) or PLACEHOLDER in map(kind_of, outputs):
        raise refusal("auto_schedule takes one or more distinct computed tensors; copy one with vadds(x, 0)")
    declared = state.registered_pattern(outs) if callable(state.registered_pattern) else state.registered_pattern
    pattern = match_pattern(outputs, declared or (NORM if state.layouts else None))
    if pattern == NORM and scope.layout is None:
        raise refusal("a Norm graph needs classify, then variable_shape inside `with tbe.dsl.compute():`")
    return Schedule(pattern, outputs, scope.layout)


def build(sch: Schedule | Sequence[Schedule], config_map: Mapping[str, Any] | None = None) -> None:
    """Record the kernel in the emulation, under its name."""
    state = operator_state("build")
    schedules = list(sch) if isinstance(sch, list | tuple) else [sch]
    if not schedules or not all(isinstance(schedule, Schedule) for schedule in schedules):
        raise refusal("build takes the results of auto_schedule")
    if not config_map or not config_map.get("name") or not config_map.get("tensor_list"):
        raise refusal("build needs a config with 'name' and 'tensor_list'")
    name, tensor_lists = config_map["name"], config_map["tensor_list"]
    check_kernel_name(name)
    if not isinstance(tensor_lists[0], list | tuple):
        tensor_lists = [tensor_lists]
    if len(tensor_lists) != len(schedules):
        raise refusal(f"build got {len(schedules)} schedules but {len(tensor_lists)} tensor lists")
    cases = tuple(map(_make_case, schedules, tensor_lists))
    if not set(state.layouts.values()) <= {case.layout for case in cases}:
        raise refusal(f"build needs a schedule for each of the {len(state.layouts)} cases of classify")
    current().kernels[name] = Kernel(name, cases)


def _make_case(schedule: Any, tensor_list: Sequence[Tensor]) -> Case:
    tensors = [require_tensor("build's tensor_list", tensor) for tensor in tensor_list]
    inputs = [tensor for tensor in tensors if kind_of(tensor) == PLACEHOLDER]
    outputs = tensors[len(inputs) :]
    if len(set(tensors)) != len(tensors) or set(outputs) != set(schedule._outputs):
        raise refusal("a tensor_list must hold the placeholders, then the tensors given to auto_schedule, once each")
    for tensor in walk(outputs):
        if kind_of(tensor) == PLACEHOLDER and tensor not in set(inputs):
            raise refusal(f"the placeholder {tensor.op.name!r} is missing from the tensor_list")
    return Case(schedule._pattern, tuple(inputs), tuple(outputs), schedule._layout)
