"""Fusion of ONNX models."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from onnxscript import ir

from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.fused_nodes import check_fused_model
from tbe_ops.fusion.onnx import storage
from tbe_ops.fusion.onnx.already_fused import FusedOnnxModel, attributes_of, state_sizes, take_form
from tbe_ops.fusion.onnx.functions import add_functions
from tbe_ops.fusion.onnx.reading import read
from tbe_ops.fusion.onnx.rewriting import rewrite, runtime_warnings
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import AlreadyFusedError, Report
from tbe_ops.fusion.selection import Selection
from tbe_ops.fusion.support import reported_type
from tbe_ops.fusion.verification import TOLERANCES
from tbe_ops.patterns.onnx.values import DOMAIN

_NEWEST_FOR_ATC = 18  # where CANN's published parsers for standard operators stop


def fuse_model(path: Path, output: Path, options: Options) -> Report:
    model = read(path)
    if any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        raise ArgumentError(f"{path} has nodes from {DOMAIN} without their functions; give the original model")
    inputs = _input_shapes(model)
    selection = Selection(options, inputs)
    warnings = check_fused_model(path, FusedOnnxModel(path, model), inputs, options)
    near_misses = rewrite(model, selection)
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    fused = FusedOnnxModel(path, model)  # what is left of the nodes that it came with
    counts = Counter(reported_type(node.op_type, attributes_of(node)) for node in (*nodes, *fused.ours))
    report = Report("onnx", dict(sorted(counts.items())), near_misses, warnings + runtime_warnings(model), inputs)
    if fused.ours and not nodes:
        report.warnings += _prepare_for_atc(model, nodes)
        raise AlreadyFusedError(path, report, fused)
    selection.explain(report)
    if options.target == "atc":
        for node in nodes:
            take_form(node, node.meta["operands"], options.soc)
        if options.soc:
            fused.choose_forms(options.soc)
        state_sizes(model, fused.ours)
        report.warnings += _prepare_for_atc(model, nodes)
    else:
        fused.move_to_our_domain()
        selection.dtypes.update(node.meta["operands"][0].dtype for node in fused.ours)
        add_functions(model, [*nodes, *fused.ours])
    with suppress(storage.DiscardedError), storage.saving(model, path, output) as draft:
        if options.verify:
            from tbe_ops.fusion.onnx import verification

            tolerance = max(TOLERANCES[dtype] for dtype in selection.dtypes)
            report.verification = verification.verify(path, draft, tolerance, options)
            if not report.verification.passed:
                raise storage.DiscardedError
    return report


def _input_shapes(model: ir.Model) -> dict[str, tuple[int, ...] | None]:
    shapes = {str(value.name): value.shape for value in model.graph.inputs if not value.is_initializer()}
    return {
        name: None if shape is None else tuple(max(s, UNKNOWN) if isinstance(s, int) else UNKNOWN for s in shape)
        for name, shape in shapes.items()
    }


def _prepare_for_atc(model: ir.Model, nodes: list[ir.Node]) -> list[str]:
    """ATC refuses standard nodes in a model that imports a second domain. Returns the warnings."""
    for node in nodes:
        node.domain = ""
    others = sorted({node.domain for node in model.graph.all_nodes()} - {""})
    for domain in set(model.opset_imports) - {"", *others}:
        del model.opset_imports[domain]
    warnings = []
    if others:
        warnings.append(f"the model has nodes from {', '.join(others)}; ATC refuses a second opset domain (E16005)")
    if (opset := model.opset_imports[""]) > _NEWEST_FOR_ATC:
        warnings.append(
            f"the model has opset {opset}, but ATC's standard parsers are known only up to {_NEWEST_FOR_ATC}; "
            "if it stops with E19010, export the model with opset 17"
        )
    return warnings
