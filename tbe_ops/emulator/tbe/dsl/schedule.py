"""From a graph to a kernel: `compute`, `auto_schedule` and `build`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tbe_ops.emulator.apache_tvm import te
from tbe_ops.emulator.tbe import tvm_api
from tbe_ops.emulator.tbe.common.op_context import (
    ComputeScope,
    OperatorState,
    compute_scope,
    is_unified,
    operator_state,
)
from tbe_ops.emulator.tbe.common.para_check import check_kernel_name
from tbe_ops.emulator.tbe.dsl.cast import convert_back
from tbe_ops.emulator.tbe.dsl.operands import require_tensor
from tbe_ops.emulator.tbe.dsl.patterns import CLASSIC, NORM, check_classic, match_pattern
from tbe_ops.emulator.tbe.expr import PrimExpr
from tbe_ops.emulator.tbe.graph import PLACEHOLDER, Tensor, kind_of, walk
from tbe_ops.emulator.tbe.kernel import AxisMap, DslKernel, Variant
from tbe_ops.emulator.tbe.refusal import not_emulated, refusal
from tbe_ops.emulator.tbe.state import current


class Schedule:
    """Opaque to operator code, which only hands it to `build`."""

    def __init__(self, pattern: str, outputs: Sequence[te.Tensor], axis_map: AxisMap | None) -> None:
        self._pattern = pattern
        self._stored = dict(zip(outputs, convert_back(outputs) if pattern == CLASSIC else outputs, strict=True))
        self._axis_map = axis_map


@contextmanager
def compute(_operator: None = None) -> Iterator[None]:
    """Begin one variant. Its `auto_schedule` may follow the block, as long as it comes before the next."""
    operator_state("compute").scope = ComputeScope()
    yield


def var(name: str, bound: Any = None, dtype: str = "int32", addition: Any = None) -> PrimExpr:
    """A run-time value that the operator's own tiling code must supply."""
    state = operator_state("var")
    if name.startswith("_"):
        raise refusal(f"the name of a variable may not start with _, got {name!r}")
    state.tiling_variables.append(name)
    return tvm_api.var(name, dtype)


def var_attr(name: str, bound: Any = None, dtype: str = "int32", addition: Any = None) -> PrimExpr:
    """An attribute whose value arrives at run time."""
    return var(name, bound, dtype, addition)


def auto_schedule(outs: Tensor | Sequence[Tensor], option: Any = None) -> Schedule:
    if not current()._open_targets:
        raise refusal("auto_schedule must be called inside `with tvm.target.cce():`")
    if option is not None:
        raise not_emulated("auto_schedule's option")
    outputs = [require_tensor("auto_schedule", out) for out in (outs if isinstance(outs, list | tuple) else [outs])]
    if not outputs or len(set(outputs)) != len(outputs) or PLACEHOLDER in map(kind_of, outputs):
        raise refusal("auto_schedule takes one or more distinct computed tensors; copy one with vadds(x, 0)")
    if not is_unified():
        check_classic(outputs)
        return Schedule(CLASSIC, outputs, None)
    state, scope = operator_state("auto_schedule"), compute_scope("auto_schedule")
    declared = state.registered_pattern(outs) if callable(state.registered_pattern) else state.registered_pattern
    pattern = match_pattern(outputs, declared, state.classify_mode)
    if pattern == NORM and scope.axis_map is None:
        raise refusal("a Norm graph needs classify, then variable_shape inside `with tbe.dsl.compute():`")
    return Schedule(pattern, outputs, scope.axis_map)


def build(sch: Schedule | Sequence[Schedule], config_map: Mapping[str, Any] | None = None) -> None:
    """Record the kernel in the emulation, under its name."""
    state = operator_state("build") if is_unified() else OperatorState()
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
    variants = tuple(map(_make_variant, schedules, tensor_lists))
    if Counter(state.axis_maps.values()) - Counter(each.axis_map for each in variants if each.axis_map):
        raise refusal(f"build needs a schedule for each of the {len(state.axis_maps)} variants of classify")
    current().kernels[name] = DslKernel(name, variants, tuple(dict.fromkeys(state.tiling_variables)))


def _make_variant(schedule: Any, tensor_list: Sequence[Tensor]) -> Variant:
    tensors = [require_tensor("build's tensor_list", tensor) for tensor in tensor_list]
    inputs = [tensor for tensor in tensors if kind_of(tensor) == PLACEHOLDER]
    outputs = tensors[len(inputs) :]
    if len(set(tensors)) != len(tensors) or set(outputs) != set(schedule._stored):
        raise refusal("a tensor_list must hold the placeholders, then the tensors given to auto_schedule, once each")
    for tensor in walk(outputs):
        if kind_of(tensor) == PLACEHOLDER and tensor not in set(inputs):
            raise refusal(f"the placeholder {tensor.op.name!r} is missing from the tensor_list")
    return Variant(schedule._pattern, tuple(inputs), tuple(map(schedule._stored.get, outputs)), schedule._axis_map)
