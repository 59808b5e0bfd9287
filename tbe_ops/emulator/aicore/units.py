"""What each instruction does to memory. Moves carry undefined bytes along; arithmetic traps on them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tbe_ops.emulator.aicore.arguments import as_bytes
from tbe_ops.emulator.aicore.memory import ShadowedMemory, select
from tbe_ops.emulator.tbe.tik import checks, footprints
from tbe_ops.emulator.tbe.tik.arithmetic import FLOATS, RANGES, UNDEFINED
from tbe_ops.emulator.tbe.tik.footprints import SIDE
from tbe_ops.emulator.tbe.tik.program import BLOCK, Pattern, ResolvedCall, round_up
from tbe_ops.emulator.tbe.tik.trap import Trap


class LiveOperand(NamedTuple):
    """One operand of a running instruction."""

    memory: ShadowedMemory
    address: int
    pattern: Pattern
    dtype: np.dtype
    name: str

    @property
    def data(self) -> np.ndarray:
        return select(self.memory.data, self.address, self.pattern)

    @property
    def defined(self) -> np.ndarray:
        return select(self.memory.defined, self.address, self.pattern)


Unit = Callable[[ResolvedCall, Sequence[LiveOperand], Any], None]


def _rearrange(target: LiveOperand, source: LiveOperand, arrange: Callable[[np.ndarray], np.ndarray]) -> None:
    target.data[...] = arrange(source.data)
    target.defined[...] = arrange(source.defined)


def _transposed(rows: np.ndarray, size: int) -> np.ndarray:
    """Transposes each matrix of 16 one-block rows. Its elements have `size` bytes."""
    return rows.reshape(-1, SIDE, BLOCK // size, size).swapaxes(1, 2).reshape(rows.shape)


def _copy(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    target, source = places
    if form.call.name == "vtranspose" or form.call.options.get("transpose"):
        _rearrange(target, source, lambda rows: _transposed(rows, 2))
    else:
        _rearrange(target, source, lambda rows: rows)


def _copy_tiles(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    target, source = places
    target.data.view(target.dtype)[...] = source.data.view(source.dtype)
    target.defined[...] = source.defined[..., :: source.dtype.itemsize // target.dtype.itemsize]


def _copy_padded(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    target, source = places
    burst, size = form.fields["burst"], target.dtype.itemsize
    left, right = form.fields["left_padding"] * size, form.fields["right_padding"] * size
    data, defined = target.data, target.defined
    defined[...] = False  # the hardware fills the rest of the last block with dummy data
    if value is not None and value is not UNDEFINED:
        data.view(target.dtype)[...] = value
        defined[:, : left + burst + right] = True
    data[:, left : left + burst] = source.data[:, :burst]
    defined[:, left : left + burst] = source.defined[:, :burst]


def _nd_to_nz(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    target, source = places
    for strips, rows, filling in (target.data, source.data, 0), (target.defined, source.defined, True):
        if short := -rows.shape[-1] % BLOCK:  # the last strip is filled with zeros
            rows = np.pad(rows, ((0, 0), (0, 0), (0, short)), constant_values=filling)
        strips[...] = rows.reshape(strips.shape)


def _vnchwconv(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    fields = form.fields
    if fields["repeat_times"] == 1 and (fields["dst_rep_stride"] or fields["src_rep_stride"]):
        raise Trap("field", "with one repeat, vnchwconv adds its strides to the addresses; pass 0")
    for plane in "data", "defined":
        rows = np.stack([getattr(source, plane) for source in places[SIDE:]], axis=1)
        columns = _transposed(rows, places[0].dtype.itemsize)
        for index, target in enumerate(places[:SIDE]):
            getattr(target, plane)[...] = columns[:, index]


def _scalar_store(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    (target,) = places
    target.defined[...] = value is not UNDEFINED
    if value is not UNDEFINED:
        target.data[...] = as_bytes(np.array(value, target.dtype))


def _mmad(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    """A is [m1, k1, 16, k0], B is [k1, n1, 16, k0] and C is [n1, 16 m1, 16]. What lies beyond m, k or n is ignored."""
    c, a, b = places
    m, k, n = (form.fields[f"matrix_{axis}"] for axis in "mkn")
    rows, columns, k0 = round_up(m, SIDE), round_up(n, SIDE), BLOCK // a.dtype.itemsize

    def left(flat: np.ndarray) -> np.ndarray:
        if m == 1:
            return flat[None, :k]
        return flat.reshape(rows // SIDE, -1, SIDE, k0).swapaxes(1, 2).reshape(rows, -1)[:m, :k]

    def right(flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, columns, k0).swapaxes(0, 1).reshape(columns, -1)[:n, :k].T

    def result(flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, rows, SIDE).swapaxes(0, 1).reshape(rows, columns)[:m, :n]

    def matrix(place: LiveOperand, arrange: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        defined = place.defined
        if not (defined.all() or arrange(defined.reshape(-1, place.dtype.itemsize).min(axis=1)).all()):
            raise Trap("uninitialised", f"mmad of {m} x {k} x {n} reads undefined elements of {place.name}")
        return arrange(place.data.view(place.dtype).astype(np.float64 if c.dtype.kind == "i" else np.float32))

    product = matrix(a, left) @ matrix(b, right)
    if form.call.options["accumulate"]:
        product += matrix(c, result)
    padded = np.pad(product, ((0, rows - m), (0, columns - n))) if product.shape != (rows, columns) else product
    c.data.view(c.dtype).reshape(-1, rows, SIDE)[...] = padded.reshape(rows, -1, SIDE).swapaxes(0, 1)
    defined = c.defined.reshape(-1, rows, SIDE, c.dtype.itemsize)
    defined[...] = True
    defined[:, m:] = defined[-1, :, n - columns + SIDE :] = False


@lru_cache(maxsize=1024)
def _lane_indices(form: ResolvedCall) -> list[slice | np.ndarray]:
    """For each operand, the elements of the active lanes, repeat after repeat."""
    indices: list[slice | np.ndarray] = []
    for index, size in enumerate(footprints.element_sizes(form.call)):
        lanes = footprints.lane_offsets(form.call, form.fields, index).reshape(-1) // size
        indices.append(slice(0, lanes.size) if np.array_equal(lanes, np.arange(lanes.size)) else lanes)
    return indices


def _elements(place: LiveOperand) -> tuple[np.ndarray, np.ndarray, int]:
    """The operand's values, their shadows, and the shadow of a wholly defined one."""
    span, size = slice(place.address, place.address + place.pattern.end), place.dtype.itemsize
    return place.memory.data[span].view(place.dtype), place.memory.defined[span].view(f"u{size}"), 256**size // 255


