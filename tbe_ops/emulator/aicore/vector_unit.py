"""The Vector unit's arithmetic. It traps on undefined lanes, and on an overflow that the kernel does not expect."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tbe_ops.emulator.aicore import estimates
from tbe_ops.emulator.aicore.memory import LiveOperand
from tbe_ops.emulator.tbe.tik import checks, footprints
from tbe_ops.emulator.tbe.tik.arithmetic import FLOATS, UNDEFINED, to_integers
from tbe_ops.emulator.tbe.tik.footprints import MAX_REPEATS, REPEAT
from tbe_ops.emulator.tbe.tik.program import BLOCK, ResolvedCall
from tbe_ops.emulator.tbe.tik.trap import Trap

Operands = Sequence[LiveOperand]
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("vadd", "vadds"), np.add),
    **dict.fromkeys(("vmul", "vmuls"), np.multiply),
    **dict.fromkeys(("vmax", "vmaxs"), np.maximum),
    **dict.fromkeys(("vmin", "vmins"), np.minimum),
    **dict.fromkeys(("vaxpy", "vmla"), lambda total, left, right: total + left * right),
    "vsub": np.subtract,
    "vdiv": np.divide,
    "vor": np.bitwise_or,
    "vand": np.bitwise_and,
    "vnot": np.invert,
    "vexp": np.exp,
    "vln": np.log,
    "vabs": np.abs,
    "vrelu": lambda values: np.maximum(values, 0),
    "vsqrt": np.sqrt,
    "vrec": estimates.reciprocal,
    "vrsqrt": estimates.reciprocal_root,
}
_RELATIONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# By the end of a reduction's name: how it joins two values, and what a masked lane counts as
_FOLDS: dict[str, tuple[np.ufunc, float]] = {
    "add": (np.add, 0),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}


@lru_cache(maxsize=4096)
def _indices(form: ResolvedCall, index: int) -> slice | np.ndarray:
    """The elements that the instruction touches in one operand, repeat after repeat."""
    size = footprints.element_sizes(form.call)[index]
    lanes = footprints.lane_offsets(form.call, form.fields, index).reshape(-1) // size
    return slice(0, lanes.size) if np.array_equal(lanes, np.arange(lanes.size)) else lanes


def _elements(place: LiveOperand) -> tuple[np.ndarray, np.ndarray, int]:
    """The operand's values, their shadows, and the shadow of a wholly defined one."""
    span, size = slice(place.address, place.address + place.pattern.end), place.dtype.itemsize
    return place.memory.data[span].view(place.dtype), place.memory.defined[span].view(f"u{size}"), 256**size // 255


def _read(form: ResolvedCall, places: Operands, index: int) -> np.ndarray:
    place, lanes = places[index], _indices(form, index)
    values, shadows, whole = _elements(place)
    if (shadows[lanes] != whole).any():
        raise Trap("uninitialised", f"{form.call.name} reads an undefined lane of {place.name}")
    chosen = values[lanes]
    return chosen.astype(np.float32, copy=False) if place.dtype.name in FLOATS else chosen


def _sources(form: ResolvedCall, places: Operands, value: Any) -> list[Any]:
    """Each operand that is read lane by lane, and then the scalar."""
    if value is UNDEFINED:
        raise Trap("uninitialised", f"the Scalar given to {form.call.name} is undefined")
    roles = zip(form.call.options["roles"], form.call.operands, strict=True)
    read = [
        _read(form, places, index) for index, (role, operand) in enumerate(roles) if operand.reads and role != "bits"
    ]
    return read if value is None else [*read, value]


def _write(form: ResolvedCall, target: LiveOperand, result: np.ndarray) -> None:
    values, shadows, whole = _elements(target)
    lanes = _indices(form, 0)
    values[lanes], shadows[lanes] = result, whole


def _spoil(place: LiveOperand) -> None:
    place.memory.defined[place.address : place.address + place.pattern.end] = False


def _by_repeat(form: ResolvedCall, values: np.ndarray, lanes: int, masked: Any, dtype: Any) -> np.ndarray:
    """[repeat, lane], from the values of the active lanes."""
    rows = np.full((form.fields["repeat_times"], lanes), masked, dtype)
    rows[:, footprints.active_lanes(form.call, form.fields)] = values.reshape(len(rows), -1)
    return rows


def _refuse_overflow(form: ResolvedCall, dtype: np.dtype) -> None:
    """A kernel says that it means an infinity by the name of the float32 tensor that receives it."""
    if not (dtype == np.float32 and form.call.operands[0].buffer.name.endswith("_ieee")):
        raise Trap(
            "overflow", f"{form.call.name} of finite values overflows {dtype.name}, which chips treat differently"
        )


def _compute(form: ResolvedCall, dtype: np.dtype, sources: list[Any]) -> np.ndarray:
    name = form.call.name
    if name == "vconv" and dtype.name not in FLOATS:
        return to_integers(sources[0], form.call.options["rounding"], dtype.name)
    if name in ("vconv", "vector_dup"):
        return np.asarray(sources[0]).astype(dtype)
    result = _FUNCTIONS[name](*sources).astype(dtype, copy=False)
    overflowed = np.isinf(result)
    if overflowed.any() and name != "vln":
        for source in sources:
            overflowed &= np.isfinite(source)
        if overflowed.any():
            _refuse_overflow(form, dtype)
    return result


