"""Putting the operators into a model that exists, and taking them out again.

A cell gets a `construct` of its own and keeps its class, by whose source and name mixed precision goes.
"""

import re
import time
from types import MethodType

import mindspore as ms
from mindspore import nn

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.patch_report import PatchReport
from tbe_ops.mindspore import layers, sources
from tbe_ops.mindspore.guards import Guard
from tbe_ops.mindspore.recognition import blocks, norms
from tbe_ops.mindspore.recognition.findings import Findings, Unrecognised
from tbe_ops.operators.registry import operators


def patch(model: nn.Cell) -> PatchReport:
    """Make this model, and no other, use the operators. Returns what was swapped; a second call swaps nothing.

    It finds norms and feed-forward blocks by what they compute. A cell keeps its class, parameters and hooks, and runs
    its stock code on tensors that the operator does not take.
    """
    _check("patch", model)
    report, mode = PatchReport(), ms.get_context("mode")
    is_automatic = any(getattr(cell, "_amp_level", None) == "auto" for _, cell in model.cells_and_names())
    ms.set_context(mode=ms.PYNATIVE_MODE)  # for the trials
    try:
        for name, cell in model.cells_and_names():
            if not _is_patched(cell) and (left := _patch_one(name, cell, report, is_automatic)):
                report.skipped[name] = "; ".join(dict.fromkeys(left))
    finally:
        ms.set_context(mode=mode)
    if report.swapped:
        _forget_graphs(model)
    return report


def unpatch(model: nn.Cell) -> None:
    """Give every cell that `patch` changed its stock code again."""
    _check("unpatch", model)
    for _, cell in model.cells_and_names():
        if _is_patched(cell):
            cell._tbe_guard.sites = ()  # enough, if something has wrapped or copied the new `construct` since
            if not hasattr(cell.construct, "__wrapped__"):
                del vars(cell)["construct"]
    _forget_graphs(model)


def _check(caller: str, model: object) -> None:
    if not isinstance(model, nn.Cell):
        raise ArgumentError(f"{caller}: model is a {type(model).__name__}; it must be a mindspore.nn.Cell")


def _is_patched(cell: nn.Cell) -> bool:
    return hasattr(cell.construct, "is_patched")


def _patch_one(name: str, cell: nn.Cell, report: PatchReport, is_automatic: bool) -> list[str]:
    """Returns why it, or a part of it, was left."""
    found, kind = Findings(), type(cell)
    if re.search("[Rr]otary|RoPE|Rope|ROPE", kind.__name__) and not isinstance(cell, layers.RotaryEmbedding):
        return ["rotations are not recognised in MindSpore; call rope, or use RotaryEmbedding"]
    try:
        (blocks if cell.name_cells() else norms).find(cell, found)
    except Unrecognised as reason:
        return [str(reason)]
    if not found.sites:
        return []
    if (target := ms.get_context("device_target")) != "CPU":  # Ascend's default backend takes few of our nodes
        return [f"the device target is {target}; patch serves the CPU"]
    if is_automatic:
        return ["mixed precision at level 'auto' knows only stock primitives"]
    if "construct" in vars(cell):
        return ["its construct has been replaced"]

    obstacles = [(site, site.obstacle(cell, None)) for site in found.sites if site.operator]
    served = [site for site, obstacle in obstacles if obstacle is None]
    for site in served:
        report.swapped[f"{name}.{site.path}".strip(".")] = operators()[site.operator].declaration.op_type
    if served:
        _install(cell, found)
    return [obstacle for _, obstacle in obstacles if obstacle]


def _install(cell: nn.Cell, found: Findings) -> None:
    stock = type(cell).construct
    construct = sources.define("construct", found.source, found.module, found.names)
    vars(construct)["is_patched"] = True  # `functools.wraps` hands it on
    vars(cell).update(
        construct=MethodType(construct, cell), _tbe_stock=MethodType(stock, cell), _tbe_guard=Guard(cell, found.sites)
    )


def _forget_graphs(model: nn.Cell) -> None:
    """MindSpore finds a cell's compiled graphs by its time of creation."""
    for _, cell in model.cells_and_names():
        vars(cell)["_create_time"] = time.time_ns()
        cell.phase_cache.clear()
