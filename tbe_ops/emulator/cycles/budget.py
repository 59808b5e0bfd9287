"""A bound on the model's own running time. The model follows every instruction of a core, so it counts them."""

from collections import Counter
from itertools import islice
from operator import itemgetter

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.costs import cost, packets

MAX_STEPS = 2**23  # for one command; a step is the work of following one instruction that stays on the chip
MAX_TENSOR_BYTES = 2**36  # the model keeps a record for each packet of a tensor

_STEPS_PER_TRANSFER = 8  # a copy to or from GM also goes through the model of L2 and its links
_PACKETS_PER_STEP = 128
_PAIRS_PER_STEP = 128  # of places in a workspace, each of which is checked against all others for hazards
_BATCH = 4096


class PastLimitError(ArgumentError):
    def __init__(self, limit: str = "on the instructions that it follows") -> None:
        super().__init__(f"this shape is past the model's limit {limit}; give a smaller one")


def check_tensors(*sizes: int) -> None:
    """From their sizes in bytes, before anything is built for them."""
    if max(sizes) > MAX_TENSOR_BYTES:
        raise PastLimitError(f"of {MAX_TENSOR_BYTES // 2**30} GiB for a tensor")


class Budget:
    _LEFT_AFTER_REFUSAL = 0.0

    def __init__(self, share: float = 1) -> None:
        self.left = share * MAX_STEPS

    def spend(self, trace: Trace, times: int = 1) -> float:
        """Pay for timing a launch so many times. Counting stops, with PastLimitError, as soon as too little is left."""
        try:
            steps = times * max(self._steps(trace, block, times) for block in {0, trace.block_count - 1})
        except PastLimitError:
            self.left *= self._LEFT_AFTER_REFUSAL
            raise
        self.left -= steps
        return steps

    def _steps(self, trace: Trace, block: int, times: int) -> float:
        steps, weights = 0.0, {}
        places: set[object] = set()
        instructions = trace.instructions(block)
        while batch := list(islice(instructions, _BATCH)):
            in_workspace = set()
            for form, count in Counter(map(itemgetter(0), batch)).items():
                if form not in weights:
                    weights[form] = 1.0
                    if (index := cost(form, trace.program.chip).gm_operand) is not None:
                        requests = packets(form.patterns[index], 0).requests
                        weights[form] = _STEPS_PER_TRANSFER + requests / _PACKETS_PER_STEP
                steps += count * weights[form]
                if any(operand.buffer.is_workspace for operand in form.call.operands):
                    in_workspace.add(form)
            if in_workspace:
                places.update(each[:2] for each in batch if each[0] in in_workspace)
            if times * (steps + len(places) ** 2 / _PAIRS_PER_STEP) > self.left:
                raise PastLimitError
        return steps + len(places) ** 2 / _PAIRS_PER_STEP


class Allowance(Budget):
    """For many questions, of which one may be too large. Counting a launch's steps takes a third of timing it."""

    _LEFT_AFTER_REFUSAL = 2 / 3

    def __init__(self, steps: float) -> None:
        self.left = steps

    def pay(self, steps: float) -> None:
        """For work other than following instructions."""
        if steps > self.left:
            raise PastLimitError
        self.left -= steps
