"""An activation, gated or not, whose result goes straight into a dense cell.

The pattern is read from the source of `construct`, and the activation is known by its values.
"""

import ast
import copy
import functools
import inspect
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, mint, nn

from tbe_ops.core.binding import Layout
from tbe_ops.core.bytecode import meaning
from tbe_ops.mindspore import functions, guards, nodes, operands
from tbe_ops.mindspore.recognition.findings import Findings, Unrecognised
from tbe_ops.operators.products.reference import activate

_DENSE = nn.Dense, mint.nn.Linear
_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh", "gelu_sigmoid": "sigmoid"}
_GATES = "silu", "gelu", "gelu_tanh"
_SAMPLES = np.concatenate([np.linspace(-8, 8, 60), [-1e4, -100, 100, 1e4]]).astype("float32").reshape(2, 2, 16)
_SIGNS = "gelu", "silu", "swish"


@dataclass(frozen=True)
class Product:
    path: str  # of the dense cell
    activation: str
    is_gated: bool
    source: str | None  # the attribute that holds the activation, unless that is a global
    kind: Any  # what it held: the class of a cell or a primitive, or a function
    settings: tuple[tuple[str, Any], ...]

    @property
    def operator(self) -> str:
        return "gated_matmul" if self.is_gated else "gelu_matmul"

    @property
    def options(self) -> dict[str, Any]:
        form = {"activation": self.activation} if self.is_gated else {"approximate": _APPROXIMATE[self.activation]}
        return form | {"transpose_w": True}

    def obstacle(self, cell: nn.Cell, layouts: Sequence[Layout] | None) -> str | None:
        dense: Any = getattr(cell, self.path, None)
        narrowed = guards.float_type(cell)
        if type(dense) not in _DENSE or not guards.is_plain(dense) or guards.float_type(dense) != narrowed:
            return f"{self.path} is hooked, wrapped or cast on its own"
        if getattr(dense, "activation_flag", False):
            return f"{self.path} has an activation of its own"
        if self.source:
            held = getattr(cell, self.source, None)
            if _kind(held) is not self.kind or not guards.still_has(held, self.settings):
                return f"{self.source} has been changed"
            if isinstance(held, nn.Cell) and not (guards.is_plain(held) and guards.float_type(held) == narrowed):
                return f"{self.source} is hooked, wrapped or cast on its own"
        weights = [guards.layout_of(each) for each in (dense.weight, dense.bias)]
        weights = [each and Layout(narrowed or each.dtype, each.shape) for each in weights]
        w: Any = weights[0]
        layouts = layouts or [Layout(w.dtype, (1, w.shape[1]))] * (1 + self.is_gated)
        if any(each and each.dtype != w.dtype for each in (*layouts, *weights)):
            return "its dtypes are mixed"
        shape = layouts[0].shape
        if len(shape) < 2 or shape[-1] != w.shape[1] or layouts[-1].shape != shape:
            return "it is not confirmed for this shape"
        return nodes.refusal(self.operator, [*layouts, *weights], **self.options)


def _kind(held: Any) -> Any:
    return held if inspect.isroutine(held) else type(held)


def _activation(held: Any, is_gated: bool) -> str | None:
    """The name of what a callable computes, if it is an activation of MindSpore's own that the operator has."""
    kind = _kind(held)
    name = getattr(kind, "__name__", "").lower()
    if not (getattr(kind, "__module__", "") or "").startswith("mindspore.") or not any(s in name for s in _SIGNS):
        return None
    try:
        values = (held.construct if isinstance(held, nn.Cell) else held)(Tensor(_SAMPLES)).asnumpy()
    except (RuntimeError, TypeError, ValueError):
        raise Unrecognised(f"{kind.__name__} does not run on a small input here") from None
    for form in _GATES if is_gated else _APPROXIMATE:
        if values.shape == _SAMPLES.shape and np.allclose(values, activate(_SAMPLES.astype("f8"), form), 1e-5, 1e-5):
            return form
    return None


def _site(cell: nn.Cell, dense: str, held: Any, source: str | None, is_gated: bool) -> Product | None:
    if not isinstance(getattr(cell, dense, None), _DENSE) or not (activation := _activation(held, is_gated)):
        return None
    settings = guards.settings(held) if isinstance(held, nn.Cell) else ()
    return Product(dense, activation, is_gated, source, _kind(held), settings)


def _fused(site: Product, index: int, inputs: str, dense: str, stock: str) -> str:
    """An expression in `inputs`, which are variables."""
    first = inputs.split(",")[0]
    weights = f"_tbe_in_dtype({dense}.weight, {first}.dtype), _tbe_suited({dense}.bias, {first})"
    options = ", ".join(f"{name}={value!r}" for name, value in site.options.items())
    return f"_tbe_{site.operator}({inputs}, {weights}, {options}) if self._tbe_guard({index}, {inputs}) else {stock}"


