"""Outputs of one constant element, which stand for results that are not computed. They fit beside any schedule."""

from dataclasses import dataclass, replace

from tbe_ops.backends.cpu.codegen.builder import maximum
from tbe_ops.backends.cpu.codegen.evaluator import Evaluator
from tbe_ops.backends.cpu.codegen.frame import CpuSchedule, Frame, Plan, TaskFrame
from tbe_ops.backends.cpu.codegen.graph import Tensor, is_constant, is_placeholder, is_reduction, upstream
from tbe_ops.backends.cpu.codegen.index import Index


def is_single_constant(output: Tensor) -> bool:
    return all(
        not is_placeholder(tensor) and not is_reduction(tensor) and all(is_constant(size, 1) for size in tensor.shape)
        for tensor in upstream([output])
    )


@dataclass(frozen=True)
class WithConstants:
    others: CpuSchedule
    constants: list[Tensor]

    def plan(self, frame: Frame) -> Plan:
        plan = self.others.plan(frame)
        return replace(plan, tasks=maximum(plan.tasks, 1))

    def run(self, frame: TaskFrame) -> None:
        b = frame.b
        with b.when(frame.task + frame.step < 1):
            for output in self.constants:
                stored = Evaluator(frame, 1).stored(output, [Index.of(0)] * len(output.shape))
                b.store(frame.buffer(output), 0, stored, 1)
        with b.when(frame.task < self.others.plan(frame).tasks):
            self.others.run(frame)
