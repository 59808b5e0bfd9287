"""Fusion of frozen TensorFlow GraphDefs."""

from collections import Counter
from pathlib import Path

from tbe_ops.core.files import replacing
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import Report
from tbe_ops.fusion.search import search
from tbe_ops.fusion.selection import Selection
from tbe_ops.fusion.tensorflow.graph_def import (
    drop_idle_control_edges,
    import_graph,
    input_shapes,
    read,
    read_inputs,
    sinks,
)
from tbe_ops.fusion.tensorflow.nodes import rewrite
from tbe_ops.fusion.tensorflow.verify import compare_graphs
from tbe_ops.fusion.verification import TOLERANCES
from tbe_ops.patterns.tensorflow.view import TensorFlowGraph


def fuse_graph_def(model: Path, output: Path, options: Options) -> Report:
    """`tbe_ops.fusion.fuse` for a GraphDef. ATC and TensorFlow read the same nodes, but for the chips' forms."""
    graph_def = read(model)
    kept = sinks(graph_def)
    drop_idle_control_edges(graph_def)
    graph = import_graph(graph_def, model)
    inputs = input_shapes(read_inputs(graph))
    selection = Selection(options, inputs)
    fusions, near_misses = search(TensorFlowGraph(graph), selection)
    report = Report(
        "tensorflow",
        fused=dict(sorted(Counter(fusion.op_type for fusion in fusions).items())),
        near_misses=near_misses,
        inputs=inputs,
    )
    selection.explain(report)
    if graph_def.library.function:
        report.warnings.append(f"the graph's {len(graph_def.library.function)} library functions were not searched")
    rewrite(graph_def, fusions, kept, options.soc if options.target == "atc" else None)
    if options.verify:
        report.verification = compare_graphs(model, graph_def, max(TOLERANCES[dtype] for dtype in selection.dtypes))
        if not report.verification.passed:
            return report
    with replacing(output) as draft:
        draft.write_bytes(graph_def.SerializeToString(deterministic=True))
    return report
