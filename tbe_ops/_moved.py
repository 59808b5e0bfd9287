"""Import paths of earlier releases, which programs and pickles may hold."""

import sys
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec

from tbe_ops.core.declarations import declarations

# Below tbe_ops. None marks a package that only holds a moved module.
MOVED = {
    "accuracy": "core.accuracy",
    "binding": "core.binding",
    "cpu": None,
    "cpu.spec": "core.kernel_spec",
    "dispatch": "backends.dispatch",
    "errors": "core.errors",
    "formats": "core.formats",
    "graph": "fusion",
    "graph.report": "fusion.report",
    **{f"operators.{each.stem}": "" for each in declarations().values()},  # where pickles look for a function
    "reference": None,
    "reference.cases": "core.cases",
    "timing": None,
    "timing.calibration": "emulator.cycles.calibration",
    "usage": "backends.usage",
}
_TARGETS = {f"tbe_ops.{old}": None if new is None else f"tbe_ops.{new}".rstrip(".") for old, new in MOVED.items()}

_FORWARD = """\
import importlib, runpy, sys
if __name__ == "__main__":
    runpy.run_module({0!r}, run_name=__name__, alter_sys=True)
else:
    sys.modules[__name__] = importlib.import_module({0!r})
"""


class _Forwarder(MetaPathFinder, InspectLoader):
    """An old path gives the very module that the new one does, and `python -m` runs it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=_TARGETS[name] is None) if name in _TARGETS else None

    def get_source(self, name: str) -> str:
        return _FORWARD.format(_TARGETS[name]) if _TARGETS[name] else ""


def install() -> None:
    sys.meta_path.insert(0, _Forwarder())
