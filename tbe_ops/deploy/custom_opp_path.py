"""ASCEND_CUSTOM_OPP_PATH, the list of vendor folders that CANN loads ahead of the installed ones."""

import os
import re
from pathlib import Path

from tbe_ops.deploy.toolkit import VENDOR

CUSTOM_PATH = "ASCEND_CUSTOM_OPP_PATH"


def entries() -> list[str]:
    """The variable's folders, as they were typed."""
    return [entry for entry in os.environ.get(CUSTOM_PATH, "").split(":") if entry]


def refusal(path: str | Path) -> str | None:
    """Why CANN could not use our package through this entry, which ends in `tbe_ops`. None if it could.

    Only the text is judged. The files named are those of Huawei's graph engine, 8.5.
    """
    text = str(path)
    if ":" in text:
        return "it has a colon, which separates the entries"
    # The path becomes part of a Python module's name: IsOpParameterValid, in fusion_common.cc.
    if odd := re.search(r"[^A-Za-z0-9_./-]", text):
        return f"it has {odd[0]!r}, and CANN takes only ASCII letters, digits and _-./"
    if not text.startswith("/"):
        return "it is not an absolute path"
    for part in ("..", "//", "built-in"):  # by the last, opp_so_manager.cc tells CANN's own operators
        if part in text:
            return f"it has {part!r}, which CANN does not take in a vendor's path"
    if text.removesuffix("/").rpartition("/")[2] != VENDOR:  # configuration.cc looks for <last name>_impl
        return f"it does not end in /{VENDOR}, and CANN finds the operators by that name"
    return None
