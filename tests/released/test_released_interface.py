"""What commit a76753f offered can still be imported and called. make_files.py recorded it."""

import importlib
import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
from make_files import commands, parameters

from tbe_ops import _moved, cli

FILES = Path(__file__).with_name("a76753f")

# Those that its manual names.
DOCUMENTED_IMPORTS = {
    "tbe_ops.binding": ["Binding", "KernelView", "check_dtypes", "check_plain", "finite"],
    "tbe_ops.cpu.spec": ["TensorSpec"],
    "tbe_ops.dispatch": ["DEFAULT_SOC", "Dispatcher"],
    "tbe_ops.errors": ["ArgumentError"],
    "tbe_ops.reference.cases": ["Case", "normal"],
}


def recorded(name):
    return json.loads((FILES / f"{name}.json").read_text())


def still_binds(old, new):
    """Each parameter keeps its name, kind, place and default. Any that is new is optional, and takes no place."""

    def places(signature):
        return [name for name, kind, *_ in signature if "POSITIONAL" in kind]

    def is_kept(parameter):
        return any(parameter == each[: len(parameter)] for each in new)

    names = {name for name, *_ in old}
    return (
        all(map(is_kept, old))
        and places(new)[: len(places(old))] == places(old)
        and all(name in names or default or kind.startswith("VAR_") for name, kind, *default in new)
    )


@pytest.mark.parametrize("module_name", ["tbe_ops", "tbe_ops.torch", "tbe_ops.tensorflow", "tbe_ops.mindspore"])
def test_every_signature_still_binds(module_name):
    module, broken = importlib.import_module(module_name), {}
    for name, old in recorded(module_name).items():
        assert name.split(".")[0] in module.__all__
        value = reduce(getattr, name.split("."), module)
        if old is not None and not still_binds(old, parameters(value)):
            broken[name] = old, parameters(value)
    assert broken == {}


@pytest.mark.parametrize("changed", [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0])
def test_a_changed_signature_is_noticed(changed):
    assert not still_binds(parameters(lambda a, b=1: 0), parameters(changed))


def test_every_command_keeps_its_flags_and_their_choices():
    today = commands(cli._tbe_ops)
    for command, flags in recorded("commands").items():
        for flag, choices in flags.items():
            offered = today[command][flag]
            assert not offered or (choices and set(choices) <= set(offered)), (command, flag)


@pytest.mark.parametrize("path", DOCUMENTED_IMPORTS)
def test_a_documented_import_works(path):
    assert set(DOCUMENTED_IMPORTS[path]) <= set(dir(importlib.import_module(path)))


def test_every_old_path_gives_the_very_module_that_the_new_one_does():
    for old, new in _moved.MOVED.items():
        module = importlib.import_module(f"tbe_ops.{old}")
        assert new is None or module is importlib.import_module(f"tbe_ops.{new}".rstrip("."))


def test_the_calibration_runs_by_its_old_path(tmp_path):
    (tmp_path / "one.csv").write_text("op,dtype,chip,shapes,microseconds\nAdd,fp16,910B1,16x256;16x256,2\n")
    command = [sys.executable, "-m", "tbe_ops.timing.calibration", tmp_path / "one.csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "| Add | 16x256;16x256 | 2.0 |" in done.stdout, done.stderr
