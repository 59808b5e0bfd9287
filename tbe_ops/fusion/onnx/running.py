"""Running an ONNX model whose nodes of ours go to this pack's CPU kernels.

ONNX Runtime cannot call Python, so it runs the stretches between our nodes. A branch or a loop that holds one of them
is steered here, as ONNX's reference evaluator gets some loops wrong.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnxscript import ir

from tbe_ops.core.declarations import options_from_attributes
from tbe_ops.fusion.onnx import storage
from tbe_ops.fusion.verification import nudge_factor
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns.graph import OUR_TYPES
from tbe_ops.patterns.onnx.values import DOMAIN, attribute, operands, subgraphs

_Values = MutableMapping[ir.Value, Any]


class RunError(Exception):
    """ONNX Runtime refused a model or its inputs."""


class Session:
    """ONNX Runtime, on the nodes as written."""

    def __init__(self, model: str | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            raise RunError(error) from None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, dict(feeds))
        except Exception as error:
            raise RunError(error) from None
        return dict(zip((output.name for output in self._session.get_outputs()), results, strict=True))


def is_ours(node: Any) -> bool:
    return node.op_type in OUR_TYPES and node.domain in ("", DOMAIN)


def nested(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from graph.all_nodes()


class _Step(NamedTuple):
    nodes: list[ir.Node]  # a stretch, or one node that is ours or holds ours
    reads: set[ir.Value]  # from before it


class KernelSession:
    def __init__(self, model: ir.Model, folder: Path, *, nudge: bool = False) -> None:
        self._model, self._folder, self._nudge = model, folder, nudge
        self._plans: dict[ir.Graph, list[_Step]] = {}
        self._sessions: dict[ir.Node, Session] = {}  # for the stretches of subgraphs, which may run many times
        self.executed: set[ir.Node] = set()  # of ours

    def run(self, feeds: Mapping[str, Any], report: Callable[[float], None] = lambda done: None) -> dict[str, Any]:
        """`report` is told before each step what share of the nodes has run."""
        graph = self._model.graph
        values = {value: feeds[str(value.name)] for value in graph.inputs if value.name in feeds}
        return dict(zip((str(value.name) for value in graph.outputs), self._graph(graph, values, report), strict=True))

    def _graph(self, graph: ir.Graph, values: _Values, report: Callable[[float], None] | None = None) -> list[Any]:
        if graph not in self._plans:
            self._plans[graph] = _plan(graph)
        steps, done = self._plans[graph], 0
        last_read = {value: place for place, step in enumerate(steps) for value in step.reads}
        for place, (nodes, reads) in enumerate(steps):
            if report:
                report(done / len(graph))
            done += len(nodes)
            if _needs_kernels(nodes[0]):
                given = [None if value is None else _array(value, values) for value in operands(nodes[0])]
                results = self._kernel(nodes[0], given) if is_ours(nodes[0]) else self._steer(nodes[0], given, values)
                values.update(zip(nodes[0].outputs, results, strict=False))
            else:
                made = (value for node in nodes for value in node.outputs if value.name)
                wanted = [value for value in made if value.is_graph_output() or value in last_read]
                values.update(self._stretch(nodes, {value: _array(value, values) for value in reads}, wanted))
            for value in reads:
                if last_read[value] == place and value.graph is graph and not value.is_graph_output():
                    values.pop(value, None)
        return [_array(value, values) for value in graph.outputs]

    def _kernel(self, node: ir.Node, given: list[Any]) -> Sequence[Any]:
        self.executed.add(node)
        if self._nudge:
            given[0] = given[0] * nudge_factor(given[0].dtype)
        operator = operator_of(node.op_type)
        stated = {name: each.value for name, each in node.attributes.items()}
        arrays = dict(zip((tensor.name for tensor in operator.declaration.inputs), given, strict=False))
        results = operator.function(**arrays, **options_from_attributes(operator.declaration, stated))
        return results if isinstance(results, tuple) else (results,)

    def _steer(self, node: ir.Node, given: list[Any], values: _Values) -> list[Any]:
        def call(name: str, *arguments: Any) -> list[Any]:
            graph = node.attributes[name].as_graph()
            return self._graph(graph, ChainMap(dict(zip(graph.inputs, arguments, strict=False)), values))

        if node.domain == "" and node.op_type == "If":
            return call("then_branch" if given[0].item() else "else_branch")
        if node.domain == "" and node.op_type in _LOOPS:
            return _LOOPS[node.op_type](node, given, lambda *arguments: call("body", *arguments))
        raise RunError(f"our nodes cannot be run inside a {node.op_type} node")

    def _stretch(self, nodes: list[ir.Node], feeds: _Values, wanted: list[ir.Value]) -> _Values:
        if not wanted:
            return {}
        session = self._sessions.get(nodes[0]) or Session(self._model_of(nodes, feeds, wanted).SerializeToString())
        if nodes[0].graph is not self._model.graph:
            self._sessions[nodes[0]] = session
        results = session.run({str(value.name): array for value, array in feeds.items()})
        return {value: results[str(value.name)] for value in wanted}

    def _model_of(self, nodes: list[ir.Node], feeds: _Values, wanted: list[ir.Value]) -> Any:
        helper = onnx.helper

        def describe(value: ir.Value, array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            if value.type is None and isinstance(array, list) and array and isinstance(array[0], np.ndarray):
                kind = helper.np_dtype_to_tensor_dtype(array[0].dtype)
                return helper.make_tensor_sequence_value_info(value.name, kind, None)
            return ir.serde.serialize_value(value)

        graph = helper.make_graph(
            [ir.serde.serialize_node(node) for node in nodes],
            "stretch",
            [describe(value, array) for value, array in feeds.items()],
            [helper.make_empty_tensor_value_info(value.name) for value in wanted],
        )
        imports = [helper.make_opsetid(domain, version) for domain, version in self._model.opset_imports.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=self._model.ir_version)
        storage.restore_maps(model, self._model)
        onnx.load_external_data_for_model(model, str(self._folder))
        return model


def _needs_kernels(node: ir.Node) -> bool:
    return any(map(is_ours, nested([node])))


def _plan(graph: ir.Graph) -> list[_Step]:
    steps = []
    for needs_kernels, group in itertools.groupby(graph, _needs_kernels):
        for nodes in ([node] for node in group) if needs_kernels else [list(group)]:
            inside = set(nested(nodes))
            graphs = {graph for node in inside for graph in subgraphs(node)}
            reads = {value for node in inside for value in operands(node) if value is not None}
            steps.append(_Step(nodes, {v for v in reads if v.producer() not in inside and v.graph not in graphs}))
    return steps


def _array(value: ir.Value, values: _Values) -> Any:
    return values[value] if value in values else value.const_value.numpy()


def _stacked(node: ir.Node, rows: list[list[Any]], count: int) -> list[np.ndarray]:
    if count and not rows:
        raise RunError(f"its {node.op_type} runs no iteration on these inputs")
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _loop(node: ir.Node, given: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    limit, condition, *carried = given
    rows: list[list[Any]] = []
    condition = np.array(True) if condition is None else condition
    while condition.item() and (limit is None or len(rows) < limit.item()):
        condition, *results = body(np.array(len(rows), "int64"), condition, *carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *_stacked(node, rows, len(node.outputs) - len(carried))]


def _scan(node: ir.Node, given: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    def layouts(side: str) -> Iterator[tuple[int, int]]:
        axes, backwards = (
            attribute(node, f"scan_{side}_{name}", itertools.repeat(0)) for name in ("axes", "directions")
        )
        return zip(axes, (-1 if each else 1 for each in backwards), strict=False)

    count, rows = len(given) - attribute(node, "num_scan_inputs"), []
    carried = given[:count]
    series = [np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in zip(given[count:], layouts("input"), strict=False)]
    for items in zip(*series, strict=True):
        results = body(*carried, *(np.array(item, order="C") for item in items))
        carried = results[:count]
        rows.append(results[count:])
    stacked = zip(_stacked(node, rows, len(node.outputs) - count), layouts("output"), strict=False)
    return [*carried, *(np.ascontiguousarray(np.moveaxis(y[::step], 0, axis)) for y, (axis, step) in stacked)]


def _sequence_map(node: ir.Node, given: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    rows = [
        body(*(each[place] if isinstance(each, list) else each for each in given)) for place in range(len(given[0]))
    ]
    return [[row[place] for row in rows] for place in range(len(node.outputs))]


_LOOPS = {"Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