def find(cell: nn.Cell, found: Findings) -> None:
    found.names = {f"_tbe_{name}": functions.FUNCTIONS[name] for name in ("gelu_matmul", "gated_matmul")}
    found.names |= {"_tbe_in_dtype": operands.in_dtype, "_tbe_suited": operands.suited}
    if type(cell).construct is nn.SequentialCell.construct:
        _in_a_sequence(cell, found)
    elif any(isinstance(child, _DENSE) for child in cell.cells()):
        _in_source(cell, found)


@dataclass(frozen=True)
class _Members:
    """A sequence's new `construct` holds only while it has the members for which that was written."""

    names: tuple[str, ...]
    operator: str = ""
    path: str = ""

    def obstacle(self, cell: nn.Cell, layouts: Sequence[Layout] | None) -> str | None:
        is_same = tuple(cell._cells) == self.names and [*cell._cells.values()] == cell.cell_list
        return None if is_same else "its members have been changed"


def _in_a_sequence(cell: nn.SequentialCell, found: Findings) -> None:
    names, members = tuple(cell._cells), cell.cell_list
    steps = [f"self.cell_list[{place}](input_data)" for place in range(len(members))]
    for place in range(1, min(len(names), len(members))):
        if site := _site(cell, names[place], members[place - 1], names[place - 1], False):
            dense = f"self.cell_list[{place}]"
            steps[place - 1 : place + 1] = (
                "",
                _fused(site, len(found.sites), "input_data", dense, f"{dense}({steps[place - 1]})"),
            )
            found.sites.append(site)
    if found.sites:
        found.source = f"""def construct(self, input_data):
    if not self._tbe_guard({len(found.sites)}):
        return self._tbe_stock(input_data)
{"".join(f"    input_data = {step}{chr(10)}" for step in steps if step)}    return input_data
"""
        found.sites.append(_Members(names))


def _in_source(cell: nn.Cell, found: Findings) -> None:
    construct = type(cell).construct
    names = [*construct.__code__.co_names, *(getattr(_kind(held), "__name__", "") for held in cell.cells())]
    try:
        is_in_module = getattr(sys.modules.get(construct.__module__), "__dict__", None) is construct.__globals__
        if construct.__code__.co_freevars or hasattr(construct, "__wrapped__") or not is_in_module:
            raise OSError
        function = _parsed(construct)
    except (OSError, SyntaxError):
        reason = "its construct is decorated, is a closure, calls super(), or has no source that is current"
    else:
        reason = "no activation that the operators have goes straight into a dense cell"
        if construct.__code__.co_varnames[0] == "self" and not any("__" in name for name in names):
            _Rewriter(cell, function, found).rewrite()
    if not found.sites and any(sign in name.lower() for name in names for sign in _SIGNS):
        raise Unrecognised(reason)


def _parsed(construct: Any) -> ast.FunctionDef:
    text = inspect.getsource(construct)
    module = ast.parse("if 1:\n" * text[0].isspace() + text)  # `dedent` would change a string of several lines
    compiled = compile(module, "", "exec", dont_inherit=True).co_consts
    if meaning(construct.__code__) not in [meaning(each) for each in compiled if inspect.iscode(each)]:
        raise OSError
    function = next((each for each in ast.walk(module) if isinstance(each, ast.FunctionDef)), None)
    if function is None:
        raise OSError
    return function