def _read_lanes(form: ResolvedCall, place: LiveOperand, lanes: slice | np.ndarray) -> np.ndarray:
    values, shadows, whole = _elements(place)
    if (shadows[lanes] != whole).any():
        raise Trap("uninitialised", f"{form.call.name} reads an undefined lane of {place.name}")
    chosen = values[lanes]
    return chosen.astype(np.float32, copy=False) if place.dtype.name in FLOATS else chosen


def _pairwise_sums(form: ResolvedCall, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    sums = np.zeros((form.fields["repeat_times"], footprints.REPEAT // dtype.itemsize), dtype)
    sums[:, footprints.active_lanes(form.call, form.fields)] = values.reshape(len(sums), -1)
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return sums[:, 0]


_ROUNDINGS: dict[str, np.ufunc] = {"": np.rint, "r": np.rint, "f": np.floor, "c": np.ceil, "z": np.trunc}
_FUNCTIONS: dict[str, np.ufunc] = {
    "vadd": np.add,
    "vadds": np.add,
    "vsub": np.subtract,
    "vmul": np.multiply,
    "vmuls": np.multiply,
    "vdiv": np.divide,
    "vmax": np.maximum,
    "vmaxs": np.maximum,
    "vmin": np.minimum,
    "vmins": np.minimum,
    "vor": np.bitwise_or,
    "vexp": np.exp,
    "vln": np.log,
    "vabs": np.abs,
    "vsqrt": np.sqrt,
}


def _compute(form: ResolvedCall, dtype: np.dtype, sources: list[Any]) -> np.ndarray:
    name = form.call.name
    if name == "vconv" and dtype.name not in FLOATS:
        rounded = _ROUNDINGS[form.call.options["rounding"]](np.nan_to_num(sources[0].astype(np.float64)))
        return np.clip(rounded, *RANGES[dtype.name]).astype(dtype)
    if name in ("vconv", "vector_dup"):
        return np.asarray(sources[0]).astype(dtype)
    if name == "vcadd":
        result = _pairwise_sums(form, sources[0], dtype)
        sources = list(sources[0].reshape(len(result), -1).T)
    else:
        result = _FUNCTIONS[name](*sources).astype(dtype, copy=False)
    overflowed = np.isinf(result)
    if overflowed.any() and name != "vln":
        for source in sources:
            overflowed &= np.isfinite(source)
        if overflowed.any():
            raise Trap("overflow", f"{name} of finite values overflows {dtype.name}, which chips treat differently")
    return result


def _lanewise(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    if value is UNDEFINED:
        raise Trap("uninitialised", f"the Scalar given to {form.call.name} is undefined")
    target, indices = places[0], _lane_indices(form)
    sources = [_read_lanes(form, place, lanes) for place, lanes in zip(places[1:], indices[1:], strict=True)]
    if len(places) == 3 and checks.accumulates(form, places[2].address - target.address, 2):
        terms, totals = (source.reshape(form.fields["repeat_times"], -1) for source in sources)
        total = totals[0]
        for term in terms:
            total = _compute(form, target.dtype, [term, total])
        result = np.tile(total, len(terms))
    else:
        result = _compute(form, target.dtype, sources if value is None else [*sources, value])
    values, shadows, whole = _elements(target)
    values[indices[0]], shadows[indices[0]] = result, whole


UNITS: dict[str, Unit] = {
    **dict.fromkeys(("data_move", "load2d", "vtranspose"), _copy),
    **dict.fromkeys(("tensor_mov", "fixpipe"), _copy_tiles),
    **dict.fromkeys((*_FUNCTIONS, "vconv", "vector_dup", "vcadd"), _lanewise),
    "data_move_pad": _copy_padded,
    "data_move_multi_nd2nz": _nd_to_nz,
    "vnchwconv": _vnchwconv,
    "mmad": _mmad,
    "scalar_store": _scalar_store,
    "scalar_load": lambda form, places, value: None,  # the stream asks the core for the value
}
