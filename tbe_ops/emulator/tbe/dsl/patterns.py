"""The graphs that CANN's schedulers take.

CANN trusts a declared pattern and fails later, or miscompiles. Here the pattern's rules are always checked.
"""

from collections import Counter
from collections.abc import Sequence

from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.graph import (
    BROADCAST,
    CAST,
    ELEWISE,
    HAND_WRITTEN,
    PLACEHOLDER,
    REDUCE,
    SET_VALUE,
    describe_shape,
    kind_of,
    same_shape,
    walk,
)
from tbe_ops.emulator.tbe.refusal import UNSUPPORTED, not_emulated, refusal

CLASSIC = "Classic"  # stands for any graph of the classic scheduler
NORM = "Norm"
TUPLE_REDUCE = "TupleReduce"

# The least and the greatest number of nodes of each kind, beside placeholders, element-wise calls and casts.
_ANY = float("inf")
_PATTERNS: dict[str, dict[str, tuple[int, float]]] = {
    "ElemWise": {},
    "Broadcast": {BROADCAST: (1, _ANY)},
    "CommReduce": {REDUCE: (1, 1)},
    TUPLE_REDUCE: {REDUCE: (2, 2), BROADCAST: (0, _ANY)},
    NORM: {REDUCE: (1, _ANY), BROADCAST: (0, _ANY), SET_VALUE: (0, _ANY)},
}
_PATTERNS_OF_MODE = {
    "elewise": ["ElemWise", "Broadcast"],
    "broadcast": ["ElemWise", "Broadcast"],
    "reduce": ["CommReduce"],
    "tuple_reduce": [TUPLE_REDUCE],
    "norm": [NORM],
}


def _dsl_tensors(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    tensors = walk(outputs)
    for tensor in tensors:
        if kind_of(tensor) == HAND_WRITTEN:
            raise refusal(f"auto_schedule has no schedule for the hand-written compute {tensor.op.name!r}", UNSUPPORTED)
    return tensors


def _is_one_tuple_sum(tensors: Sequence[te.Tensor]) -> bool:
    """Whether the reductions are the two halves of one `tuple_sum`, with no broadcast after them."""
    reductions = [tensor for tensor in tensors if kind_of(tensor) == REDUCE]
    before_broadcasts = walk(tensor for tensor in tensors if kind_of(tensor) == BROADCAST)
    axes = {tensor.op.reduce_axis[0].var for tensor in reductions}
    return len(axes) == 1 and REDUCE not in map(kind_of, before_broadcasts)


def check_classic(outputs: Sequence[te.Tensor]) -> None:
    """The classic scheduler has a general schedule for any graph of DSL calls on fixed shapes."""
    for tensor in _dsl_tensors(outputs):
        if not all(isinstance(dim, tirx.IntImm) and dim.value > 0 for dim in tensor.shape):
            shape = describe_shape(tensor.shape)
            raise refusal(
                f'the classic scheduler takes only fixed lengths above 0, got {shape}; use OpContext("dynamic")'
            )
        if kind_of(tensor) == SET_VALUE:
            raise refusal("the classic scheduler has no schedule for set_value", UNSUPPORTED)


def match_pattern(outputs: Sequence[te.Tensor], declared: str | None, classify_mode: str | None) -> str:
    """The pattern of the graph. It must be the declared one, and one for which `classify` merged the axes."""
    tensors = _dsl_tensors(outputs)
    if declared is not None and declared not in _PATTERNS:
        raise not_emulated(f"the pattern {declared!r}")

    counts = Counter(kind for kind in map(kind_of, tensors) if kind not in (PLACEHOLDER, ELEWISE, CAST))
    allowed = _PATTERNS_OF_MODE[classify_mode] if classify_mode else list(_PATTERNS)
    if declared and declared not in allowed:
        raise refusal(f"the pattern {declared} does not go with classify in mode {classify_mode!r}", UNSUPPORTED)
    candidates = [declared] if declared else allowed
    for pattern in candidates:
        limits = _PATTERNS[pattern]
        if pattern == TUPLE_REDUCE and not _is_one_tuple_sum(tensors):
            continue
        if counts.keys() <= limits.keys() and all(low <= counts[kind] <= high for kind, (low, high) in limits.items()):
            if pattern == NORM:
                _check_norm(outputs, tensors)
            return pattern
    nodes = ", ".join(f"{counts[kind]} {kind}" for kind in (REDUCE, BROADCAST, SET_VALUE))
    raise refusal(f"a graph with {nodes} nodes does not fit the pattern {' or '.join(candidates)}", UNSUPPORTED)


def _check_norm(outputs: Sequence[te.Tensor], tensors: Sequence[te.Tensor]) -> None:
    def broken(rule: str) -> RuntimeError:
        shapes = f"{describe_shape(full)} to {describe_shape(reduced)}"
        return refusal(f"in a Norm graph that reduces {shapes}, {rule}", UNSUPPORTED)

    reductions = [tensor for tensor in tensors if kind_of(tensor) == REDUCE]
    full, reduced = reductions[0].op.input_tensors[0].shape, reductions[0].shape
    readers = Counter(source for tensor in tensors for source in tensor.op.input_tensors)

    for tensor in reductions:
        if not (same_shape(tensor.op.input_tensors[0].shape, full) and same_shape(tensor.shape, reduced)):
            raise broken("every reduction must have those two shapes")
    for tensor in outputs:
        if not (same_shape(tensor.shape, full) or same_shape(tensor.shape, reduced)):
            raise broken(f"every output must have one of those shapes, not {describe_shape(tensor.shape)}")
    if not any(same_shape(tensor.shape, full) and not readers[tensor] for tensor in outputs):
        raise broken("one output of the full shape must be read by nothing else")
    broadcasts = [tensor for tensor in tensors if kind_of(tensor) == BROADCAST]
    # Over axes of length 1, `broadcast` adds no node. CANN's own norms have such a case.
    if not broadcasts and not same_shape(full, reduced):
        raise broken("there must be a broadcast")
    if broadcasts and not same_shape(broadcasts[0].shape, full):
        raise broken("the first broadcast met on the way back from the outputs must reach the full shape")

    for tensor in tensors:
        if kind_of(tensor) == SET_VALUE:
            operand = tensor.op.input_tensors[-1]  # the body reads the condition, the value, then the operand
            if readers[operand] > 1 or operand in outputs:
                raise refusal(
                    f"set_value overwrites its operand (from {operand.op.name!r}) in place, but the graph has another "
                    "use for it; use the result of set_value there, or mask a copy made with vadds(x, 0)",
                    UNSUPPORTED,
                )

    # CANN fails on this only in its schedule for long rows (norm_schedule.py), which every open shape includes.
    before_reductions = set(walk([tensor.op.input_tensors[0] for tensor in reductions]))
    if same_shape(full, reduced):  # the variant for rows of length 1, where a statistic has the full shape
        return
    if any(same_shape(tensor.shape, full) and tensor in before_reductions for tensor in outputs):
        raise broken("no output of the full shape may feed a reduction; return a copy made with vmuls(x, 1)")