def _lanewise(form: ResolvedCall, places: Operands, value: Any) -> None:
    target, sources = places[0], _sources(form, places, value)
    if form.call.operands[0].reads:
        lanes = _indices(form, 0)
        if isinstance(lanes, np.ndarray) and np.unique(lanes).size < lanes.size:
            raise Trap("overlap", f"a repeat of {form.call.name} adds to what an earlier one wrote")
    if len(places) == 3 and checks.accumulates(form, places[2].address - target.address, 2):
        terms, totals = (source.reshape(form.fields["repeat_times"], -1) for source in sources)
        total = totals[0]
        for term in terms:
            total = _compute(form, target.dtype, [term, total])
        _write(form, target, np.tile(total, len(terms)))
    else:
        _write(form, target, _compute(form, target.dtype, sources))


def _tree(form: ResolvedCall, values: np.ndarray, group: int) -> np.ndarray:
    """Folds each `group` values pair by pair, rounding at every level. A short last group is filled up."""
    join, neutral = _FOLDS[form.call.name[-3:]]
    rows = np.pad(values.ravel(), (0, -values.size % group), constant_values=neutral).reshape(-1, group)
    finite = np.isfinite(rows).all(axis=1)
    while rows.shape[1] > 1:
        rows = join(rows[:, ::2], rows[:, 1::2])
    if not np.isfinite(rows[finite]).all():
        _refuse_overflow(form, values.dtype)
    return rows[:, 0]


def _lanes_to_fold(form: ResolvedCall, places: Operands) -> np.ndarray:
    dtype, (_, neutral) = places[0].dtype, _FOLDS[form.call.name[-3:]]
    return _by_repeat(form, _read(form, places, 1), REPEAT // dtype.itemsize, neutral, dtype)


def _fold(form: ResolvedCall, places: Operands, value: Any) -> None:
    target, rows = places[0], _lanes_to_fold(form, places)
    group, width = footprints.fold_shape(form.call.name, target.dtype.itemsize)
    active = footprints.active_lanes(form.call, form.fields)
    results = _tree(form, rows, group).reshape(len(rows), -1)[:, np.unique(active // group)]
    if width == 2:  # and the first lane that holds it
        first = active[(np.argmax if form.call.name == "vcmax" else np.argmin)(rows[:, active], axis=1)]
        results = np.column_stack([results, first.astype(f"u{target.dtype.itemsize}").view(target.dtype)])
    _write(form, target, results.ravel())


def _reduce_all(form: ResolvedCall, places: Operands, value: Any) -> None:
    target, _, work = places
    rows = _lanes_to_fold(form, places)
    lanes = rows.shape[1]
    results = _tree(form, rows, lanes)
    if form.call.options["in_register"]:  # it adds the repeats of one instruction in turn
        runs = np.split(results, range(MAX_REPEATS, results.size, MAX_REPEATS))
        finite, results = np.isfinite(results).all(), np.array([reduce(np.add, run) for run in runs])
        if finite and not np.isfinite(results).all():
            _refuse_overflow(form, target.dtype)
    while results.size > 1:
        results = _tree(form, results, lanes)
    _spoil(work)
    if form.call.name != "vec_reduce_add":  # the last vcmax or vcmin leaves a lane's number after the value
        _spoil(target._replace(address=target.address + target.dtype.itemsize))
    _write(form, target, results[0])


def _broadcast(form: ResolvedCall, places: Operands, value: Any) -> None:
    """A move, so an undefined element is carried along."""
    (values, shadows, _), (seeds, seed_shadows, _) = map(_elements, places)
    lanes, copies = _indices(form, 0), BLOCK // places[0].dtype.itemsize
    values[lanes], shadows[lanes] = seeds.repeat(copies), seed_shadows.repeat(copies)


def _compare(form: ResolvedCall, places: Operands, value: Any) -> None:
    holds = _RELATIONS[form.call.options["relation"]](*_sources(form, places, value))
    bits = _by_repeat(form, holds, REPEAT // places[1].dtype.itemsize, False, bool)
    used = np.unique(footprints.active_lanes(form.call, form.fields) // 8)
    if form.call.operands[0].buffer.scope == "CMPMASK":
        places[0].memory.defined[:] = False
    _write(form, places[0], np.packbits(bits, axis=1, bitorder="little")[:, used].ravel())


def _select(form: ResolvedCall, places: Operands, value: Any) -> None:
    roles, active = form.call.options["roles"], footprints.active_lanes(form.call, form.fields)
    words = _read(form, places, roles.index("bits")).reshape(form.fields["repeat_times"], -1)
    chosen = words[:, np.unique(active // 8, return_inverse=True)[1]] >> (active % 8) & 1
    _write(form, places[0], np.where(chosen.ravel(), *_sources(form, places, value)))
    if "register" in roles:
        _spoil(places[-1])


VECTOR_UNITS: dict[str, Callable[[ResolvedCall, Operands, Any], None]] = {
    **dict.fromkeys((*_FUNCTIONS, "vconv", "vector_dup"), _lanewise),
    **dict.fromkeys(("vcadd", "vcmax", "vcmin", "vcgadd", "vcgmax", "vcgmin", "vcpadd"), _fold),
    **dict.fromkeys(("vec_reduce_add", "vec_reduce_max", "vec_reduce_min"), _reduce_all),
    "vbcb": _broadcast,
    "vcmp": _compare,
    "vsel": _select,
}
