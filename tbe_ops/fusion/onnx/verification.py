"""Running the original and the fused ONNX model on the same inputs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxscript import ir

from tbe_ops.fusion.onnx import reading, storage
from tbe_ops.fusion.onnx.running import KernelSession, RunError, Session, is_ours, nested
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.samples import Feeds, Input, described, samples
from tbe_ops.fusion.verification import CannotVerifyError, Outputs, Verification, compare, if_large
from tbe_ops.patterns.onnx.values import attribute

_PARTS = 4  # in which the fused model's run is reported


def verify(original: Path, fused: Path, tolerance: float, options: Options | None = None) -> Verification:
    """Our nodes run on this pack's CPU kernels, and also as local functions if the model has those."""
    options = options or Options()
    has_ours = any(is_ours(node) for graph in storage.graphs_in(storage.parse(original)) for node in graph.node)
    model = storage.deserialize(storage.parse(fused))
    ir.external_data.set_base_dir(model.graph, fused.absolute().parent)
    nodes = list(model.graph.all_nodes())
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())

    def open_original() -> Session | KernelSession:
        return KernelSession(reading.load(original), original.parent) if has_ours else Session(str(original))

    with if_large(options.progress, len(nodes), size)(1 + _PARTS + bool(model.functions)) as start:
        start("Verifying: running the original")
        try:
            feeds, expected = _run_original(original, open_original, _inputs(model.graph), options)
        except RunError as error:
            raise _cannot_run(f"{original}", error, model) from None
        kernels = KernelSession(model, fused.parent)
        try:
            runs = [kernels.run(feeds, _in_parts(start))]
            if model.functions:
                start("Verifying: running the fused model's local functions")
                runs.append(Session(str(fused)).run(feeds))
        except RunError as error:
            raise _cannot_run("the fused model", error, model) from None

    def run_again() -> Outputs:
        session = open_original()
        session.run(feeds)  # a generator with a seed starts anew in each session
        return session.run(feeds)

    def run_nudged() -> Outputs:
        return KernelSession(model, fused.parent, nudge=True).run(feeds)

    ours = list(filter(is_ours, nodes))
    if ours and not kernels.executed:
        raise CannotVerifyError("these inputs take no branch that has a fused node; give others with --inputs")
    affected = _outputs_after(model.graph, kernels.executed)
    result = compare(
        expected, *runs, tolerance=tolerance, affected=affected, run_again=run_again, run_nudged=run_nudged
    )
    idle = [node.name or str(node.outputs[0].name) for node in ours if node not in kernels.executed]
    unchecked = result.unchecked | dict.fromkeys(idle, "is in a branch that these inputs do not take")
    return replace(result, unchecked=unchecked, inputs={name: array.shape for name, array in feeds.items()})


def _inputs(graph: ir.Graph) -> list[Input]:
    def size_of(size: Any) -> int | str | None:
        return (size if size >= 0 else None) if isinstance(size, int) else size.value

    return [
        Input(
            str(value.name),
            value.dtype.numpy() if isinstance(value.type, ir.TensorType) else None,
            None if value.shape is None else list(map(size_of, value.shape)),
        )
        for value in graph.inputs
        if not value.is_initializer()
    ]


def _run_original(
    path: Path, open_original: Callable[[], Session | KernelSession], inputs: list[Input], options: Options
) -> tuple[Feeds, Outputs]:
    """Inputs that it takes, and its outputs."""
    session, failures = None, []
    for feeds in samples(path, inputs, options):
        session = session or open_original()
        try:
            return feeds, session.run(feeds)
        except RunError as error:
            failures.append(f"{str(error).strip()} (on {described(feeds)}; give others with --input-shape or --inputs)")
    raise RunError(failures[0])


def _cannot_run(what: str, error: RunError, model: ir.Model) -> CannotVerifyError:
    graph = model.graph
    dtypes = [value.dtype for value in (*graph.inputs, *graph.outputs, *graph.initializers.values())]
    dtypes += [attribute(node, "to") for node in graph.all_nodes() if node.op_type == "Cast"]
    if ir.DataType.BFLOAT16 in dtypes:
        return CannotVerifyError(
            f"ONNX Runtime does not run {what} on the CPU, as it has bfloat16 tensors; "
            "verify a float32 or float16 export instead"
        )
    return CannotVerifyError(f"ONNX Runtime does not run {what}: {error}")


def _in_parts(start: Callable[[str], None]) -> Callable[[float], None]:
    started = 0

    def report(done: float) -> None:
        nonlocal started
        while started <= done * _PARTS:
            start(f"Verifying: running the fused model, from {100 * started // _PARTS}% of its nodes")
            started += 1

    return report


def _outputs_after(graph: ir.Graph, nodes: set[ir.Node]) -> set[str]:
    reached: set[ir.Value | None] = set()
    for node in graph:
        if any(inner in nodes or not reached.isdisjoint(inner.inputs) for inner in nested([node])):
            reached.update(node.outputs)
    return {str(value.name) for value in graph.outputs if value in reached}
