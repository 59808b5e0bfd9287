"""Entering and leaving the stand-in, and the names that it offers."""

import ast
import functools
import importlib
import inspect
import json
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.tbe.modules import SOURCES

# CANN 8.1's parameter lists by module and name; null for what is not a function.
SIGNATURES = json.loads((Path(__file__).parents[1] / "data/tbe_signatures.json").read_text())


def chip_name():
    from tbe.common.platform import get_soc_spec

    return get_soc_spec("FULL_SOC_VERSION")


def tbe_modules():
    return {name: module for name, module in sys.modules.items() if name.split(".")[0] == "tbe"}


def run_python(source):
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_tbe_is_gone_after_the_block_even_on_an_error():
    with pytest.raises(ZeroDivisionError), emulate():
        assert chip_name() == "Ascend910B1"
        raise ZeroDivisionError
    assert tbe_modules() == {}


def test_another_tbe_is_hidden_and_restored(monkeypatch):
    others = {name: types.ModuleType(name) for name in ("tbe", "tbe.other")}
    for name, module in others.items():
        monkeypatch.setitem(sys.modules, name, module)
    with emulate():
        assert sys.modules["tbe"] is not others["tbe"]
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("tbe.other")
    assert tbe_modules() == others


def test_blocks_nest_and_modules_outlive_them():
    with emulate("910A"):
        from tbe.common import platform

        with emulate("310P3"):
            assert chip_name() == "Ascend310P3"
        assert chip_name() == "Ascend910A"
    with pytest.raises(RuntimeError, match="inside `with emulate"):
        platform.get_soc_spec("UB_SIZE")
    with emulate("910B4"):
        assert sys.modules["tbe.common.platform"] is platform
        assert platform.get_soc_spec("CORE_NUM") == 20


def test_each_thread_has_its_own_chip_and_context():
    names = ["Ascend910B2", "Ascend910A", "Ascend310P3", "Ascend310B1"]
    all_inside = threading.Barrier(len(names), timeout=30)

    def visit(name):
        with emulate(name):
            from tbe.common.context import get_context, op_context

            with op_context.OpContext(name):
                all_inside.wait()
                return chip_name(), get_context().get_op_mode()

    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(visit, names)) == [(name, name) for name in names]
    assert tbe_modules() == {}


@pytest.mark.parametrize("path", [path for path, source in SOURCES.items() if source and path in SIGNATURES])
def test_every_name_and_signature_is_canns(path):
    with emulate():
        module = functools.reduce(getattr, path.split(".")[1:], importlib.import_module(path.split(".")[0]))
        assert module.__all__ and set(module.__all__) <= set(SIGNATURES[path])
        for name in module.__all__:
            value, theirs = getattr(module, name), SIGNATURES[path][name]
            if theirs is None:
                continue
            expected = ast.parse(f"lambda {theirs}: 0", mode="eval").body.args
            defaults = dict(zip([arg.arg for arg in expected.args][::-1], expected.defaults[::-1], strict=False))
            ours = [p for p in inspect.signature(value).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
            # tbe.tvm leaves out trailing parameters such as `span`.
            count = len(ours) if path.startswith("tbe.tvm") else None
            assert [p.name for p in ours] == [arg.arg for arg in expected.args[:count]], name
            for parameter in ours:
                assert parameter.default is parameter.empty or parameter.name in defaults, name
                if isinstance(default := defaults.get(parameter.name), ast.Constant) and name != "select":
                    assert parameter.default == default.value, name


@pytest.mark.parametrize("path", ["dsl.vsubs", "dsl.verf", "dsl.reshape", "dsl.elementwise", "tvm.tirx", "tvm.Any"])
def test_other_names_are_missing(path):
    with emulate(), pytest.raises(AttributeError, match=path.split(".")[1]):
        functools.reduce(getattr, path.split("."), importlib.import_module("tbe"))


def test_load_impl_imports_an_operator_once():
    with emulate():
        from tbe.common.register import get_operator

        module = load_impl("fused_layer_norm")
        assert get_operator("FusedLayerNorm").get_func() is module.fused_layer_norm
        with pytest.raises(ArgumentError, match="there is no module"):
            load_impl("../setup")
    with emulate():
        assert load_impl("fused_layer_norm") is module


def test_checks_and_platform_do_not_import_tvm():
    run_python("""
import sys
from tbe_ops.emulator import emulate
with emulate():
    from tbe import dsl, tvm
    from tbe.common.platform import get_soc_spec
    from tbe.common.register import register_operator
    from tbe.common.utils.para_check import check_op_params
    from tbe.common.utils.shape_util import shape_to_list
    assert not hasattr(tvm, "__file__")
assert "tvm_ffi" not in sys.modules
""")


def test_importing_tvm_leaves_torch_and_the_process_alone():
    run_python("""
import importlib.util, os, sys
before = sys.excepthook, dict(os.environ).get("TVM_FFI_DISABLE_TORCH_C_DLPACK")
import tbe_ops.emulator.apache_tvm
assert "torch" not in sys.modules
assert before == (sys.excepthook, os.environ.get("TVM_FFI_DISABLE_TORCH_C_DLPACK"))
assert importlib.util.find_spec("torch") is not None
""")


def test_every_method_of_tik_is_canns():
    with emulate():
        from tbe.tik import Tik

    methods = {name: method for name, method in inspect.getmembers(Tik) if not name.startswith("_")}
    assert methods.keys() == SIGNATURES["tbe.tik.Tik"].keys()
    for name, method in methods.items():
        ours = list(inspect.signature(method).parameters.values())
        theirs = list(inspect.signature(eval(f"lambda {SIGNATURES['tbe.tik.Tik'][name]}: 0")).parameters.values())
        # The stand-in may leave out trailing parameters that have defaults.
        assert [p.replace(annotation=p.empty) for p in ours] == theirs[: len(ours)], name
        assert all(p.default is not p.empty for p in theirs[len(ours) :]), name
