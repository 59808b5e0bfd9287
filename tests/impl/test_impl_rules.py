"""impl/ must load in a CANN install, which has its own Python 3.8 and none of this package."""

import ast
import inspect
import sys

import pytest

from tbe_ops.core.declarations import declarations
from tbe_ops.core.locations import IMPL
from tbe_ops.emulator import emulate, load_impl

NEWER_MODULES = {"graphlib", "tomllib", "zoneinfo"}
NEWER_NAMES = {"cache", "pairwise", "lcm", "removeprefix", "removesuffix", "bit_count", "TypeAlias", "Self"}
NEWER_GENERICS = {"list", "dict", "tuple", "set", "frozenset", "type"}

each_file = pytest.mark.parametrize("path", sorted(IMPL.rglob("*.py")), ids=lambda path: path.name)


def foreign_imports(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            modules.add("." * node.level + (node.module or ""))
    allowed = sys.stdlib_module_names - NEWER_MODULES | {"tbe"}
    return {module for module in modules if module.split(".")[0] not in allowed}


def newer_python(source):
    """The code that Python 3.8 would parse but fail to run."""
    tree = ast.parse(source, feature_version=(3, 8))
    if "from __future__ import annotations" in source:
        for node in ast.walk(tree):
            node.annotation = node.returns = None  # never evaluated

    def is_newer(node):
        match node:
            case ast.Subscript(value=ast.Name(id=name)):
                return name in NEWER_GENERICS
            case ast.Attribute(attr=name) | ast.alias(name=name):
                return name in NEWER_NAMES
            case ast.Call(func=ast.Name(id="zip")):
                return bool(node.keywords)
            case ast.BinOp(op=ast.BitOr(), right=ast.Constant(value=None) | ast.Dict()):
                return True
            case ast.Call(func=ast.Name(id="isinstance"), args=[_, ast.BinOp()]):
                return True
        return False

    return [ast.unparse(node) for node in ast.walk(tree) if is_newer(node)]


@each_file
def test_imports_only_tbe_the_standard_library_and_siblings(path):
    assert not foreign_imports(path.read_text(encoding="utf-8"))


@each_file
def test_runs_on_python_3_8(path):
    assert not newer_python(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("source", ["import numpy", "from impl.util import a", "from ..errors import a", "import te"])
def test_a_foreign_import_is_noticed(source):
    assert foreign_imports(source)


@pytest.mark.parametrize(
    "source",
    ["A = list[int]", "def f(a: int | None): ...", "zip(a, strict=True)", "a.removeprefix(b)", "isinstance(a, b | c)"],
)
def test_newer_python_is_noticed(source):
    assert newer_python(source)


@pytest.mark.parametrize("declaration", declarations().values(), ids=lambda declaration: declaration.stem)
def test_the_compute_is_registered_unfused_and_takes_what_op_info_lists(declaration):
    with emulate():
        from tbe.common.register import get_op_compute

        load_impl(declaration.stem)
        compute = get_op_compute(declaration.op_type)
    assert not compute.if_support_fusion()
    names = list(inspect.signature(compute.get_func()).parameters)
    assert names[: len(declaration.inputs)] == [tensor.name for tensor in declaration.inputs]
    assert names[len(declaration.tensors) :] == [
        *(item.name for item in declaration.attributes),
        "kernel_name",
    ]
