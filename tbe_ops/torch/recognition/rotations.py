"""Where a module may rotate: a function, a method or an expression of one or two tensors and the two tables."""

import ast
import dis
import functools
import inspect
import operator
import re
from types import FunctionType
from typing import Any

import torch
from torch import nn

from tbe_ops.torch.recognition import code
from tbe_ops.torch.recognition.findings import Findings, Site
from tbe_ops.torch.recognition.probing import Unrecognised, stand_in, until_forgotten
from tbe_ops.torch.recognition.rotation_calls import confirmed
from tbe_ops.torch.recognition.source import Method, dotted

_ROTATION_NAME = re.compile(r"(apply|^)_?\w*(rotary|(?<![a-z])m?rope)|rotate_(half|every)")
_ROTARY_CLASS = re.compile("Rotary|Rope|RoPE")
_TABLE_NAME = re.compile(r"init|param|update|index|freq|comput|cache|table|position(?!_emb)")
_JOINS = {"cat", "concat", "concatenate", "stack", "empty_like", "roll", "flip"}


def find(module: nn.Module, found: Findings) -> None:
    kind: Any = type(module)
    reasons, is_fused = [], False
    methods = code.methods(kind)
    for name, method in methods.items():
        scope, replaced = code.inner(method).__globals__, {}
        for called in sorted(code.names_in(code.inner(method).__code__)):
            static = inspect.getattr_static(kind, called, None)
            function = static.__func__ if isinstance(static, staticmethod) else scope.get(called)
            if not isinstance(_plain(function), FunctionType) or not _is_called(method, module, called):
                continue
            try:
                fused = _fused(function, None)
            except Unrecognised as reason:
                reasons += [(called, reason)] * _looks_alike(called)
                continue
            if isinstance(static, staticmethod):
                found.methods[called], is_fused = fused, True
            else:
                replaced[called] = fused
        try:
            if replaced:
                found.methods[name] = _with_globals(found.methods.get(name, method), tuple(replaced.items()))
            elif name not in found.methods and all(_is_called(each, module, name) for each in _callers(methods, name)):
                found.methods[name] = _fused(method, kind)
            else:
                continue
            is_fused = True
        except Unrecognised as reason:
            reasons += [(name, reason)] * (bool(replaced) or _looks_alike(name))
    if is_fused:
        found.sites.append(Site("", "rope"))
    elif all(site.operator != "rope" for site in found.sites):
        if _ROTARY_CLASS.search(kind.__name__) and any(map(_turns_pairs, methods.values())):
            reasons.append(("forward", Unrecognised("it does not take just the tensors and two real tables")))
        found.left += [f"{name} is no RoPE that can be fused: {reason}" for name, reason in reasons[:1]]


def fuse_expressions(method: Method, left: list[str]) -> list[Site]:
    """x * cos + turn(x) * sin, written out in a method."""
    sites = []
    for call in method.calls():
        turn, times = method.value(call.func), method.parents.get(call)
        total = method.parents.get(times) if times else None
        if not (isinstance(turn, FunctionType) and len(call.args) == 1 and not call.keywords and dotted(call.args[0])):
            continue
        if not (isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add) and method.is_reached(call)):
            continue
        sin = _cofactor(times, call)
        cos = _cofactor(total.left if total.right is times else total.right, call.args[0])
        if not (cos and sin and code.names_below(turn) & _JOINS):
            continue
        if (step := _expression(turn)) is None:
            left.append(f"{turn.__name__} does not turn pairs as RoPE does, for every size of head")
        else:
            method.replace(total, method.helper(step, call.func, call.args[0], cos, sin))
            sites.append(Site("", "rope"))
    return sites


def _cofactor(times: ast.AST | None, factor: ast.expr) -> ast.expr | None:
    if isinstance(times, ast.BinOp) and isinstance(times.op, ast.Mult):
        for one, other in ((times.left, times.right), (times.right, times.left)):
            if ast.dump(one) == ast.dump(factor):
                return other
    return None


@until_forgotten
def _expression(known: code.Function) -> code.Function | None:
    def stock(x: Any, cos: Any, sin: Any, turn: code.Function = known) -> Any:
        return x * cos + turn(x) * sin

    try:
        rotate = confirmed(stock, stock, ["x", "cos", "sin"], 0)
    except Unrecognised:
        return None
    return lambda turn, x, cos, sin: rotate(x, cos, sin) if turn is known else stock(x, cos, sin, turn)


def _turns_pairs(method: code.Function) -> bool:
    """Unlike a module that only makes the tables."""
    compiled = code.inner(method).__code__
    negates = any(each.opname == "UNARY_NEGATIVE" or each.argrepr == "-" for each in dis.get_instructions(compiled))
    return "view_as_real" in compiled.co_names or (negates and bool(_JOINS.intersection(compiled.co_names)))


def _plain(function: Any) -> Any:
    """Hugging Face's `kernels` puts a function into a module."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def _looks_alike(name: str) -> bool:
    return bool(_ROTATION_NAME.search(name)) and not _TABLE_NAME.search(name)


def _callers(methods: dict[str, code.Function], name: str) -> list[code.Function]:
    return [each for each in methods.values() if name in code.inner(each).__code__.co_names]


def _is_called(function: code.Function, module: nn.Module, name: str) -> bool:
    """Some models rotate only in some of their layers."""
    method = Method.read(function, module)
    return method is None or any(method.is_reached(node) for node in method.parents if dotted(node)[-1:] == [name])


@until_forgotten
def _with_globals(method: code.Function, replaced: tuple[tuple[str, code.Function], ...]) -> code.Function:
    """A copy of the method in which some globals mean something else. It yields to the method if any is rebound."""
    original = code.inner(method)
    if any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(original)):
        raise Unrecognised("it sets a global")
    real, names = original.__globals__, sorted(code.names_in(original.__code__))
    scope = {**real, **dict(replaced)}
    scope.pop("__name__", None)  # or torch.compile would look the names up in that module
    copy = code.with_inner(method, code.copy_of(original, scope=scope))
    values = list(map(real.get, names))

    def run(*arguments: Any, **options: Any) -> Any:
        is_current = torch.compiler.is_compiling() or all(map(operator.is_, map(real.get, names), values))
        return (copy if is_current else method)(*arguments, **options)

    return run


def _only_methods(owner: Any, name: str) -> Any:
    if not isinstance(getattr(type(owner), name, None), FunctionType):
        raise Unrecognised(f"it depends on self.{name}")
    return object.__getattribute__(owner, name)


@until_forgotten
def _fused(stock: code.Function, kind: type | None) -> code.Function:
    """`kind` is the class, for a method."""
    parameters, skipped = list(inspect.signature(_plain(stock)).parameters.values()), int(kind is not None)
    names = [
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ][skipped:]
    mentioned = code.names_below(_plain(stock)) if kind is None else code.names_in_methods(kind)
    if len(names) not in (3, 4) or not mentioned & _JOINS:
        raise Unrecognised("it does not take just the tensors and two real tables")
    probed = _plain(stock) if kind is None else functools.partial(stock, stand_in(kind, _only_methods))
    return confirmed(stock, probed, names, skipped)
