"""Shared code knows no operator by name."""

import ast
import re
from pathlib import Path

import pytest

import tbe_ops
from tbe_ops.operators.registry import operators

PACKAGE = Path(tbe_ops.__file__).parent
EXPORTS = ["__init__.py", "_moved.py", "torch/__init__.py", "tensorflow/__init__.py", "mindspore/__init__.py"]
LAYERS_AND_PATCHING = [
    "mindspore/mixed_precision.py",
    "*/layers.py",
    "*/patching.py",
    "torch/hugging_face.py",
    "torch/swap.py",
    "*/recognition/*.py",
]


def words(text):
    """`FusedGeluMatMul` gives fused, gelu, mat, mul. Punctuation stays, to part one name from the next."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\W", text)]


def named_operators(source):
    """Comments and docstrings may give examples."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    text = f" {' '.join(words(ast.unparse(tree)))} "
    return [name for name in operators() if re.search(f" {' ?'.join(name.replace('_', ''))} ", text)]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("kind == 'FusedGeluMatMul'", ["gelu_matmul"]),
        ("from a.rope import b", ["rope"]),
        ("RMSNorm()", ["rms_norm"]),
        ("('Gelu', 'MatMul')", []),
        ("'Such as rope.'\nproperty  # layer_norm", []),
    ],
)
def test_a_name_is_found_in_any_spelling(source, names):
    assert named_operators(source) == names


def test_only_exports_layers_and_patching_name_an_operator():
    folders = [f"operators/{operator.family}/*.py" for operator in operators().values()]
    allowed = {path for pattern in (*EXPORTS, *LAYERS_AND_PATCHING, *folders) for path in PACKAGE.glob(pattern)}
    shared = set(PACKAGE.rglob("*.py")) - allowed
    assert len(shared) > 100
    assert {str(path): names for path in shared if (names := named_operators(path.read_text("utf-8")))} == {}
