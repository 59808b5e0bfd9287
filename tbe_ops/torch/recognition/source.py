"""A method as a syntax tree: where each value goes, and a copy of the method with some expressions replaced."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any

from torch import nn

from tbe_ops.core.bytecode import meaning
from tbe_ops.torch.recognition import code, transcript
from tbe_ops.torch.recognition.probing import ABSENT

_ALWAYS_EVALUATED = (ast.Call, ast.BinOp, ast.Tuple, ast.Attribute, ast.Subscript, ast.keyword)


def dotted(node: ast.AST) -> list[str]:
    """["self", "mlp", "act"] for `self.mlp.act`, and [] for what is no such name."""
    if isinstance(node, ast.Attribute):
        return [*owner, node.attr] if (owner := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _attribute(owner: Any, name: str) -> Any:
    """A module's property is not run, since it may raise or keep its result."""
    is_computed = isinstance(getattr(type(owner), name, None), property | functools.cached_property)
    return ABSENT if is_computed and isinstance(owner, nn.Module) else getattr(owner, name, ABSENT)


def _mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]


def _reads(node: ast.AST, name: str) -> list[ast.Name]:
    """`x += 1` reads x too."""
    updated = [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
    return [each for each in _mentions(node, name) if not isinstance(each.ctx, ast.Store) or each in updated]


def _assigned(statement: ast.AST) -> str | None:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return getattr(statement.targets[0], "id", None)
    return None


def _compiled(tree: ast.FunctionDef, like: CodeType, free: tuple[str, ...] = ()) -> CodeType:
    module: Any = ast.parse(f"def scope({', '.join((*like.co_freevars, *free))}): pass")
    module.body[0].body = [tree]
    found = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    for name in ("scope", tree.name):
        found = next(each for each in found.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return found


def _parsed(text: str) -> ast.FunctionDef:
    tree = next(each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef))
    tree.decorator_list = []
    return tree


@functools.cache
def _code_of(text: str, like: CodeType) -> CodeType:
    return _compiled(_parsed(text), like)


@functools.cache
def _text(function: Any) -> str | None:
    """The file may be gone, or have changed since it was imported."""
    try:
        lines, first = inspect.getsourcelines(function)
        text = "\n" * (first - 2) + ("if 1:\n" if lines[0][0].isspace() else "\n") + "".join(lines)
        if meaning(_code_of(text, function.__code__)) == meaning(function.__code__):
            return text
    except (OSError, SyntaxError, StopIteration):
        pass
    return transcript.of(function)


_COPIES: dict[Any, code.Function] = {}


class Method:
    """Names in it mean what they do for `module`."""

    def __init__(self, function: code.Function, module: nn.Module, text: str) -> None:
        self.function, self.module, self.tree = function, module, _parsed(text)
        self.helpers: dict[str, Any] = {}
        self._inner = code.inner(function)
        self._code = _code_of(text, self._inner.__code__)
        self.self_name = self._code.co_varnames[0]
        self._link()

    @classmethod
    def read(cls, function: code.Function, module: nn.Module) -> "Method | None":
        text = _text(code.inner(function)) if code.inner(function).__code__.co_argcount else None
        return None if text is None else cls(function, module, text)

    def _link(self) -> None:
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    def path(self, node: ast.AST) -> str | None:
        """Of an attribute below the module."""
        names = dotted(node)
        return ".".join(names[1:]) if names[:1] == [self.self_name] else None

    def value(self, node: ast.AST) -> Any:
        """Of a constant, an attribute or a global; otherwise ABSENT."""
        if isinstance(node, ast.Constant):
            return node.value
        first, *rest = dotted(node) or [""]
        if first == self.self_name:
            value = self.module
        elif first in (*self._code.co_varnames, *self._code.co_cellvars, *self._code.co_freevars):
            return ABSENT
        else:
            value = self._inner.__globals__.get(first, ABSENT)
        return functools.reduce(_attribute, rest, value)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def is_reached(self, node: ast.AST) -> bool:
        """False in a branch that the module's configuration rules out."""
        for branch in self._ancestors(node):
            if isinstance(branch, ast.If) and node is not branch.test:
                truth = self._truth(branch.test)
                if truth is not None and truth != (node in branch.body):
                    return False
            node = branch
        return True

    def _truth(self, test: ast.expr) -> bool | None:
        if isinstance(test, ast.BoolOp):
            truths, decisive = [self._truth(each) for each in test.values], isinstance(test.op, ast.Or)
            return decisive if decisive in truths else None if None in truths else not decisive
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (truth := self._truth(test.operand)) is None else not truth
        operands = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
        is_plain = all(isinstance(self.value(each), int | float | str | nn.Module | None) for each in operands)
        if not is_plain or "training" in map(self.path, operands):
            return None
        try:
            return bool(eval(ast.unparse(test), dict(self._inner.__globals__), {self.self_name: self.module}))
        except TypeError:
            return None

    def reader(self, node: ast.expr) -> tuple[ast.expr, list[ast.stmt]] | None:
        """The only expression that stands for this one's value, and the plain assignments that come before it.

        That is the node itself, unless it is assigned to a variable.
        """
        statement: Any = self.parents[node]
        name = _assigned(statement)
        if name is None:
            return node, []
        if name not in self._code.co_varnames or name in self._code.co_cellvars or "locals" in self._code.co_names:
            return None
        owner = self.parents[statement]
        block = next(value for _, value in ast.iter_fields(owner) if isinstance(value, list) and statement in value)
        later, reads, is_dead, jumps = block[block.index(statement) + 1 :], [], False, False
        for each in later:
            reads += _reads(each, name)
            jumps = jumps or any(isinstance(below, ast.Break | ast.Continue) for below in ast.walk(each))
            if is_dead := _assigned(each) == name or isinstance(each, ast.Return):
                break
        is_dead = is_dead and not jumps and not any(isinstance(each, ast.Try) for each in self._ancestors(statement))
        if len(reads) != 1 or not (is_dead or owner is self.tree or _reads(self.tree, name) == reads):
            return None
        using = next(each for each in self._ancestors(reads[0]) if not isinstance(each, _ALWAYS_EVALUATED))
        if using not in later or not isinstance(using, ast.Assign | ast.Return):
            return None
        between = later[: later.index(using)]
        is_plain = all(isinstance(each, ast.Assign) and not _mentions(each, name) for each in between)
        return (reads[0], between) if is_plain else None

    def call_on(self, node: ast.expr) -> ast.Call | None:
        """The call that comes next, and takes the node's value as its first argument."""
        read, between = self.reader(node) or (None, None)
        call = None if read is None or between else self.parents[read]
        return call if isinstance(call, ast.Call) and call.args[:1] == [read] and dotted(call.func) else None

    def replace(self, old: ast.expr, new: ast.expr) -> None:
        parent = self.parents[old]
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, new)
            elif isinstance(value, list) and old in value:
                value[value.index(old)] = new
        if not hasattr(new, "lineno"):
            ast.copy_location(new, old)
        self._link()

    def begin_with(self, assignment: str) -> ast.expr:
        """Returns the value that is assigned."""
        statement: Any = ast.increment_lineno(ast.parse(assignment), self.tree.lineno - 1).body[0]
        self.tree.body.insert(int(ast.get_docstring(self.tree) is not None), statement)
        self._link()
        return statement.value

    def helper(self, function: Any, *arguments: ast.expr, keywords: Any = ()) -> ast.Call:
        """A call of one of our functions, which the copy will hold in its closure."""
        name = f"_fused_{len(self.helpers)}"
        self.helpers[name] = function
        return ast.Call(ast.Name(name, ast.Load()), list(arguments), list(keywords))

    def rewritten(self) -> code.Function:
        """It shares the original's globals, and its lines in a traceback."""
        key = self.function, ast.dump(self.tree), *self.helpers.values()
        if key not in _COPIES:
            cells = {name: CellType(value) for name, value in self.helpers.items()}
            copy = code.copy_of(self._inner, code=_compiled(self.tree, self._code, tuple(cells)), cells=cells)
            _COPIES[key] = code.with_inner(self.function, copy)
        return _COPIES[key]
