"""Where the pack's own files are."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parents[1]

# A wheel carries impl/ and op_info/ inside the package; a checkout has them beside it.
_ROOT = PACKAGE if (PACKAGE / "impl").is_dir() else PACKAGE.parent
IMPL = _ROOT / "impl"
OP_INFO = _ROOT / "op_info"

_spec = importlib.util.spec_from_file_location("tbe_ops.impl", IMPL / "__init__.py")
assert _spec is not None
sys.modules.setdefault(_spec.name, importlib.util.module_from_spec(_spec))  # an ordinary import would not look there


def import_impl(name: str) -> ModuleType:
    """A module of impl/, such as "common.shapes". One that imports `tbe` needs the stand-in: see `load_impl`."""
    return importlib.import_module(f"tbe_ops.impl.{name}")
