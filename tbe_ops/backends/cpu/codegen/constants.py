"""Outputs of one constant element, which stand for results that are not computed. They fit beside any schedule."""

from dataclasses import dataclass, fields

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
    """`schedule` writes `others`. Like every schedule, it is asked only if they have an element."""

    constants: list[Tensor]
    others: list[Tensor]
    schedule: CpuSchedule

    def plan(self, frame: Frame) -> Plan:
        b, cells = frame.b, frame.b.variables(len(fields(Plan)), "int64")
        for has_work in b.branches(frame.element_count(self.others) > 0):
            plan = self.schedule.plan(frame) if has_work else Plan(tasks=1)
            for place, value in enumerate(vars(plan).values()):
                b.assign(cells, place, value)
        return Plan(*(b.read(cells, place) for place in range(len(fields(Plan)))))

    def run(self, frame: TaskFrame) -> None:
        b = frame.b
        with b.when(frame.task + frame.step < 1):
            for output in self.constants:
                stored = Evaluator(frame, 1).stored(output, [Index.of(0)] * len(output.shape))
                b.store(frame.buffer(output), 0, stored, 1)
        with b.when(frame.element_count(self.others) > 0):
            self.schedule.run(frame)
