"""`tbe-ops package`: the tree, its Python, and its builds."""

import ast
import builtins
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tbe_ops.backends.sim.binaries import describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.deploy.package import LIBRARIES, write_package
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.tbe.common import register

TBE = "op_impl/ai_core/tbe"


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    return write_package(tmp_path_factory.mktemp("package"), toolkit=None)


@pytest.fixture(scope="module")
def headers():
    home = os.environ.get("ASCEND_HOME_PATH")
    found = sorted(Path(home).glob("*-linux/include/register/op_impl_registry.h")) if home else []
    if not found:
        pytest.skip("needs CANN's headers: set ASCEND_HOME_PATH")
    return found[0].parents[1]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ops_info(vendor, short_name):
    soc = short_name.lower()
    return json.loads((vendor / TBE / f"config/{soc}/aic-{soc}-ops-info.json").read_text())


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_each_chip_lists_what_it_runs(vendor):
    types = {declaration.op_type for declaration in packaged_declarations().values()}
    assert set(ops_info(vendor, "Ascend910B")) == set(ops_info(vendor, "Ascend910")) == types
    assert types - set(ops_info(vendor, "Ascend310B")) == {"FusedGatedMatMul", "FusedGeluMatMul", "FusedRope"}
    assert "bfloat16" in json.dumps([entry["input0"] for entry in ops_info(vendor, "Ascend910B").values()])
    assert "bfloat16" not in json.dumps([entry["input0"] for entry in ops_info(vendor, "Ascend310P").values()])
    supported = json.loads((vendor / "framework/tensorflow/npu_supported_ops.json").read_text())
    assert supported == {name: {"isGray": False, "isHeavy": False} for name in types}


def test_another_process_writes_the_same_bytes_elsewhere(vendor, tmp_path):
    output = tmp_path / "another 'place' é"
    done = run(sys.executable, "-m", "tbe_ops", "package", "-o", output, "--sources-only", "--json", PYTHONHASHSEED="7")
    report = json.loads(done.stdout)
    assert report["package"] == str(output / "vendors/tbe_ops")
    assert report["build_command"] == ["sh", str(output / "vendors/tbe_ops/build.sh")]
    assert contents(Path(report["package"])) == contents(vendor)


def test_a_package_is_replaced_whole_and_only_on_success(cli, vendor, tmp_path, monkeypatch):
    monkeypatch.setattr("tbe_ops.deploy.package._write_tree", lambda draft: shutil.copytree(vendor, draft))  # for speed
    earlier = shutil.copytree(vendor, tmp_path / "out/vendors/tbe_ops")
    (earlier / "stale.so").touch()
    (earlier.parent / "config.ini").write_text("load_priority=other\n")
    before = contents(earlier.parent)
    (tmp_path / "cann/opp").mkdir(parents=True)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    status, _, error = cli("package", "-o", tmp_path / "out")
    assert (status, contents(earlier.parent)) == (1, before)
    assert "has no include/register/op_impl_registry.h" in error

    assert cli("package", "-o", tmp_path / "out", "--sources-only")[0] == 0
    assert contents(earlier) == contents(vendor)
    assert sorted(os.listdir(earlier.parent)) == ["config.ini", "tbe_ops"]


@pytest.mark.parametrize(
    ("folder", "fault"), [("12:30", "colon"), ("my ops", "' '"), ("v1..2", "'..'"), ("a/../b", None)]
)
def test_only_a_path_that_cann_takes_is_offered(cli, tmp_path, monkeypatch, folder, fault):
    monkeypatch.setattr("tbe_ops.deploy.package.write_package", lambda path, toolkit: path / "vendors/tbe_ops")
    status, printed, _ = cli("package", "-o", tmp_path / folder, "--sources-only")
    assert status == 0
    if fault:
        assert fault in printed and "export" not in printed
    else:
        assert printed.endswith(f"export ASCEND_CUSTOM_OPP_PATH={tmp_path}/b/vendors/tbe_ops\n")


def test_without_a_toolkit_it_says_what_to_do(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    status, _, error = cli("package", "-o", tmp_path / "out")
    assert (status, os.listdir(tmp_path)) == (1, [])
    assert "ASCEND_HOME_PATH" in error and "--sources-only" in error


@pytest.mark.parametrize(("file", "words"), [("vendors/tbe_ops/mine", "not a package"), ("vendors", "cannot write")])
def test_what_is_not_a_package_is_left_alone(cli, tmp_path, file, words):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("mine")
    status, _, error = cli("package", "-o", tmp_path, "--sources-only")
    assert (status, contents(tmp_path)) == (2, {file: b"mine"})
    assert words in error


def test_the_python_is_of_version_3_8(vendor):
    paths = list((vendor / TBE).rglob("*.py"))
    assert {path.stem for path in paths} >= {each.stem for each in packaged_declarations().values()}
    for path in paths:
        ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 8))