class _Rewriter:
    """Puts a guarded call of the operator in the place of `self.dense(act(x))` and of `self.dense(act(x) * up)`."""

    def __init__(self, cell: nn.Cell, function: ast.FunctionDef, found: Findings) -> None:
        self.cell, self.function, self.found, self.construct = cell, function, found, type(cell).construct

    def rewrite(self) -> None:
        body: list[ast.stmt] = []
        for statement in self.function.body:
            body.append(statement)
            for count in (1, 2, 3):  # the product, the gating and the activation may each have a line
                joined = self._joined(body[-count:]) if count <= len(body) else None
                if joined and (fused := self._statements(joined)):
                    body[-count:] = fused
                    break
        arguments = self.function.args
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        if self.found.sites and all(
            isinstance(n, ast.Constant | None) for n in arguments.defaults + arguments.kw_defaults
        ):
            lines = textwrap.indent("\n".join(ast.unparse(ast.fix_missing_locations(each)) for each in body), "    ")
            self.found.module = self.construct.__module__
            self.found.source = f"def construct({ast.unparse(arguments)}):\n{lines}\n"
        else:
            self.found.sites.clear()

    def _joined(self, statements: list[ast.stmt]) -> Any:
        """The last statement, with the values of those before it in the place of their variables."""
        *earlier, last = statements
        if not isinstance(last, ast.Assign | ast.Return):
            return None
        joined: Any = copy.deepcopy(last)
        for statement in reversed(earlier):
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    pass
                case _:
                    return None
            uses = [node for node in ast.walk(joined.value or last) if isinstance(node, ast.Name) and node.id == name]
            if len(uses) != 1 or self._is_read_after(name, last):
                return None
            for parent in list(ast.walk(joined)):
                for field, child in ast.iter_fields(parent):
                    if child is uses[0]:
                        setattr(parent, field, copy.deepcopy(value))
                    elif isinstance(child, list) and uses[0] in child:
                        child[child.index(uses[0])] = copy.deepcopy(value)
        return joined

    def _is_read_after(self, name: str, last: ast.stmt) -> bool:
        if isinstance(last, ast.Assign) and [ast.unparse(target) for target in last.targets] == [name]:
            return False
        later = self.function.body[self.function.body.index(last) + 1 :]
        return any(isinstance(node, ast.Name) and node.id == name for each in later for node in ast.walk(each))

    def _statements(self, statement: Any) -> list[ast.stmt] | None:
        """Only the call that a statement evaluates first is moved in front of it, so that the order is kept."""
        holder, call = statement, statement.value
        while not (found := self._match(call)):
            match call:
                case ast.Call(func=ast.Attribute(value=ast.Name()) | ast.Name(), args=[first, *_]):
                    holder, call = call, first
                case ast.BinOp(left=ast.Name(), right=first) | ast.BinOp(left=first):
                    holder, call = call, first
                case _:
                    return None
        site, stock, inputs = found
        lines = [f"{name} = {ast.unparse(value)}" for name, value in inputs.items()]
        fused = _fused(site, len(self.found.sites), ", ".join(sorted(inputs)), f"self.{site.path}", stock)
        self.found.sites.append(site)
        result = ast.Name(f"_tbe_y{len(self.found.sites)}", ast.Load())
        if isinstance(holder, ast.Call):
            holder.args[0] = result
        else:
            setattr(holder, next(field for field, child in ast.iter_fields(holder) if child is call), result)
        return [*ast.parse("\n".join([*lines, f"{result.id} = {fused}"])).body, statement]

    def _match(self, call: Any) -> tuple[Product, str, dict[str, ast.expr]] | None:
        """The site, its stock expression, and the values of that one's variables in their order."""
        match call:
            case ast.Call(ast.Attribute(ast.Name("self"), dense), [left], []):
                pass
            case _:
                return None
        choices: list[tuple[Any, Any]] = [(left, None)]
        if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult):
            choices = [(left.left, left.right), (left.right, left.left)]
        for activated, up in choices:
            if not (isinstance(activated, ast.Call) and len(activated.args) == 1) or isinstance(up, ast.Constant):
                continue
            held, source = self._resolve(activated)
            if held is not None and (site := _site(self.cell, dense, held, source, up is not None)):
                keywords = "".join(f", {ast.unparse(each)}" for each in activated.keywords)
                stock = f"{ast.unparse(activated.func)}(_tbe_a{keywords})" + " * _tbe_b" * (up is not None)
                inputs = [("_tbe_a", activated.args[0]), *[("_tbe_b", up)] * (up is not None)]
                return site, f"self.{dense}({stock})", dict(inputs[::-1] if up is getattr(left, "left", 0) else inputs)
        return None

    def _resolve(self, call: ast.Call) -> tuple[Any, str | None]:
        """What is called, and the attribute of the cell that holds it."""
        first, *rest = ast.unparse(call.func).split(".")
        if isinstance(call.args[0], ast.Starred):
            return None, None
        if first == "self":
            return (
                (getattr(self.cell, rest[0], None), rest[0]) if len(rest) == 1 and not call.keywords else (None, None)
            )
        if first in self.construct.__code__.co_varnames:
            return None, None
        held = functools.reduce(lambda at, name: getattr(at, name, None), rest, self.construct.__globals__.get(first))
        options = {each.arg: getattr(each.value, "value", None) for each in call.keywords if each.arg}
        if not options:
            return (None if call.keywords or isinstance(held, nn.Cell) else held), None
        if not inspect.isfunction(held) or not all(isinstance(each.value, ast.Constant) for each in call.keywords):
            return None, None
        return functools.wraps(held)(lambda x: held(x, **options)), None
