"""What each instruction does to memory. Moves carry undefined bytes along; arithmetic traps on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tbe_ops.emulator.aicore.arguments import as_bytes
from tbe_ops.emulator.aicore.memory import LiveOperand
from tbe_ops.emulator.aicore.vector_unit import VECTOR_UNITS
from tbe_ops.emulator.tbe.tik.arithmetic import UNDEFINED
from tbe_ops.emulator.tbe.tik.footprints import SIDE
from tbe_ops.emulator.tbe.tik.program import BLOCK, ResolvedCall, round_up
from tbe_ops.emulator.tbe.tik.trap import Trap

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


UNITS: dict[str, Unit] = {
    **dict.fromkeys(("data_move", "load2d", "vtranspose", "move_cmpmask"), _copy),
    **dict.fromkeys(("tensor_mov", "fixpipe"), _copy_tiles),
    **VECTOR_UNITS,
    "data_move_pad": _copy_padded,
    "data_move_multi_nd2nz": _nd_to_nz,
    "vnchwconv": _vnchwconv,
    "mmad": _mmad,
    "scalar_store": _scalar_store,
    "scalar_load": lambda form, places, value: None,  # the stream asks the core for the value
}


def add_atomically(form: ResolvedCall, places: Sequence[LiveOperand], value: Any) -> None:
    """A move to GM that adds to what is there."""
    target = places[0]
    before, was_defined = target.data.copy().view(target.dtype), target.defined.copy()
    UNITS[form.call.name](form, places, value)
    target.data.view(target.dtype)[...] += before
    target.defined[...] &= was_defined
