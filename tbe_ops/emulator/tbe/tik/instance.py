"""`tik.Tik`."""

from collections.abc import Sequence
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import get_context
from tbe_ops.emulator.tbe.state import current
from tbe_ops.emulator.tbe.tik.cube import CubeCalls
from tbe_ops.emulator.tbe.tik.expression import InputScalar
from tbe_ops.emulator.tbe.tik.layout import lay_out
from tbe_ops.emulator.tbe.tik.moves import MoveCalls
from tbe_ops.emulator.tbe.tik.program import BLOCK, Buffer, ScalarArgument, TikProgram
from tbe_ops.emulator.tbe.tik.recorder import Recorder, here, not_emulated, only_defaults, require
from tbe_ops.emulator.tbe.tik.reductions import ReductionCalls
from tbe_ops.emulator.tbe.tik.selection import SelectionCalls
from tbe_ops.emulator.tbe.tik.tensor import Tensor
from tbe_ops.emulator.tbe.tik.trap import Trap

MAX_ARGUMENTS = 192
# These steer only the native compiler's passes and dumps.
_CONFIG_KEYS = (
    "double_buffer_non_reuse",
    "dump_cce_code",
    "dynamic_tik",
    "enable_const_fold",
    "out_of_bound_sync_check",
    "save_temp_cce_file",
)


def _arguments(role: str, values: Any) -> tuple[Buffer | ScalarArgument, ...]:
    arguments: list[Buffer | ScalarArgument] = []
    for value in values if isinstance(values, list | tuple) else [values]:
        if isinstance(value, InputScalar):
            arguments.append(ScalarArgument(value.name, value.dtype, value._code))
            continue
        in_gm = isinstance(value, Tensor) and value._buffer.scope == "GM" and not value._buffer.is_workspace
        require(in_gm, f"BuildCCE's {role} must be GM tensors that are no workspaces, or InputScalars")
        require(not arguments or isinstance(arguments[-1], Buffer), f"in {role}, InputScalars come after the tensors")
        arguments.append(value._buffer)
    return tuple(arguments)


class Tik(MoveCalls, CubeCalls, ReductionCalls, SelectionCalls):
    def __init__(
        self, profiling: Any = None, disable_debug: bool = True, err_msg_level: int = 0, block_size: int = BLOCK
    ) -> None:
        only_defaults("Tik", block_size=block_size != BLOCK)
        emulation = current()
        self._has_cube = emulation._core_type == "AiCore"
        if not (self._has_cube or emulation.chip.cube_vector_split):
            raise not_emulated(f"TIK on the {emulation._core_type} of {emulation.chip.name}")
        self._recorder = Recorder(emulation.chip)

    def BuildCCE(
        self,
        kernel_name: str,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        output_files_path: str | None = None,
        enable_l2: bool = False,
        config: dict[str, Any] | None = None,
        flowtable: Sequence[Any] | None = None,
        evaluates: Any = None,
        extend_params: Any = None,
    ) -> None:
        recorder, context = self._recorder, get_context()
        only_defaults("BuildCCE", evaluates=evaluates, extend_params=extend_params)
        only_defaults("BuildCCE", **{f"config {key}": key not in _CONFIG_KEYS for key in config or {}})
        require(isinstance(kernel_name, str) and kernel_name.isidentifier(), f"{kernel_name!r} is no kernel name")
        require(len(recorder.scopes) == 1, "BuildCCE cannot be called inside a loop or a scope")
        table, results = _arguments("flowtable", flowtable or ()), _arguments("outputs", outputs)
        require(
            not (table and isinstance(table[0], Buffer)) or context is None or context.get_op_mode() == "dynamic",
            "with known shapes CANN fills a flowtable tensor from a native tiling library; build without one",
        )
        require(all(isinstance(result, Buffer) for result in results), "BuildCCE's outputs must be tensors")
        buffers, usage = lay_out(recorder.scope.body, recorder.chip)
        require(self._has_cube or {buffer.scope for buffer in buffers} <= {"UB"}, "a Vector core has no memory but UB")
        if recorder.has_subblocks and (call := recorder.lone_vector_call):
            cause = f"this kernel has sub-blocks, so {call.name} belongs in one: nothing says which Vector core runs it"
            raise Trap("unsupported", cause, call.location)
        program = TikProgram(
            name=kernel_name,
            chip=recorder.chip,
            inputs=_arguments("inputs", inputs),
            outputs=tuple(result for result in results if isinstance(result, Buffer)),
            workspaces=tuple(buffer for buffer in recorder.gm_buffers if buffer.is_workspace),
            flowtable=table,
            body=recorder.scope.body,
            buffers=buffers,
            usage=usage,
            compile_info=context.get_compile_info() if context else {},  # an operator may still add to it
            location=here(),
            has_subblocks=recorder.has_subblocks,
        )
        self._check_arguments(program.arguments)
        recorder.built = True
        if context:
            for workspace in program.workspaces:
                context.add_workspace(workspace.name, workspace.size)
        current().kernels[kernel_name] = program

    def _check_arguments(self, arguments: tuple[Buffer | ScalarArgument, ...]) -> None:
        names = [argument.name for argument in arguments]
        require(len(names) <= MAX_ARGUMENTS, f"a kernel takes at most {MAX_ARGUMENTS} arguments")
        require(len(set(names)) == len(names), f"the kernel's arguments need different names, got {', '.join(names)}")
        missing = sorted(buffer.name for buffer in self._recorder.used_gm_buffers if buffer not in arguments)
        require(not missing, f"{', '.join(missing)} is used, but is neither an argument nor a workspace")
        passed = {argument.variable for argument in arguments if isinstance(argument, ScalarArgument)}
        require(passed == set(self._recorder.input_scalars), "every InputScalar must be one of the kernel's arguments")
