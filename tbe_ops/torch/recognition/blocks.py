"""Feed-forward blocks: an activation whose result goes only into a gate or a product.

The module's own code keeps running, with its branches, clamps and casts. Only those expressions are replaced by steps.
"""

import ast
import functools
import re
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.nn import functional

from tbe_ops.torch import layers
from tbe_ops.torch.recognition import activations, code, rotations, steps
from tbe_ops.torch.recognition.activations import Activation
from tbe_ops.torch.recognition.findings import Findings, Site, stock_class
from tbe_ops.torch.recognition.probing import ABSENT, Unrecognised
from tbe_ops.torch.recognition.source import Method, dotted

_ACTIVATION_NAME = re.compile(r"(^|_)act(_|$|iv|fn)|activation|[eigr]lu|swish|mish|nonlin", re.IGNORECASE)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, functools.partial)
_DROPOUTS = (nn.Dropout, nn.Identity)


def find(module: nn.Module, found: Findings) -> None:
    if type(module).forward is nn.Sequential.forward:
        _in_sequence(module, found)
        return
    # Unless they run eagerly, Hugging Face's experts skip their `forward` for shared code that calls `_apply_gate`.
    config = getattr(module, "config", None) if hasattr(module, "_apply_gate") else None
    entry = "forward" if getattr(config, "_experts_implementation", None) in (None, "eager") else "_apply_gate"
    for name, function in code.methods(type(module), entry).items():
        method = Method.read(function, module)
        if method is None:
            if _has_products(module) and any(map(_ACTIVATION_NAME.search, code.inner(function).__code__.co_names)):
                found.left.append(f"the source of its {name} cannot be read")
            continue
        sites = _fuse_activations(method, found.left) + _fuse_halves(method, found.left) + _fuse_sums(method)
        sites += rotations.fuse_expressions(method, found.left)
        if sites:
            try:
                found.methods[name] = method.rewritten()
                found.sites += sites
            except Unrecognised as reason:
                found.left.append(str(reason))


def _name(part: Any) -> str:
    part = getattr(part, "func", part)
    return type(part).__name__ if isinstance(part, nn.Module) else part.__name__


def _is_product(part: Any) -> bool:
    """Plain, or wrapped as by LoRA."""
    return isinstance(part, nn.Module) and (steps.is_linear(part) or hasattr(part, "in_features"))


def _has_products(module: nn.Module) -> bool:
    return sum(map(_is_product, module.children())) > 1


def _may_be_activation(part: Any, name: str = "") -> bool:
    """A function is run only if a name suggests it. A module is tried on a stand-in, which can do no harm."""
    if isinstance(part, nn.Module):
        return not (part._modules or part._parameters or isinstance(part, _DROPOUTS)) or _is_named_so(part, name)
    return isinstance(part, _FUNCTIONS) and _is_named_so(part, name)


def _is_named_so(part: Any, name: str) -> bool:
    return bool(_ACTIVATION_NAME.search(name) or _ACTIVATION_NAME.search(_name(part)))


def _recognise(part: Any, forms: Any) -> Activation:
    try:
        if (known := activations.recognise(part)).form in forms:
            return known
    except Unrecognised:
        pass
    raise Unrecognised(f"its {_name(part)} cannot be fused")


def _hooks(*parts: Any) -> str | None:
    hooked = [part for part in parts if isinstance(part, nn.Module) and steps.is_hooked(part)]
    return f"its {_name(hooked[0])} has hooks, which fusing would bypass" if hooked else None


def _product_obstacle(activation: Any, linear: nn.Module, dropouts: list[Any]) -> str | None:
    if not steps.is_linear(linear):
        return f"its {type(linear).__module__}.{_name(linear)} must stay a layer of its own"
    if reason := _hooks(activation, linear, *dropouts):
        return reason
    return "it drops units between its activation and its product" if any(map(steps.drops, dropouts)) else None


def _in_sequence(module: nn.Sequential, found: Findings) -> None:
    (names, parts), products = (list(module._modules), list(module)), []
    for first, part in enumerate(parts):
        last = next((at for at in range(first + 1, len(parts)) if not isinstance(parts[at], _DROPOUTS)), first)
        if first and _may_be_activation(part) and _is_product(parts[last]):
            try:
                products.append((first, last, steps.product(_recognise(part, steps.APPROXIMATIONS))))
            except Unrecognised as reason:
                if _is_named_so(part, ""):
                    found.left.append(str(reason))
                continue
            obstacle = _product_obstacle(part, parts[last], parts[first + 1 : last])
            found.sites.append(Site(names[last], "gelu_matmul", obstacle))
    if products:
        found.methods["forward"] = steps.sequence(len(parts), tuple(products))


