"""Fusion of ONNX models."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from onnxscript import ir

from tbe_ops.core.declarations import UNKNOWN, packaged_declarations
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.onnx import storage
from tbe_ops.fusion.onnx.already_fused import FusedOnnxModel, attributes_of, take_form
from tbe_ops.fusion.onnx.functions import add_functions
from tbe_ops.fusion.onnx.reading import read
from tbe_ops.fusion.onnx.rewriting import rewrite, runtime_warnings
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import AlreadyFusedError, NearMiss, Report
from tbe_ops.fusion.selection import Selection
from tbe_ops.fusion.support import reported_type
from tbe_ops.fusion.verification import TOLERANCES
from tbe_ops.patterns.onnx.values import DOMAIN

_NEWEST_FOR_ATC = 18  # where CANN's published parsers for standard operators stop


def fuse_model(path: Path, output: Path, options: Options) -> Report:
    model = _read(path)
    selection = Selection(options, _describe(model, [], []).inputs)
    near_misses = rewrite(model, selection)
    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    report = _describe(model, nodes, near_misses)
    selection.explain(report)
    report.warnings += runtime_warnings(model)
    if options.target == "atc":
        for node in nodes:
            take_form(node, node.meta["operands"], options.soc)
        report.warnings += _prepare_for_atc(model, nodes)
    else:
        add_functions(model, nodes)
    with suppress(storage.DiscardedError), storage.saving(model, path, output) as draft:
        if options.verify:
            from tbe_ops.fusion.onnx import verification

            report.verification = verification.verify(path, draft, max(TOLERANCES[d] for d in selection.dtypes))
            if not report.verification.passed:
                raise storage.DiscardedError
    return report


def _describe(model: ir.Model, nodes: list[ir.Node], near_misses: list[NearMiss]) -> Report:
    counts = Counter(reported_type(node.op_type, attributes_of(node)) for node in nodes)
    report = Report("onnx", dict(sorted(counts.items())), near_misses)
    for value in model.graph.inputs:
        if not value.is_initializer():
            shape = value.shape
            known = None if shape is None else tuple(max(s, UNKNOWN) if isinstance(s, int) else UNKNOWN for s in shape)
            report.inputs[str(value.name)] = known
    return report


def _read(path: Path) -> ir.Model:
    model = read(path)
    our_types = {declaration.op_type for declaration in packaged_declarations().values()}
    if any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        raise ArgumentError(f"{path} has nodes from {DOMAIN} without their functions; give the original model")
    if ours := [node for node in model.graph.all_nodes() if not node.domain and node.op_type in our_types]:
        report = _describe(model, ours, [])
        report.warnings += _prepare_for_atc(model, ours)
        raise AlreadyFusedError(path, report, FusedOnnxModel(path, model, ours))
    return model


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
