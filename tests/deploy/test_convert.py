"""`tbe-ops convert`, with real fusion and a fake `atc`."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from fake_cann import FakeCann, fake_package, forget_cann, snapshot
from onnx import TensorProto, helper, numpy_helper

from tbe_ops.core.chips import CHIPS
from tbe_ops.core.input_shapes import parse_shapes
from tbe_ops.deploy import atc
from tbe_ops.deploy.sources import write_sources

# Its "compiled model" is the model it was given.
ATC = 'Path(options["output"] + "{suffix}.om").write_bytes(Path(options["model"]).read_bytes())'
NAME = "x:0 $(y)"


@pytest.fixture
def model(tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "length", 32]) for name in (NAME, "y"))
    weights = [numpy_helper.from_array(np.linspace(1, 2, 32, dtype="float32"), name) for name in ("gamma", "beta")]
    node = helper.make_node("LayerNormalization", [NAME, "gamma", "beta"], ["y"])
    graph = helper.make_graph([node], "norm", [x], [y], weights)
    path = tmp_path / "模型 files" / "my model.onnx"
    path.parent.mkdir()
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.fixture
def cann(cli, monkeypatch, tmp_path):
    cann = FakeCann(monkeypatch, tmp_path)
    cann.add_tool("atc", ATC.format(suffix=""))
    cli("install", "--from", fake_package(tmp_path / "package"))
    return cann


@pytest.fixture
def convert(cli, model):
    return lambda *options, soc="910b2": cli("convert", model, "-o", model.with_suffix(".om"), "--soc", soc, *options)


@pytest.mark.parametrize("suffix", ["", "_linux_aarch64"])
def test_atc_gets_the_fused_model_and_names_stay_text(convert, cann, model, suffix):
    cann.add_tool("atc", ATC.format(suffix=suffix))
    status, out, _ = convert("--json", "--", "--log=info")
    assert status == 0 and json.loads(out)["fused"] == {"FusedLayerNorm": 1}
    ((_, framework, _, *options),) = cann.calls("atc")
    assert framework == "--framework=5"
    assert options == [
        "--soc_version=Ascend910B2",
        f"--input_shape={NAME}:-1,-1,32",
        "--precision_mode=allow_fp32_to_fp16",
        "--log=info",
    ]
    compiled = onnx.load_from_string(model.with_suffix(".om").read_bytes())
    assert [node.op_type for node in compiled.graph.node] == ["FusedRowNorm"]
    assert sorted(snapshot(model.parent)) == ["my model.om", "my model.onnx"]


def test_a_dry_run_needs_no_cann_and_writes_nothing(convert, model, monkeypatch, tmp_path):
    forget_cann(monkeypatch, tmp_path)
    status, out, _ = convert("--dry-run", "--json", "--dynamic-dims", "1, 128; 8,512;")
    assert status == 0 and list(snapshot(model.parent)) == [model.name]
    assert json.loads(out)["command"][-3:-1] == ["--input_format=ND", "--dynamic_dims=1,128;8,512"]
    status, _, err = convert()
    assert status == 1 and "no CANN toolkit found" in err


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("sys.exit('E19010: No parser is registered for Op [a, optype [b]].')", "No parser knows"),
        ("sys.exit('E16005: The model has [2] [--domain_version] fields')", "more than one opset domain"),
        ("sys.stdout.buffer.write(b'\\xff odd'); sys.exit(3)", "exited with status 3: � odd"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("os.truncate(options['output'] + '.om', 0)", "left no result"),
    ],
)
def test_a_failure_is_explained_and_keeps_the_old_output(convert, cann, model, ending, said):
    cann.add_tool("atc", ATC.format(suffix="") + f"\n{ending}")
    model.with_suffix(".om").write_text("old")
    status, _, err = convert()
    assert status == 1 and said in err and model.with_suffix(".om").read_text() == "old"
    assert sorted(snapshot(model.parent)) == ["my model.om", "my model.om.log", "my model.onnx"]


def test_atc_is_not_started_unless_the_package_serves_the_chip(cli, convert, cann):
    status, _, err = convert(soc="310P3")
    assert status == 1 and "no FusedLayerNorm or FusedRowNorm for Ascend310P3" in err
    assert "earlier tbe-ops" in err and "Errno" not in err
    ops_info = next(cann.vendors.rglob("*-ops-info.json"))
    listed = ops_info.read_text()
    ops_info.write_text("{}")
    assert "has no FusedLayerNorm or FusedRowNorm for Ascend910B2" in convert()[2]
    ops_info.write_text(listed)
    cli("install", "--uninstall")
    assert "not installed" in convert()[2] and not cann.calls("atc")


@pytest.mark.parametrize(("version", "is_refused"), [("8.1.RC1", False), ("8.5.0", True), ("9.0.0", True), ("", False)])
def test_a_package_that_crashes_todays_cann_must_be_built_again(cli, convert, cann, tmp_path, version, is_refused):
    (cann.home / "opp/version.info").write_text(f"Version={version}\nversion_dir=cann\n")
    for vendor in (tmp_path / "package/vendors/tbe_ops", cann.vendors / "tbe_ops"):
        write_sources(vendor, ["build.sh"])
    assert "earlier tbe-ops" not in convert()[2]
    for script in tmp_path.rglob("build.sh"):
        script.write_text(script.read_text().replace(",-z,nodelete", ""))
    for status, _, err in (convert(), cli("install", "--from", tmp_path / "package")):
        assert status == is_refused and "built by an earlier tbe-ops" in err and "built again" in err
    found = json.loads(cli("doctor", "--json")[1])["package"]
    assert found["installed"] != is_refused and "earlier tbe-ops" in found["reason" if is_refused else "warning"]


def test_a_comment_that_cann_cannot_decode_is_pointed_out(cli, convert, cann, tmp_path):
    (cann.vendors / "config.ini").write_bytes("load_priority=tbe_ops\n# 注释\n".encode("gbk"))
    for _, out, err in (convert(), cli("install", "--from", tmp_path / "package"), cli("doctor", "--json")):
        assert "line 2 of" in out + err and "is not UTF-8" in out + err


@pytest.mark.parametrize("kept", ["op_impl", "framework"])
def test_anothers_folder_of_our_name_must_be_moved_before_installing(convert, cann, kept):
    for folder in (cann.vendors / "tbe_ops").iterdir():
        if folder.name != kept:
            shutil.rmtree(folder)
    status, _, err = convert()
    assert status == 1 and "not a package of tbe-ops: move it away" in err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--soc", "Ascend910B"], "Ascend910B4"),
        (["--input-shape", "1,2,32"], "NAME:SIZES"),
        (["--input-shape", "ids:1,2,32"], f"inputs are {NAME}"),
        (["--input-shape", f"{NAME}:1,2,64"], "the model has [-1, -1, 32]"),
        (["--input-shape", f"{NAME}:1,2,32", "--dynamic-dims", "1;2"], "no input has an open size"),
        (["--input-shape", f"{NAME}:1~4,-1,32", "--dynamic-dims", "1;2"], "does not go with a range"),
        (["--input-shape", f"{NAME}:8~1,2,32"], "smaller size first"),
        (["--dynamic-dims", "1;2"], "needs 2 positive sizes"),
        (["--dynamic-dims", "1,2;1,2"], "2 to 100 different choices"),
        (["--", "--output=elsewhere"], "from -o"),
        (["--", "-soc-version", "Ascend310P3"], "from --soc"),
        (["--", "--outp=elsewhere"], "from -o"),
    ],
)
def test_bad_options_are_refused_before_atc(convert, cann, model, options, said):
    status, _, err = convert(*options)
    assert status == 2 and said in err and not cann.calls("atc") and list(snapshot(model.parent)) == [model.name]


def test_a_damaged_model_is_named(convert, cann, model):
    model.write_bytes(model.read_bytes()[:50])
    status, _, err = convert()
    assert status == 2 and model.name in err


def test_shape_options():
    inputs = {"ids": (-1, 128), "scale": (), "free": None}
    options = atc.shape_options(inputs, parse_shapes(["free:3; ids : 1~8, 128"]), None)
    assert options == ["--input_shape=ids:1~8,128;scale:;free:3"]
    assert atc.shape_options({"ids": (1, 128)}, {}, None) == []
    with pytest.raises(ValueError, match="rank of 'free'"):
        atc.shape_options(inputs, {}, None)


def test_a_graphdef_is_framework_3():
    command = atc.model_command("atc", Path("a.pb"), "tensorflow", Path("b.v2.om"), CHIPS["Ascend310P3"], [])
    assert command == ["atc", "--model=a.pb", "--framework=3", "--output=b.v2", "--soc_version=Ascend310P3"]


@pytest.mark.parametrize("option", ["--precision_mode=force_fp16", "--precision_mode_v2=origin", "-precision-mode"])
def test_a_chosen_precision_mode_is_the_only_one(option):
    assert atc.precision_options([option]) == []
