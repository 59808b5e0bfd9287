"""The committed files that follow from the declarations. `python -m tbe_ops.deploy.generated` writes them again."""

import json
from pathlib import Path

from tbe_ops.core import signatures
from tbe_ops.core.declarations import Declaration, declarations, packaged_declarations
from tbe_ops.core.files import replacing
from tbe_ops.core.locations import OP_INFO, PACKAGE
from tbe_ops.deploy import op_info
from tbe_ops.operators.registry import HOST_PARAMETERS

_STUB_HEAD = (
    f"# Written by `python -m {__package__}.generated`.\nfrom collections.abc import Sequence\nfrom typing import Any\n"
)


def files() -> dict[Path, str]:
    found = {OP_INFO / f"{each.stem}.json": _op_info(each) for each in packaged_declarations().values()}
    stubs = [signatures.header(each, "Any", HOST_PARAMETERS) for each in declarations().values()]
    return found | {
        PACKAGE / "operators" / "functions.pyi": "\n".join([_STUB_HEAD, f"__all__ = {list(declarations())}\n", *stubs])
    }


def _op_info(declaration: Declaration) -> str:
    """With every combination that some chip or the CPU takes."""
    return json.dumps({declaration.op_type: op_info.entry(declaration, declaration.combinations())}, indent=2) + "\n"


if __name__ == "__main__":
    for path, text in files().items():
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
