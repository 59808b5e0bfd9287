"""Choosing which matches to fuse, and saying why the others are left."""

import numpy as np
import tensorflow as tf

from tbe_ops.fusion.report import NearMiss
from tbe_ops.fusion.selection import Candidate, Selection
from tbe_ops.operators.registry import operator_of, parts
from tbe_ops.patterns.tensorflow.recogniser import PlannedNode, Recogniser
from tbe_ops.patterns.tensorflow.shapes import Shapes
from tbe_ops.patterns.tensorflow.structure import Match, NotAParameter, NotFusable, is_copy


def _candidate(fusion: PlannedNode) -> Candidate:
    name, inputs = fusion.match.tensors["core"].op.name, fusion.operands()
    return Candidate(name, fusion.op_type, inputs, fusion.attributes, lambda _: inputs[0].shape, lambda _: None)


class Search:
    """Finds `fusions`, which share no node, and `near_misses`."""

    def __init__(self, graph: tf.Graph, selection: Selection) -> None:
        operations = graph.get_operations()
        self._shapes = Shapes(operations)
        self._selection = selection
        self._waiters: dict[str, list[str]] = {}
        for op in operations:
            for awaited in op.control_inputs:
                self._waiters.setdefault(awaited.name, []).append(op.name)
        self._taken: set[str] = set()
        self._misses: dict[str, NearMiss] = {}  # by the pattern's core node
        self._is_guess: dict[str, bool] = {}

        modules = parts("tensorflow_patterns")
        self._wholes = [each for module in modules for each in module.RECOGNISERS]
        fragments = [each for module in modules for each in module.FRAGMENTS]  # reported where nothing else matched

        # From the outputs backwards, a form is met with its bias before it is met without.
        results = [op.outputs[0] for op in reversed(operations) if len(op.outputs) == 1 and not is_copy(op)]
        results = [result for result in results if result.dtype.is_floating]
        found = [
            fusion
            for recognisers in (self._wholes, fragments)
            for result in results
            for recogniser in recognisers
            if (fusion := self._try(recogniser, result))
        ]
        self._misses = {core: miss for core, miss in self._misses.items() if core not in self._taken}
        self.fusions = [self._absorb_sum(fusion) for fusion in reversed(found)]
        for each in map(_candidate, self.fusions):
            selection.take(each, selection.judge(each))
        self.near_misses: list[NearMiss] = sorted(self._misses.values())

    def _try(self, recogniser: Recogniser, result: tf.Tensor) -> PlannedNode | None:
        if result.op.name in self._taken:
            return None
        for match in recogniser.pattern(result, Match(result.dtype)):
            try:
                match.check_numbers()
                inputs, attributes = recogniser.build(match, result, self._shapes)
                fusion = PlannedNode(recogniser.op_type, inputs, (result,), attributes, match)
                self._check_readers(fusion)
                self._check_support(fusion)
            except NotFusable as reason:
                self._note(recogniser, match, reason)
            else:
                self._taken.update(op.name for op in match.inner)
                return fusion
        return None

    def _note(self, recogniser: Recogniser, match: Match, reason: NotFusable) -> None:
        """Keep the reason of the largest form, unless that only took a stranger for a parameter."""
        core = match.tensors["core"].op.name
        known = self._misses.get(core)
        if not known or (self._is_guess[core] and recogniser in self._wholes and known.operator == recogniser.op_type):
            self._misses[core] = NearMiss(core, recogniser.op_type, str(reason))
            self._is_guess[core] = isinstance(reason, NotAParameter)

    def _check_readers(self, fusion: PlannedNode) -> None:
        """What the fused node does not put out, nothing else may need."""
        inner = {op.name: op for op in fusion.match.inner}
        if shared := self._taken & inner.keys():
            raise NotFusable(f"{min(shared)} is part of another fused node")
        for tensor in fusion.inputs:
            if not isinstance(tensor, np.ndarray) and tensor.op.name in inner:
                raise NotFusable(f"{tensor.op.name} is both an intermediate value and an operand")
        x_shape = self._shapes.of(fusion.inputs[0])
        for op in inner.values():
            if op is fusion.outputs[0].op:
                continue
            for reader in op.outputs[0].consumers():
                reads_shape_of_x = reader.type == "Shape" and self._shapes.of(op.outputs[0]) == x_shape
                if reader.name not in inner and not reads_shape_of_x:
                    raise NotFusable(f"{reader.name} also reads the intermediate value {op.name}")
            for waiter in self._waiters.get(op.name, ()):
                if waiter not in inner:
                    raise NotFusable(f"{waiter} has a control edge from the intermediate node {op.name}")

    def _check_support(self, fusion: PlannedNode) -> None:
        if reason := self._selection.judge(_candidate(fusion)).refusal:
            raise NotFusable(reason)

    def _absorb_sum(self, fusion: PlannedNode) -> PlannedNode:
        module = operator_of(fusion.op_type).required_part("tensorflow_patterns")
        op_type = getattr(module, "WITH_RESIDUAL", {}).get(fusion.op_type)
        total = fusion.match.tensors["x"].op
        is_sum = total.type in ("Add", "AddV2", "AddN") and len(total.inputs) == 2
        if not op_type or not is_sum or total.name in self._taken:
            return fusion
        if any(tensor.shape.rank != total.outputs[0].shape.rank for tensor in total.inputs):
            return fusion  # a bias
        try:
            larger = module.with_residual(fusion, self._shapes)
            self._check_support(larger)
        except NotFusable as reason:
            self._misses[total.name] = NearMiss(total.name, op_type, str(reason))
            return fusion
        self._taken.add(total.name)
        return larger
