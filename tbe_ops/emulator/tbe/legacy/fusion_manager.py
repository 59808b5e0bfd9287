"""`te.platform.fusion_manager`: the older way to register a compute."""

from collections.abc import Callable

from tbe_ops.emulator.tbe.common.register import Function, register_op_compute

__all__ = ["fusion_manager"]


class _FusionManager:
    def register(self, register_name: str) -> Callable[[Function], Function]:
        return register_op_compute(register_name, op_mode="static", support_fusion=True)


fusion_manager = _FusionManager()
