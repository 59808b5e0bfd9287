"""Functions that are written at run time. The graph compiler logs an error for any whose source is not a file."""

import atexit
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tbe_ops.core import signatures

_FOLDER = Path(tempfile.mkdtemp(prefix="tbe-ops-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)


def define(name: str, source: str, module: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    _FOLDER.mkdir(mode=0o700, exist_ok=True)  # a forked process may have removed it as it ended
    return signatures.define(name, source, module, names, _FOLDER / f"{name}_{uuid.uuid4().hex}.py")
