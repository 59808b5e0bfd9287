"""Reading the file of tuned tiles that `tbe-ops tune` wrote."""

from __future__ import annotations

import json
import os
from typing import Callable, Sequence, TypeVar

from tbe.common import platform

from ..common.errors import UnsupportedError

TUNING_VARIABLE = "TBE_OPS_TUNING"
TUNING_VERSION = 1

Tiles = TypeVar("Tiles")  # a NamedTuple of a kernel's choices


def tuned_tiles(key: str, default: Tiles, candidates: Callable[[], Sequence[Tiles]]) -> Tiles:
    """The entry `key` of the file that the environment names, or else `default`. It must be one of the candidates."""
    path = os.environ.get(TUNING_VARIABLE)
    if not path:
        return default
    try:
        with open(path, "rb") as file:  # so that json detects a BOM or UTF-16
            tuning = json.load(file)
        if tuning["version"] != TUNING_VERSION:
            raise ValueError(f"its version is {tuning['version']!r}, not {TUNING_VERSION}")
        if key not in tuning["tilings"]:
            return default
        tuned, fitting = type(default)(**tuning["tilings"][key]), candidates()
        if tuned not in fitting:
            raise ValueError(f"{tuned} does not fit {platform.get_soc_spec('FULL_SOC_VERSION')}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UnsupportedError(f"cannot use {path}, named by {TUNING_VARIABLE}: {cause}") from error
    return fitting[fitting.index(tuned)]
