"""Expected results for msopst, computed in float64. A case file names its function here as golden.py:<case>.

The vendor package has a copy beside each family's cases. It needs only NumPy, Python 3.8 and the files beside it.
"""

from __future__ import annotations

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any, Callable

import numpy as np

CASES_FILE = "golden.json"
REFERENCES_FOLDER = "references"  # beside the families' folders


def __getattr__(name: str) -> Callable[..., list[np.ndarray]]:
    if name.startswith("_") or name not in _cases():
        raise AttributeError(f"there is no case {name!r} in {CASES_FILE}")
    return functools.partial(_expect, _cases()[name])


def __dir__() -> list[str]:
    return list(_cases())


@functools.lru_cache(None)
def _cases() -> dict[str, Any]:
    """The pack's own copy has none, but is asked too: pickle, for one, looks for names in every loaded module."""
    path = Path(__file__).with_name(CASES_FILE)
    return json.loads(path.read_bytes()) if path.exists() else {}


@functools.lru_cache(None)
def _load(name: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(
        name, Path(__file__).absolute().parents[1] / REFERENCES_FOLDER / f"{name}.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _expect(case: dict[str, Any], **given: Any) -> list[np.ndarray]:
    """msopst passes tensors as they are stored, without their logical shapes, so `case` supplies those."""
    inputs = {
        name: _logical(given[name]["value"], *layout).reshape(shape) for name, (shape, layout) in case["inputs"].items()
    }
    results = getattr(_load(case["module"]), case["function"])(**inputs, **case["options"])
    results = results if isinstance(results, tuple) else (results,)
    # NumPy alone does not know the name "bfloat16", but then an input has that dtype.
    dtypes = {array.dtype.name: array.dtype for array in inputs.values()}
    return [
        _load("storage").arrange(results[index].astype(dtypes.get(dtype, dtype)), format, ori_format)
        for index, (dtype, format, ori_format) in enumerate(case["outputs"])
    ]


def _logical(stored: np.ndarray, shape: list[int], format: str, ori_format: str) -> np.ndarray:
    logical = np.empty(int(np.prod(shape)), stored.dtype)
    places = _load("storage").arrange(np.arange(1, logical.size + 1).reshape(shape), format, ori_format)  # 0 in padding
    logical[places[places > 0] - 1] = stored[places > 0]
    return logical
