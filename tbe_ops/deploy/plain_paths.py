"""Paths that CANN's tools take. They refuse spaces and most punctuation."""

import re
import tempfile
from pathlib import Path

from tbe_ops.core.errors import ToolchainError
from tbe_ops.deploy import custom_opp_path
from tbe_ops.deploy.toolkit import VENDOR

_ATC_PATH = re.compile(r"[\u4e00-\u9fa5A-Za-z0-9./_-]+")
ATC_PATH_RULE = "ATC takes only paths of letters, digits, Chinese characters and _-./"


def atc_reads(path: Path) -> bool:
    return bool(_ATC_PATH.fullmatch(str(path.resolve())))


def atc_writes(stem: Path) -> bool:
    """With open shapes, ATC puts the host's name before the first ".om" of the whole path."""
    return bool(_ATC_PATH.fullmatch(str(stem))) and ".om" not in str(stem)


def plain_temporary_folder() -> Path:
    """Where temporary files can go that atc, msopst and ASCEND_CUSTOM_OPP_PATH all accept."""
    for folder in (Path(name).resolve() for name in (tempfile.gettempdir(), "/tmp", "/var/tmp")):
        if folder.is_dir() and atc_writes(folder) and not custom_opp_path.refusal(folder / VENDOR):
            return folder
    raise ToolchainError("set TMPDIR to a folder whose path has only ASCII letters, digits and _-/, as CANN needs")