def _activation_of(method: Method, call: ast.AST | None) -> Any:
    """What the call applies to its one tensor, if that may be an activation."""
    if not isinstance(call, ast.Call) or len(call.args) != 1 or isinstance(call.args[0], ast.Starred):
        return None
    part = method.value(call.func)
    options: dict[Any, Any] = {each.arg: method.value(each.value) for each in call.keywords}
    if part is ABSENT or not _may_be_activation(part, dotted(call.func)[-1]):
        return None
    if not options:
        return part
    is_plain = None not in options and all(isinstance(value, str | bool) for value in options.values())
    return functools.partial(part, **options) if is_plain and isinstance(part, _FUNCTIONS) else None


def _as_value(method: Method, call: ast.Call) -> ast.expr:
    """An expression for the activation itself."""
    return method.helper(functools.partial, call.func, keywords=call.keywords) if call.keywords else call.func


def _fuse_activations(method: Method, left: list[str]) -> list[Site]:
    sites = []
    for call in method.calls():
        if call not in method.parents or (activation := _activation_of(method, call)) is None:
            continue
        if not method.is_reached(call):
            continue
        try:
            sites.append(_fuse_gate(method, call, activation) or _fuse_product(method, call, activation))
        except Unrecognised as reason:
            is_block = _has_products(method.module) or _multiplication(method, call)
            if is_block and _is_named_so(activation, dotted(call.func)[-1]):
                left.append(str(reason))
    return sites


def _multiplication(method: Method, call: ast.Call) -> tuple[ast.BinOp, bool] | None:
    """The product of the call's result with another tensor, and whether that result is its left operand."""
    read, between = method.reader(call) or (None, [])
    times = None if read is None else method.parents[read]
    if not (isinstance(times, ast.BinOp) and isinstance(times.op, ast.Mult)):
        return None
    other = times.right if times.left is read else times.left
    # The activation will run later than it did, so nothing in between may get at its input.
    (gate,) = call.args
    shared = set() if isinstance(gate, ast.Call) else {each.id for each in ast.walk(gate) if isinstance(each, ast.Name)}
    calls = [each for node in (*between, other) for each in ast.walk(node) if isinstance(each, ast.Call)]
    stores = [target for each in between for target in each.targets if not dotted(target)]  # type: ignore[attr-defined]
    if stores or shared & {getattr(each, "id", None) for node in calls for each in ast.walk(node)} - {method.self_name}:
        return None
    return (times, times.left is read) if method.value(other) is ABSENT else None


def _way_to_product(method: Method, node: ast.expr) -> tuple[list[ast.Call], ast.Call] | None:
    """The calls of dropouts that the node's value passes through, and that of the product."""
    dropouts: list[ast.Call] = []
    while (call := method.call_on(node)) is not None:
        if _is_product(method.value(call.func)) and method.path(call.func):
            return (dropouts, call) if len(call.args) == 1 and not call.keywords else None
        if not _dropout(method, call):
            break
        dropouts.append(node := call)
    return None


def _dropout(method: Method, call: ast.Call) -> ast.expr | None:
    """As `steps.drops` takes it."""
    part = method.value(call.func)
    if isinstance(part, _DROPOUTS) and len(call.args) == 1:
        return call.func
    given = dict(zip(("p", "training"), call.args[1:], strict=False)) | {each.arg: each.value for each in call.keywords}
    is_plain = given.keys() == {"p", "training"} and all(method.value(each) is not ABSENT for each in given.values())
    if part is functional.dropout and is_plain and len(call.args) < 4:
        return ast.Tuple([given["p"], given["training"]], ast.Load())
    return None


def _end_in_product(method: Method, way: Any, step: Any, part: Any, activation: ast.expr | None) -> tuple[str, Any]:
    """Has the step do the product. Returns the product's path, and what keeps it from being fused now.

    Without `activation`, the value that comes is a pair of the activation and its input.
    """
    calls, product = way
    dropouts: list[Any] = [_dropout(method, call) for call in calls]
    for call in calls:
        method.replace(call, call.args[0])
    inputs = [ast.Starred(product.args[0], ast.Load())] if activation is None else [activation, product.args[0]]
    method.replace(product, method.helper(step, *inputs, product.func, *dropouts))
    values = [tuple(map(method.value, d.elts)) if isinstance(d, ast.Tuple) else method.value(d) for d in dropouts]
    return str(method.path(product.func)), _product_obstacle(part, method.value(product.func), values)


