"""Where the pack's own files are."""

from pathlib import Path

PACKAGE = Path(__file__).parent

# A wheel carries impl/ and op_info/ inside the package; a checkout has them beside it.
_ROOT = PACKAGE if (PACKAGE / "impl").is_dir() else PACKAGE.parent
IMPL = _ROOT / "impl"
OP_INFO = _ROOT / "op_info"