@pytest.fixture
def import_packaged(vendor, monkeypatch):
    """Imports from the package as CANN does. Its modules can import only `tbe`, the standard library and each other."""
    real_import = builtins.__import__

    def guarded(name, globals=None, locals=None, fromlist=(), level=0):
        if not level and (globals or {}).get("__name__", "").startswith("tbe_ops_impl"):
            assert name.partition(".")[0] in {"tbe", *sys.stdlib_module_names}
        return real_import(name, globals, locals, fromlist, level)

    # The packaged copies register the same types. Later tests must find the originals again.
    with emulate():
        for declaration in packaged_declarations().values():
            load_impl(declaration.stem)
    for registry in ("_operators", "_computes"):
        monkeypatch.setattr(register, registry, dict(getattr(register, registry)))
    monkeypatch.setattr(builtins, "__import__", guarded)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(vendor / TBE)
    yield lambda stem: importlib.import_module(f"tbe_ops_impl.dynamic.{stem}")
    for name in [name for name in sys.modules if name.startswith("tbe_ops_impl")]:
        del sys.modules[name]


def example(op_type, dtypes, formats):
    """Logical shapes by tensor, where those left out are like x, and the attributes."""
    if "w" in dtypes:
        activation = "tanh" if "x" in dtypes else "silu"
        return {"x": (4, 32), "w": (32, 16), "bias": (16,), "y": (4, 16)}, [activation, False, dtypes["y"]]
    if op_type == "FusedNormGrad":
        return {"x": (2, 3, 35), "gamma": (35,), "dgamma": (1, 35), "dbeta": (1, 35)}, []
    if "Activation" in op_type:
        return {"x": (4, 3, 32)}, []
    if op_type == "FusedRope":
        return {"x": (2, 3, 4, 32), "cos": (8, 16), "sin": (8, 16), "positions": (3,)}, []
    if op_type.endswith("RowNorm"):
        return {"x": (2, 3, 35), "gamma": (35,), "beta": (35,)}, []
    axes = [1] if formats["x"] == "NC1HWC0" else [2, 3]
    parameter = {"ND": (32,) * len(axes), "NC1HWC0": (1, 32, 1, 1), "FRACTAL_NZ": (32, 32)}[formats["gamma"]]
    if formats["x"] == "FRACTAL_NZ" and formats["gamma"] == "ND":
        axes, parameter = [3], (32,)
    return {"x": (2, 32, 32, 32), "gamma": parameter, "beta": parameter}, [axes]


@pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910A", "Ascend310P3", "Ascend310B1"])
def test_the_python_builds_every_listed_combination(vendor, import_packaged, soc):
    for op_type, entry in ops_info(vendor, find_chip(soc).short_name).items():
        tensors = [keys for group, keys in entry.items() if group.startswith(("input", "output"))]
        for index in range(len(tensors[0]["dtype"].split(","))):
            dtypes, formats = ({t["name"]: t[key].split(",")[index] for t in tensors} for key in ("dtype", "format"))
            shapes, attributes = example(op_type, dtypes, formats)
            arguments = []
            for name, format in formats.items():
                original = {"NC1HWC0": "NCHW", "FRACTAL_NZ": "ND"}.get(format, format)
                layout = Layout(dtypes[name], shapes.get(name, shapes["x"]), format, original)
                arguments.append(describe(layout, [0] if name in ("x", "y") or name not in shapes else []))
            with emulate(soc) as emulation:
                from tbe.common import platform as tbe_platform
                from tbe.common.context.op_context import OpContext

                if emulation.chip.cube_vector_split and "AiCore" not in entry.get("coreType", {}).get("value", ""):
                    tbe_platform.set_current_compile_soc_info(soc, "VectorCore")
                module = import_packaged(entry["opFile"]["value"])
                assert Path(module.__file__).is_relative_to(vendor)
                assert module.check_supported(*arguments, *attributes) == (True, ""), (op_type, dtypes, formats)
                with OpContext("dynamic"):
                    getattr(module, entry["opInterface"]["value"])(*arguments, *attributes, kernel_name="kernel")
            assert list(emulation.kernels) == ["kernel"]


