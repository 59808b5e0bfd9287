"""impl/, and the files that msopst is given, must load in a CANN install: Python 3.8, and none of this package."""

import ast
import inspect
import sys

import pytest
import vermin

from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.core.locations import IMPL, PACKAGE
from tbe_ops.emulator import emulate, load_impl

IMPL_FILES = sorted(IMPL.rglob("*.py"))
SHIPPED_FILES = [PACKAGE / "deploy/golden.py", PACKAGE / "core/storage.py", *sorted(PACKAGE.glob("*/*/reference.py"))]


def label(path):
    return f"{path.parent.name}/{path.name}"


def foreign_imports(source, depth):
    """`depth` is 1 for a file at the top of impl/, and 2 for one in a subfolder."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not 1 <= node.level <= depth:
            modules.add("." * node.level + (node.module or ""))
    return {module for module in modules if module.split(".")[0] not in {*sys.stdlib_module_names, "tbe"}}


def python_needed(source):
    tree = ast.parse(source, feature_version=(3, 8))
    for node in ast.walk(tree):
        if "from __future__ import annotations" in source:  # never evaluated, but vermin would count their unions
            node.annotation = node.returns = ast.Name("object")
        if getattr(node, "attr", None) in ("removeprefix", "removesuffix"):  # vermin knows them only on a literal
            node.value = ast.Constant("")
    config = vermin.Config()
    config.set_eval_annotations(True)
    config.enable_feature("union-types")
    return max(version or (0, 0) for version in vermin.detect(ast.unparse(tree), config))


@pytest.mark.parametrize("path", IMPL_FILES, ids=label)
def test_imports_only_tbe_the_standard_library_and_the_rest_of_impl(path):
    assert not foreign_imports(path.read_text(encoding="utf-8"), len(path.relative_to(IMPL).parts))


@pytest.mark.parametrize("path", [*IMPL_FILES, *SHIPPED_FILES], ids=label)
def test_runs_on_python_3_8(path):
    assert python_needed(path.read_text(encoding="utf-8")) <= (3, 8)


@pytest.mark.parametrize("source", ["import numpy", "from impl.util import a", "from ...errors import a", "import te"])
def test_a_foreign_import_is_noticed(source):
    assert foreign_imports(source, depth=2)


@pytest.mark.parametrize(
    "source",
    ["A = list[int]", "def f(a: int | None): ...", "zip(a, strict=True)", "a.removeprefix(b)", "import graphlib"],
)
def test_newer_python_is_noticed(source):
    assert python_needed(source) > (3, 8)


@pytest.mark.parametrize("declaration", packaged_declarations().values(), ids=lambda declaration: declaration.stem)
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
