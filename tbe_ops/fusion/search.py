"""Choosing which matches to fuse, and saying why the others are left.

An operator's `patterns.py` has `STARTS`, some kinds of step, and `matches(step)`, which yields what could be fused
there, largest first. The first that is safe and that the selection accepts is taken.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tbe_ops.fusion.report import NearMiss
from tbe_ops.fusion.selection import Candidate, Selection
from tbe_ops.operators.registry import operator_of, parts
from tbe_ops.patterns.graph import FLOATS, HALVES, NEW, Graph, Origin, Step, Tensor, source, upstream
from tbe_ops.patterns.match import Match, aliases, cast


@dataclass(frozen=True)
class Fusion:
    """A node to write. Its outputs take over from those of the model."""

    name: str
    op_type: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attributes: Mapping[str, Any]  # all that are declared
    replaced: Sequence[Step]
    passed: Sequence[Step]  # casts and the like between the inputs and those steps; others may still need them

    def shape_readers(self) -> Iterator[tuple[Step, Tensor]]:
        """Each step that reads only the shape of an intermediate value, with an input that has the same."""
        x = _sources(self.inputs[0])[0]
        for step in self.replaced:
            if step.output not in self.outputs and x.shape is not None and step.output.shape == x.shape:
                yield from ((reader, x) for reader in step.output.readers if reader.kind == "shape")


def search(graph: Graph, selection: Selection) -> tuple[list[Fusion], list[NearMiss]]:
    """The fusions share no step."""
    found, families = _Search(graph, selection), parts("patterns")
    selection.note_nodes({step.origin.name for step in graph.steps})
    for step in graph.steps:
        for family in families:
            if step.kind in family.STARTS and step not in found.taken:
                found.choose(family.matches(step))
    return found.fusions, found.near_misses


class _Search:
    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.graph, self.selection = graph, selection
        self.fusions: list[Fusion] = []
        self.near_misses: list[NearMiss] = []
        self.taken: set[Step] = set()

    def choose(self, matches: Iterable[Match]) -> None:
        misses: dict[str, NearMiss] = {}  # of each operator the smallest form's, which the larger ones share
        for match in matches:
            if match.outputs and match.outputs[0].value is None:
                # It ends inside a node. Only a parameter that was taken for a number leaves no larger match.
                why = f"the scale or bias of its {match.step.origin.op_type} is a single number"
                misses.setdefault(match.op_type, NearMiss(match.step.origin.name, match.op_type, why))
                continue
            if (reason := match.fault or self._take(match)) is None:
                # A smaller form of the same operator is no miss.
                covered = (operator_of(match.op_type).name, operator_of(match.op_type).declaration.variant_of)
                misses = {key: miss for key, miss in misses.items() if operator_of(key).name not in covered}
                break
            misses[match.op_type] = NearMiss(match.step.origin.name, match.op_type, reason)
        names = {operator_of(op_type).name for op_type in misses}
        own = [each for each in misses.values() if operator_of(each.operator).declaration.variant_of not in names]
        self.near_misses += {each.reason: each for each in own}.values()

    def _take(self, match: Match) -> str | None:
        """Returns why not."""
        replaced, passed = _between(match)
        if reason := self._obstacle(match, replaced, passed):
            return reason
        candidate = self._candidate(match, replaced)
        verdict = self.selection.judge(candidate)
        if verdict.refusal:
            return verdict.refusal
        self.selection.take(candidate, verdict)
        self.taken.update(replaced)
        inputs = [cast(each, verdict.casts.get(place, each.dtype)) for place, each in enumerate(match.inputs)]
        given = {**match.attributes, **verdict.attributes}
        declared = operator_of(match.op_type).declaration.attributes
        attributes = {each.name: given.get(each.name, each.default) for each in declared}
        self.fusions.append(Fusion(candidate.name, match.op_type, inputs, match.outputs, attributes, replaced, passed))
        return None

    def _candidate(self, match: Match, replaced: Sequence[Step]) -> Candidate:
        x = match.inputs[0]
        moves = ["cast", "reshape", "repeat", "unit_axes"]
        return Candidate(
            match.step.origin.name,
            match.op_type,
            [each.type for each in match.inputs],
            match.attributes,
            shape_at=lambda shapes: self.graph.shape_at(x, shapes),
            constant=lambda place: self.graph.weights(upstream(match.inputs[place], [*moves, "transpose"])[-1]),
            replaced={step.origin.name for step in replaced},
            follows_product=_follows_product(upstream(x, moves)[-1], moves),
        )

    def _obstacle(self, match: Match, replaced: Sequence[Step], passed: Sequence[Step]) -> str | None:
        """Why the steps must stay, whatever the operator takes."""
        x = match.outputs[1] if match.outputs[1:] else source(_sources(match.inputs[0])[0])  # a sum, or the first input
        if x.dtype not in FLOATS:
            return f"the type of x is {x.dtype or 'unknown'}"
        # The TorchScript exporter takes a float16 LayerNorm's statistics in float64.
        harmless = (x.dtype, "float32", "float64") if x.dtype in HALVES else (x.dtype,)
        origins = {step.origin for step in replaced}
        for step in replaced:
            its = f"its {step.origin.op_type}"
            if step in self.taken:
                return f"{its} is part of another fused node"
            if step.origin.scope is not replaced[0].origin.scope:
                return "part of it is outside this subgraph"
            if step.output.dtype is None:
                return f"the type that {its} gives is unknown"
            if step.output.dtype not in harmless:
                return f"{its} gives {step.output.dtype}, while x is {x.dtype}"
            data = [each.rank or 0 for each in step.inputs if each.number is None]
            if data and x.shape and any((each.rank or 0) > max(data) for each in step.inputs):
                return f"a constant broadcasts the result of {its} to more dimensions"
            if step.output in match.outputs:
                continue
            if step.output.is_output or any(r not in replaced and r.kind != "shape" for r in step.output.readers):
                return f"the result of {its} is also read elsewhere"
            if waiter := next((each for each in step.origin.awaited_by if each not in origins), None):
                return f"{waiter.name} has a control edge from {its}"
        if (given := match.inputs[0].dtype) != (wanted := match.outputs[0].dtype):
            return f"its input is {given} and its result {wanted}"
        return _wait(match, [step.origin for step in (*replaced, *passed)])


def _wait(match: Match, origins: Sequence[Origin]) -> str | None:
    """A node that also gives an earlier tensor must be able to run in its place, or it might wait for itself."""
    for early in match.outputs[1:]:
        if early.is_fixed or any(each.place >= early.place and not each.is_fixed for each in match.inputs):
            return "a parameter may depend on the sum"
        if any(origin.waits for origin in origins):
            return "it waits for other nodes than the sum"
    return None


def _sources(tensor: Tensor) -> list[Tensor]:
    """What in the model an operand is to be built from."""
    if tensor.step and tensor.step.origin is NEW and tensor.step.inputs:
        return [each for operand in tensor.step.inputs for each in _sources(operand)]
    return [tensor]


def _between(match: Match) -> tuple[list[Step], list[Step]]:
    """The steps that lead from the inputs to the outputs, last first, and the aliases that they read them through."""
    ends = {*(end for each in match.inputs for end in _sources(each)), *match.outputs[1:]}
    pending, passed = list(match.outputs), []
    for tensor in pending:
        for operand in tensor.step.inputs if tensor.step else ():
            chain = aliases(operand)
            end = next((place for place, each in enumerate(chain) if each in ends), None)
            if end is not None:
                passed += [each.step for each in chain[:end] if each.step]
            elif operand.number is None and operand not in pending:
                pending.append(operand)
    return [tensor.step for tensor in pending if tensor.step], passed


def _follows_product(x: Tensor, moves: Sequence[str]) -> bool:
    terms = add.inputs if (add := x.made_by("add")) and any(each.is_fixed for each in add.inputs) else [x]
    return any(upstream(term, moves)[-1].made_by("matmul") for term in terms)
