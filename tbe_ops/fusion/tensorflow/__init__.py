"""Fusion of frozen TensorFlow GraphDefs."""

import copy
from pathlib import Path

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import replacing
from tbe_ops.fusion.fused_nodes import check_fused_model
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import AlreadyFusedError, Report
from tbe_ops.fusion.search import search
from tbe_ops.fusion.selection import Selection
from tbe_ops.fusion.tensorflow.already_fused import FusedGraphDef
from tbe_ops.fusion.tensorflow.graph_def import (
    drop_idle_control_edges,
    input_shapes,
    read_inputs,
    sinks,
)
from tbe_ops.fusion.tensorflow.nodes import rewrite
from tbe_ops.fusion.tensorflow.reading import read, unsearched
from tbe_ops.fusion.tensorflow.stand_ins import import_with_our_nodes
from tbe_ops.fusion.tensorflow.verify import compare_graphs
from tbe_ops.fusion.verification import TOLERANCES
from tbe_ops.patterns.tensorflow.view import TensorFlowGraph


def fuse_graph_def(model: Path, output: Path, options: Options) -> Report:
    """`tbe_ops.fusion.fuse` for a GraphDef. ATC and TensorFlow read the same nodes, but for the chips' forms."""
    graph_def = read(model)
    fused = FusedGraphDef(model, graph_def)
    report = Report("tensorflow")
    if fused.ours:
        report.fused, report.inputs = fused.counts(), fused.input_shapes()
        report.warnings += check_fused_model(model, fused, report.inputs, options)
    kept, original = sinks(graph_def), copy.deepcopy(graph_def) if options.verify else None
    drop_idle_control_edges(graph_def)
    try:
        graph = import_with_our_nodes(graph_def, model)
    except ArgumentError as error:  # ATC may take it all the same
        if not fused.ours:
            raise
        report.warnings.append(f"the graph was not searched for more to fuse: {error}")
        raise AlreadyFusedError(model, report, fused) from error
    report.inputs = input_shapes(read_inputs(graph))
    selection = Selection(options, report.inputs)
    fusions, report.near_misses = search(TensorFlowGraph(graph), selection)
    if fused.ours and not fusions:
        raise AlreadyFusedError(model, report, fused)
    selection.explain(report)
    report.warnings += unsearched(graph_def)
    rewrite(graph_def, fusions, kept, options.soc if options.target == "atc" else None)
    report.fused = FusedGraphDef(model, graph_def).counts()
    if original is not None:
        tolerance = max(TOLERANCES[dtype] for dtype in selection.dtypes)
        report.verification = compare_graphs(model, original, graph_def, tolerance, options)
        if not report.verification.passed:
            return report
    with replacing(output) as draft:
        draft.write_bytes(graph_def.SerializeToString(deterministic=True))
    return report
