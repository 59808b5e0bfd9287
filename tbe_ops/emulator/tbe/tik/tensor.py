"""Tensors. To an instruction, an element or a slice is only a start address."""

import math
from typing import Any

from tbe_ops.emulator.tbe.common import platform
from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, INTEGERS
from tbe_ops.emulator.tbe.tik.expression import Expr, Integer, code_of, integer_code
from tbe_ops.emulator.tbe.tik.program import BLOCK, Buffer, Call, CallOperand
from tbe_ops.emulator.tbe.tik.recorder import PartlyOffered, Recorder, Scope, here, not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik_support import CORES_WITH_GM_SCALARS

scope_cbuf_out = platform.scope_cc  # what `matmul` and `fixpipe` call L0C
SCOPES = {
    platform.scope_gm: "GM",
    platform.scope_ubuf: "UB",
    platform.scope_cbuf: "L1",
    platform.scope_ca: "L0A",
    platform.scope_cb: "L0B",
    platform.scope_cc: "L0C",
}


def dense_strides(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def start_alignment(scope: str, dtype: str) -> int:
    if scope == "L0C":
        return footprints.TILE * max(DTYPES[dtype].itemsize, 2)
    return {"GM": 1, "UB": BLOCK, "L1": BLOCK}.get(scope, footprints.FRACTAL)


def _plus(offset: Integer, index: Integer, stride: int) -> Integer:
    term = index if stride == 1 else index * stride
    return term if isinstance(offset, int) and offset == 0 else offset + term


class Tensor(PartlyOffered):
    def __init__(self, recorder: Recorder, buffer: Buffer, scope: str, declared_in: Scope) -> None:
        self._recorder, self._buffer, self._declared_in = recorder, buffer, declared_in
        self.name, self.scope, self.dtype = buffer.name, scope, buffer.dtype
        self._shape: tuple[Integer, ...] = buffer.shape
        self._strides = dense_strides(buffer.shape)
        self._offset: Integer = 0  # in elements

    @property
    def shape(self) -> list[Integer]:
        return list(self._shape)

    @property
    def size(self) -> Integer:
        return math.prod(self._shape[1:], start=self._shape[0])

    def _view(self, shape: tuple[Integer, ...], strides: tuple[int, ...], offset: Integer, dtype: str = "") -> "Tensor":
        self._recorder.check_visible([self._declared_in])
        view = Tensor(self._recorder, self._buffer, self.scope, self._declared_in)
        view._shape, view._strides, view._offset, view.dtype = shape, strides, offset, dtype or self.dtype
        return view

    def _is_dense(self) -> bool:
        if not all(isinstance(dim, int) for dim in self._shape[1:]):
            return False
        axes = zip(self._shape, self._strides, dense_strides(self._shape), strict=True)
        return all(stride == dense or (isinstance(dim, int) and dim == 1) for dim, stride, dense in axes)

    def __getitem__(self, index_in: Any) -> "Tensor":
        indices = tuple(index_in) if isinstance(index_in, tuple | list) else (index_in,)
        if len(indices) == 1 and len(self._shape) > 1:
            return self.flatten()[indices]
        require(len(indices) == len(self._shape), f"{self.name} takes one flat index or {len(self._shape)} indices")
        offset, shape = self._offset, []
        for index, dim, stride in zip(indices, self._shape, self._strides, strict=True):
            start, length = self._span(index, dim)
            offset = _plus(offset, start, stride)
            shape.append(length)
        return self._view(tuple(shape), self._strides, offset)

    def _span(self, index: Any, dim: Integer) -> tuple[Integer, Integer]:
        if isinstance(index, slice):
            only_defaults("a slice", step=index.step not in (None, 1))
            start, stop = (0 if index.start is None else index.start), (dim if index.stop is None else index.stop)
        else:
            start, stop = index, None
        for bound, slack in (start, 0), (stop, 1):
            if bound is not None:
                integer_code(self._recorder, bound, f"an index of {self.name}")
            if isinstance(bound, int) and not self._recorder.scope.dead:
                fits = bound >= 0 and (isinstance(dim, Expr) or bound < dim + slack)
                require(fits, f"the index {bound} is outside {self.name}, of length {dim}", "overrun")
        if stop is None:
            return start, 1
        if isinstance(start, int) and isinstance(stop, int):
            require(start < stop or self._recorder.scope.dead, f"the slice {start}:{stop} of {self.name} is empty")
            return start, stop - start
        stop = stop.astype("int64") if isinstance(stop, Expr) else stop
        return start, stop - (start.astype("int64") if isinstance(start, Expr) else start)

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].set_as(value)

    def flatten(self) -> "Tensor":
        require(self._is_dense(), f"this slice of {self.name} is not contiguous")
        return self._view((self.size,), (1,), self._offset)

    def reshape(self, new_shape: Any) -> "Tensor":
        shape, size = tuple(new_shape), self.flatten().size
        if not all(isinstance(dim, int) and dim > 0 for dim in (*shape, size)):
            raise not_emulated("reshape without constant, positive lengths")
        require(math.prod(shape) == size, f"{self.name} has {size} elements, which is not the shape {shape}")
        return self._view(shape, dense_strides(shape), self._offset)

    def reinterpret_cast_to(self, dtype: str) -> "Tensor":
        require(dtype in DTYPES, f"{dtype!r} is not a tensor's dtype")
        old, new = DTYPES[self.dtype].itemsize, DTYPES[dtype].itemsize
        if old == new:
            return self._view(self._shape, self._strides, self._offset, dtype)
        if old > new:  # CANN appends an axis
            parts = old // new
            strides = (*(stride * parts for stride in self._strides), 1)
            return self._view((*self._shape, parts), strides, self._offset * parts, dtype)
        parts, last = new // old, self._shape[-1]
        require(isinstance(last, Expr) or last % parts == 0, f"{last} of {self.dtype} are no whole number of {dtype}")
        strides = (*(stride // parts for stride in self._strides[:-1]), 1)
        return self._view((*self._shape[:-1], last // parts), strides, self._offset // parts, dtype)

    def set_as(self, value: Any, dst_offset: Any = 0, src_offset: Any = None) -> None:
        only_defaults("set_as", dst_offset=dst_offset, src_offset=src_offset is not None)
        scope, chip = self._buffer.scope, self._recorder.chip
        allowed = scope == "UB" or (scope == "GM" and chip.cube_vector_split)
        require(allowed, f"{chip.name} cannot store an element in {scope}", "unsupported")
        if isinstance(value, Tensor):
            value = value._load(self.dtype)
        if isinstance(value, Expr):
            _check_same_kind(value.dtype, self.dtype)
        code = code_of(self._recorder, value, self.dtype)
        operand = self._operand(writes=True, alignment=1)
        self._recorder.emit(Call("scalar_store", "S", (operand,), {}, {}, footprints.element, here(), value=code))

    def _load(self, dtype: str) -> Expr:
        """The first element, read at this point of the kernel into something of `dtype`."""
        scope, chip = self._buffer.scope, self._recorder.chip
        allowed = scope == "UB" or (scope == "GM" and chip.core in CORES_WITH_GM_SCALARS)
        require(allowed, f"{chip.name} cannot load a Scalar from {scope}", "unsupported")
        _check_same_kind(self.dtype, dtype)
        variable, operand = self._recorder.new_variable(), self._operand(reads=True, alignment=1)
        self._recorder.emit(Call("scalar_load", "S", (operand,), {}, {}, footprints.element, here(), result=variable))
        return Expr(variable, self.dtype, frozenset({self._recorder.scope}))

    def _operand(self, *, reads: bool = False, writes: bool = False, alignment: int | None = None) -> CallOperand:
        self._recorder.check_visible([self._declared_in])
        if self._buffer.scope == "GM":
            self._recorder.used_gm_buffers.add(self._buffer)
        size = DTYPES[self.dtype].itemsize
        if isinstance(self._offset, int):
            offset = str(self._offset * size)
        else:
            offset = f"{integer_code(self._recorder, self._offset, 'an index')} * {size}"
        alignment = alignment or start_alignment(self._buffer.scope, self.dtype)
        return CallOperand(self._buffer, self.dtype, offset, alignment, reads, writes)


def _check_same_kind(source: str, target: str) -> None:
    if source != target and not (source in INTEGERS and target in INTEGERS):
        raise not_emulated(f"set_as from {source} to {target} through a tensor")
