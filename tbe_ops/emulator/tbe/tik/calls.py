"""What every instruction's method does last: check the constants, and record the call."""

from collections.abc import Callable, Mapping
from typing import Any

from tbe_ops.emulator.tbe.tik import checks
from tbe_ops.emulator.tbe.tik.expression import Expr, Variable, code_of, integer_code
from tbe_ops.emulator.tbe.tik.footprints import Patterns
from tbe_ops.emulator.tbe.tik.program import BLOCK, Call, CallOperand, Code, Fields, Pipe, round_up
from tbe_ops.emulator.tbe.tik.recorder import PartlyOffered, Recorder, here, require
from tbe_ops.emulator.tbe.tik.tensor import Tensor

U8, U12, U16 = 255, 4095, 65535  # the largest value of a field of that many bits
Arguments = Mapping[str, tuple[Any, int, int]]  # name -> value, lowest, highest


class Instructions(PartlyOffered):
    _recorder: Recorder

    def _scopes(self, call: str, *tensors: Any) -> tuple[str, ...]:
        for tensor in tensors:
            require(isinstance(tensor, Tensor), f"{call} takes a Tensor, got {type(tensor).__name__}")
        return tuple(tensor._buffer.scope for tensor in tensors)

    def _same_dtype(self, call: str, *tensors: Tensor) -> str:
        dtypes = [tensor.dtype for tensor in tensors]
        require(len(set(dtypes)) == 1, f"the operands of {call} must have one dtype, got {', '.join(dtypes)}")
        return dtypes[0]

    def _scalar_operand(self, call: str, scalar: Any, dtype: str) -> Code:
        if isinstance(scalar, Expr):
            require(isinstance(scalar, Variable), f"{call} takes a number or a Scalar, not an expression")
            require(scalar.dtype == dtype, f"{call} on {dtype} cannot take a Scalar of {scalar.dtype}")
        code = code_of(self._recorder, scalar, dtype)
        require("inf" not in code or "inf" in repr(scalar), f"the constant {scalar} does not fit {dtype}", "overflow")
        return code

    def _record(
        self,
        name: str,
        pipe: Pipe,
        operands: tuple[CallOperand, ...],
        arguments: Arguments,
        footprint: Callable[[Call, Fields], Patterns],
        value: Code = "None",
        **options: Any,
    ) -> None:
        fields = {key: integer_code(self._recorder, given, f"{name}'s {key}") for key, (given, *_) in arguments.items()}
        limits = {key: (low, high) for key, (_, low, high) in arguments.items()}
        call = Call(name, pipe, operands, fields, limits, footprint, here(), options, value)
        constants = {key: int(given) for key, (given, *_) in arguments.items() if isinstance(given, int)}
        call.check_fields(constants)
        offsets = [int(operand.offset) if operand.offset.isdecimal() else None for operand in operands]
        for operand, offset in zip(operands, offsets, strict=True):
            checks.check_alignment(call, operand, offset or 0)
        if len(constants) == len(fields) and not self._recorder.scope.dead:
            _check_constant_call(call, constants, offsets)
        if operands[0].writes and operands[0].buffer.scope == "GM":
            checks.check_atomic(call, self._recorder.atomic_dtype)
        self._recorder.emit(call)


def _check_constant_call(call: Call, fields: Fields, offsets: list[int | None]) -> None:
    form = call.resolve(fields)
    for operand, offset, pattern in zip(call.operands, offsets, form.patterns, strict=True):
        buffer = operand.buffer
        whole_blocks = call.name == "data_move" or (call.name == "data_move_pad" and buffer.scope == "UB")
        size = round_up(buffer.size, BLOCK) if whole_blocks else buffer.size
        if offset is not None:
            checks.check_bounds(call, operand, offset, pattern, size)
    if None not in offsets:
        checks.check_overlap(form, [offset or 0 for offset in offsets])