def _fuse_gate(method: Method, call: ast.Call, part: Any) -> Site | None:
    if (found := _multiplication(method, call)) is None:
        return None
    times, gate_is_first = found
    step, way = steps.gated(_recognise(part, steps.GATED_FORMS), gate_is_first), _way_to_product(method, times)
    own_path = method.path(call.func) if isinstance(part, nn.Module) else None
    method.replace(call, call.args[0])
    operands = ast.Tuple([times.left, times.right], ast.Load())
    if way is None:
        method.replace(times, method.helper(step, _as_value(method, call), operands))
        return Site(own_path or "", "gated_activation", _hooks(part))
    method.replace(times, operands)
    path, obstacle = _end_in_product(method, way, step, part, _as_value(method, call))
    return Site(path, "gated_matmul", obstacle, Site(own_path or path, "gated_activation", _hooks(part)))


def _fuse_product(method: Method, call: ast.Call, part: Any) -> Site:
    if (way := _way_to_product(method, call)) is None:
        _recognise(part, (*steps.GATED_FORMS, *steps.APPROXIMATIONS))  # which may have the plainer reason
        raise Unrecognised(f"the result of its {_name(part)} does not go straight into a gate or a product")
    step = steps.product(_recognise(part, steps.APPROXIMATIONS))
    method.replace(call, call.args[0])
    path, obstacle = _end_in_product(method, way, step, part, _as_value(method, call))
    return Site(path, "gelu_matmul", obstacle)


def _forward_of(method: Method, call: ast.Call | None) -> Method | None:
    """Of the part that is called, if a step can call it in the same way."""
    if call is None or call.keywords or not method.path(call.func):
        return None
    part = method.value(call.func)
    if not isinstance(part, nn.Module) or not part._modules:
        return None
    forward = code.methods(stock_class(part)).get("forward")
    # A decorator would see a pair where it expects a tensor.
    return Method.read(forward, part) if forward and code.inner(forward) is forward else None


def _fuse_halves(method: Method, left: list[str]) -> list[Site]:
    """As in BERT, one part ends with the activation, and the next begins with the product."""
    sites = []
    for call in method.calls():
        following = method.call_on(call) if call in method.parents else None
        if following is None or not method.is_reached(call):
            continue
        if not ((second := _forward_of(method, following)) and (first := _forward_of(method, call))):
            continue
        last, part = _last_activation(first)
        if last is None or len(second.tree.args.args) < 2:
            continue
        # As if the second began with `x = x`, which shows where x goes.
        name = second.tree.args.args[1].arg
        entry = second.begin_with(f"{name} = {name}")
        if (way := _way_to_product(second, entry)) is None:
            continue
        try:
            step = steps.product(_recognise(part, steps.APPROXIMATIONS))
            first.replace(last, ast.Tuple([_as_value(first, last), last.args[0]], ast.Load()))
            path, obstacle = _end_in_product(second, way, step, part, None)
            _fuse_sums(second)
            halves = [
                half(each.function, each.rewritten())
                for half, each in ((steps.first_half, first), (steps.second_half, second))
            ]
        except Unrecognised as reason:
            left.append(str(reason))
            continue
        obstacle = _hooks(first.module, second.module) or obstacle
        sites.append(Site(f"{method.path(following.func)}.{path}", "gelu_matmul", obstacle))
        for half, each in zip(halves, (call, following), strict=True):
            method.replace(each, method.helper(half, each.func, *each.args))
    return sites


def _last_activation(method: Method) -> tuple[Any, Any]:
    """The call of an activation whose result is all that the method ever returns, and that activation."""
    returns = [node for node in ast.walk(method.tree) if isinstance(node, ast.Return)]
    if returns == method.tree.body[-1:]:
        for call in method.calls():
            part = _activation_of(method, call)
            if part is not None and method.reader(call) == (returns[0].value, []):
                return call, part
    return None, None


def _fuse_sums(method: Method) -> list[Site]:
    """norm(a + b), in a block that has one norm. To rewrite a whole layer for its sums would gain too little."""
    norms, sites = [part for part in method.module.children() if type(part) in layers.PLAIN_NORMS], []
    for call in method.calls() if len(norms) == 1 else ():
        total = call.args[0] if len(call.args) == 1 and not call.keywords else None
        if not (isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add) and method.is_reached(call)):
            continue
        are_tensors = method.value(total.left) is method.value(total.right) is ABSENT
        if are_tensors and method.value(call.func) is norms[0] and (path := method.path(call.func)):
            method.replace(call, method.helper(steps.add_norm, call.func, total.left, total.right))
            if not steps.is_hooked(norms[0]) and layers.is_unchanged(norms[0]):  # or it is reported as itself
                sites.append(Site(path, "add_layer_norm" if isinstance(norms[0], nn.LayerNorm) else "add_rms_norm"))
    return sites