@pytest.mark.parametrize("name", ["op_proto", "infer_shape", "tiling", "onnx_parsers", "tf_parsers"])
def test_the_cpp_suits_canns_headers(vendor, headers, name):
    options = "-std=c++11 -fsyntax-only -Wall -Wextra -Werror -D_GLIBCXX_USE_CXX11_ABI=0 -Dgoogle=ascend_private"
    done = run("g++", *options.split(), "-isystem", headers, vendor / f"src/{name}.cc")
    assert done.returncode == 0, done.stderr


def test_both_ways_of_building_give_the_same_libraries(vendor, headers, tmp_path):
    """With CANN's headers and empty libraries: this tries our script, not the link with CANN."""
    home = tmp_path / "a toolkit"
    for folder in ("lib64", "compiler"):
        (home / folder).mkdir(parents=True)
    (home / "include").symlink_to(headers)
    (home / "compiler/version.info").write_text("Version=7.7\nrequired_Version=1\n")
    (home / "lib64/librt2_registry.a").write_text("!<arch>\n")
    for name in ("graph", "register", "exe_graph"):
        subprocess.run(["g++", "-shared", "-xc++", os.devnull, "-o", home / f"lib64/lib{name}.so"], check=True)

    built = write_package(tmp_path / "direct", toolkit=home)
    assert contents(built).keys() - contents(vendor).keys() == {*LIBRARIES, "version.info"}
    assert (built / "version.info").read_text() == "custom_opp_compiler_version=7.7\n"
    assert b"libregister.so" in (built / TBE / "op_tiling/liboptiling.so").read_bytes()
    assert (built / "op_proto/lib/linux" / platform.machine()).is_dir()

    moved = shutil.copytree(vendor, tmp_path / "sources only")
    assert run("sh", moved / "build.sh", ASCEND_HOME_PATH=str(home), CXX="false").returncode == 1
    assert contents(moved) == contents(vendor)
    assert run("sh", moved / "build.sh", ASCEND_HOME_PATH=str(home)).returncode == 0
    assert contents(moved) == contents(built)


def test_the_build_script_asks_for_cann(vendor):
    done = run("sh", vendor / "build.sh", ASCEND_HOME_PATH="")
    assert done.returncode == 1
    assert "set_env.sh" in done.stderr


USE_IN_TENSORFLOW = """
import sys
import pytest
import tensorflow as tf

ops = tf.load_op_library(sys.argv[1])
with tf.Graph().as_default():
    def given(*shape, dtype=tf.float16):
        return tf.compat.v1.placeholder(dtype, shape)

    x, w, bias = given(None, 7, 32), given(48, 32), given(48, dtype=tf.float32)
    y = ops.fused_gelu_mat_mul(x, w, [bias], tf.float32, transpose_w=True, out_dtype="float32")
    assert (y.shape.as_list(), y.dtype) == ([None, 7, 48], tf.float32)
    assert set(y.op.node_def.attr) == {"T_x", "T_w", "T_optional", "T_y", "approximate", "transpose_w", "out_dtype"}
    y, total = ops.fused_add_layer_norm(given(None, 8), given(None, 8), [], tf.float16, tf.float16)
    assert y.shape.as_list() == total.shape.as_list() == [None, 8]
    assert (y.op.get_attr("axes"), y.op.get_attr("epsilon")) == ([-1], pytest.approx(1e-5))
    assert ops.fused_rms_norm(tf.compat.v1.placeholder(tf.float16), [], tf.float16).shape.rank is None
    with pytest.raises(ValueError, match="cos has shape"):
        ops.fused_rope(given(1, 9, 2, 8), given(8, 4), given(8, 4), [], tf.float16)
    with pytest.raises(ValueError, match="at most 2 inputs"):
        ops.fused_rms_norm(given(8), [given(8), given(8)], tf.float16)
with pytest.raises(tf.errors.UnimplementedError, match="FusedRmsNorm was not taken to the NPU"):
    ops.fused_rms_norm(tf.ones([2, 8]), [tf.ones([8])], tf.float32)
"""


@pytest.mark.slow
def test_tensorflow_compiles_and_loads_the_declarations(vendor, tmp_path):
    """In another process, since TensorFlow takes an operator's declaration only once."""
    moved = shutil.copytree(vendor, tmp_path / "a package")
    done = run("sh", moved / "build_tensorflow.sh", PYTHON=sys.executable)
    assert done.returncode == 0, done.stderr
    done = run(sys.executable, "-c", USE_IN_TENSORFLOW, done.stdout.strip())
    assert done.returncode == 0, done.stderr
