"""Declarations, loops, branches and the Scalar unit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tbe_ops.emulator.tbe.tik import expression, footprints, tensor
from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES, INTEGERS, RANGES
from tbe_ops.emulator.tbe.tik.calls import U16, Instructions
from tbe_ops.emulator.tbe.tik.expression import Expr, Integer, code_of, integer_code, truth
from tbe_ops.emulator.tbe.tik.program import SUBBLOCKS, Allocate, Arm, Branch, Buffer, Call, Loop
from tbe_ops.emulator.tbe.tik.recorder import CoreAxis, here, not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik_support import CORES_WITHOUT_EMULATED_CUBE, ROUNDING_LETTERS, short_dtype

MAX_THREADS = 4
PIPE_MTE2 = 5


class ControlCalls(Instructions):
    _has_cube: bool
    _open_branch: Branch | None = None  # the last if_scope, while an elif_scope or else_scope may follow it

    def Tensor(
        self,
        dtype: str,
        shape: Any,
        scope: str,
        name: str,
        enable_buffer_reuse: bool = False,
        no_reuse_list: Any = None,
        reuse_list: Any = None,
        is_workspace: bool = False,
        is_atomic_add: bool = False,
        max_mem_size: Any = None,
        init_value: Any = None,
        is_global_tensor: bool = False,
        start_addr: Any = None,
    ) -> tensor.Tensor:
        only_defaults(
            "Tensor",
            buffer_reuse=enable_buffer_reuse or no_reuse_list or reuse_list,
            max_mem_size=max_mem_size is not None,
            init_value=init_value is not None,
            is_global_tensor=is_global_tensor,
            start_addr=start_addr is not None,
        )
        recorder = self._recorder
        require(dtype in DTYPES, f"{dtype!r} is not a tensor's dtype")
        require(scope in tensor.SCOPES, f"{scope!r} is not a scope")
        require(isinstance(name, str) and name.isidentifier(), f"{name!r} is not a valid name")
        require(isinstance(shape, list | tuple) and shape, f"the shape of {name} must be a list or a tuple")
        if any(isinstance(dim, Expr) for dim in shape):
            raise not_emulated("a tensor whose shape is a run-time value")
        require(all(isinstance(dim, int) and dim > 0 for dim in shape), f"the shape of {name} must be positive ints")
        size = math.prod(shape) * DTYPES[dtype].itemsize
        buffer = Buffer(name, tensor.SCOPES[scope], dtype, tuple(shape), size, here(), is_workspace, is_atomic_add)
        if buffer.scope == "GM":
            require(not recorder.in_multi_core_loop, f"declare the GM tensor {name} outside the multi-core loop")
            recorder.gm_buffers.append(buffer)
            return tensor.Tensor(recorder, buffer, scope, recorder.scopes[0])
        require(not (is_workspace or is_atomic_add), "only a GM tensor can be a workspace or atomic")
        if buffer.scope != "UB" and recorder.chip.core in CORES_WITHOUT_EMULATED_CUBE:
            raise not_emulated(f"the Cube of {recorder.chip.name}, or its {buffer.scope}")
        recorder.emit(Allocate(buffer))
        return tensor.Tensor(recorder, buffer, scope, recorder.scope)

    def Scalar(self, dtype: str = "int64", name: str = "reg_buf", init_value: Any = None) -> expression.Scalar:
        scalar = expression.Scalar(self._recorder, dtype, name)
        if init_value is None:
            scalar._assign("UNDEFINED")
        else:
            scalar.set_as(init_value)
        return scalar

    def InputScalar(self, dtype: str = "int64", name: str = "input_scalar") -> expression.InputScalar:
        scalar = expression.InputScalar(self._recorder, dtype, name)
        self._recorder.input_scalars.append(scalar._code)
        return scalar

    def scalar_min(self, dst: expression.Scalar, src0: Any, src1: Any) -> None:
        self._scalar_call("scalar_min", "least", dst, src0, src1)

    def scalar_max(self, dst: expression.Scalar, src0: Any, src1: Any) -> None:
        self._scalar_call("scalar_max", "greatest", dst, src0, src1)

    def scalar_abs(self, dst: expression.Scalar, src: Any) -> None:
        self._scalar_call("scalar_abs", "abs", dst, src)

    def scalar_sqrt(self, dst: expression.Scalar, src: Any) -> None:
        self._scalar_call("scalar_sqrt", "root", dst, src)

    def scalar_conv(self, round_mode: str, dst: expression.Scalar, src: expression.Scalar) -> None:
        name = "scalar_conv"
        require(isinstance(dst, expression.Scalar) and isinstance(src, expression.Scalar), f"{name} takes two Scalars")
        if round_mode not in ROUNDING_LETTERS:
            raise not_emulated(f"the rounding mode {round_mode!r}")
        letter = ROUNDING_LETTERS[round_mode]
        self._recorder.check_support(name, f"{short_dtype(src.dtype)}2{short_dtype(dst.dtype)}{letter}")
        code = code_of(self._recorder, src, src.dtype)
        dst._assign(f"rounded({code}, {letter!r})" if letter else f"{dst.dtype}({code})")

    def _scalar_call(self, name: str, function: str, dst: expression.Scalar, *sources: Any) -> None:
        require(isinstance(dst, expression.Scalar), f"{name}'s dst must be a Scalar")
        self._recorder.check_support(name, dst.dtype)
        require(not any(isinstance(source, expression.InputScalar) for source in sources), f"{name} takes Scalars")
        codes = ", ".join(self._scalar_operand(name, source, dst.dtype) for source in sources)
        dst._assign(f"{dst.dtype}({function}({codes}))")

    @contextmanager
    def for_range(
        self,
        begint: Integer,
        endt: Integer,
        name: str = "i",
        thread_num: int = 1,
        thread_type: str = "whole",
        block_num: Integer = 1,
        dtype: str = "int32",
        for_type: str = "serial",
        subblock_num: int = 0,
        sub_dtype: str = "int32",
        enable_subblk: bool = False,
    ) -> Iterator[Expr]:
        only_defaults("for_range", thread_type=thread_type != "whole", for_type=for_type != "serial")
        recorder = self._recorder
        if subblock_num or enable_subblk:
            only_defaults("a sub-block loop", thread_num=thread_num != 1, sub_dtype=sub_dtype != "int32")
            require(enable_subblk, "CANN ignores subblock_num without enable_subblk=True")
            yield from self._over_subblocks(begint, endt, block_num, subblock_num)
            return
        require(dtype in INTEGERS, f"a loop variable cannot be {dtype!r}")
        require(isinstance(thread_num, int) and 0 <= thread_num <= MAX_THREADS, f"thread_num is 0 to {MAX_THREADS}")
        for bound in begint, endt:
            integer_code(recorder, bound, "a loop's bound")
            require(isinstance(bound, Expr) or 0 <= bound <= RANGES[dtype][1], f"the bound {bound} is out of range")
        constant = isinstance(begint, int) and isinstance(endt, int)
        require(not constant or begint <= endt, f"the loop from {begint} ends before it, at {endt}")
        multi_core = not (isinstance(block_num, int) and block_num == 1)
        if multi_core:
            self._check_multi_core(begint, endt, block_num, thread_num)
            dtype = "int32"  # the block index, whatever was asked for
        begin, end = code_of(recorder, begint, dtype), code_of(recorder, endt, dtype)
        loop = Loop(recorder.new_variable(), begin, end, here(), max(thread_num, 1), multi_core)
        recorder.emit(loop)
        was_inside, recorder.in_multi_core_loop = recorder.in_multi_core_loop, recorder.in_multi_core_loop or multi_core
        with recorder.inside(loop.body, dead=constant and begint == endt):
            yield Expr(loop.variable, dtype, frozenset({recorder.scope}))
        recorder.in_multi_core_loop = was_inside

    def _over_subblocks(self, *numbers: Integer) -> Iterator[Expr]:
        """CANN's Python checks little of this, and leaves the rest to the compiler."""
        recorder = self._recorder
        is_mixed = recorder.chip.cube_vector_split and self._has_cube
        require(is_mixed, "sub-blocks need a chip with separate Vector cores, and the core type AiCore", "unsupported")
        require(not recorder.subblock_scope, "sub-block loops cannot nest")
        require(
            all(isinstance(number, int) for number in numbers) and numbers == (0, SUBBLOCKS, 1, SUBBLOCKS),
            f"a sub-block loop goes from 0 to {SUBBLOCKS}, with subblock_num={SUBBLOCKS} and no block_num",
        )
        loop = Loop(recorder.new_variable(), "0", str(SUBBLOCKS), here(), over_subblocks=True)
        recorder.emit(loop)
        with recorder.inside(loop.body):
            recorder.subblock_scope, recorder.has_subblocks = recorder.scope, True
            yield Expr(loop.variable, "int32", frozenset({recorder.scope}))
            recorder.subblock_scope = None

    def _check_multi_core(self, begin: Integer, end: Integer, block_num: Integer, thread_num: int) -> None:
        require(not self._recorder.in_multi_core_loop, "multi-core loops cannot nest")
        require(not self._recorder.subblock_scope, "a multi-core loop cannot lie in a sub-block loop")
        require(isinstance(begin, int) and begin == 0, "a multi-core loop starts at 0")
        require(thread_num <= 1, "a multi-core loop cannot have a thread_num above 1")
        if isinstance(block_num, int):
            require(isinstance(end, int) and end == block_num, "block_num must be 1 or the loop's end")
            require(1 < block_num <= U16, f"block_num must be from 1 to {U16}, got {block_num}", "field")
        else:
            same = isinstance(block_num, expression.Scalar) and end is block_num
            require(same, "a run-time block_num must be the very Scalar that ends the loop")

    @contextmanager
    def _arm(self, branch: Branch, condition: Any, *, may_continue: bool) -> Iterator[None]:
        arm = Arm(code_of(self._recorder, truth(condition), "bool"), here())
        dead = arm.condition == "False" or any(earlier.condition == "True" for earlier in branch.arms)
        branch.arms.append(arm)
        with self._recorder.inside(arm.body, dead=dead):
            yield
        self._open_branch = branch if may_continue else None

    def _new_branch(self) -> Branch:
        branch = Branch([])
        self._recorder.emit(branch)
        return branch

    def _last_branch(self, call: str) -> Branch:
        body, branch = self._recorder.scope.body, self._open_branch
        require(body and body[-1] is branch, f"{call} must directly follow an if_scope or an elif_scope")
        assert branch is not None
        return branch

    def if_scope(self, cond: Any) -> Any:
        return self._arm(self._new_branch(), cond, may_continue=True)

    def elif_scope(self, cond: Any) -> Any:
        return self._arm(self._last_branch("elif_scope"), cond, may_continue=True)

    def else_scope(self) -> Any:
        return self._arm(self._last_branch("else_scope"), True, may_continue=False)

    def new_stmt_scope(self, disable_sync: bool = False) -> Any:
        only_defaults("new_stmt_scope", disable_sync=disable_sync)
        return self._arm(self._new_branch(), True, may_continue=False)

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        if not isinstance(node, CoreAxis) or (attr_key, value) != ("coproc_scope", PIPE_MTE2):
            raise not_emulated("scope_attr other than to name the pipe MTE2")
        self._recorder.scope.awaits_nd_to_nz = True

    def block_barrier(self, sync_workspace: tensor.Tensor) -> None:
        require(self._recorder.in_multi_core_loop, "block_barrier belongs inside a multi-core loop")
        self._scopes("block_barrier", sync_workspace)
        buffer = sync_workspace._buffer
        usable = buffer.is_workspace and buffer.zeroed and buffer.dtype == "int64"
        require(usable, "block_barrier takes an int64 tensor with is_workspace and is_atomic_add")
        self._record("block_barrier", "S", (sync_workspace._operand(),), {}, footprints.element)

    def block_barrier_all(self) -> None:
        """Every Cube and Vector core waits for all others, through the split chips' own flags."""
        recorder = self._recorder
        is_mixed = recorder.chip.cube_vector_split and self._has_cube
        require(is_mixed, "block_barrier_all needs separate Vector cores, and the core type AiCore", "unsupported")
        require(recorder.in_multi_core_loop, "block_barrier_all belongs inside a multi-core loop")
        recorder.emit(Call("block_barrier_all", "S", (), {}, {}, footprints.element, here()))
