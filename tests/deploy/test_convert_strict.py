"""`tbe-ops install` and `convert`, against the fake `atc` that has ATC's rules."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import onnx
import pytest
from fake_cann import FakeCann, loadable_package, snapshot
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from tbe_ops.core.chips import CHIPS
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.deploy.tiny_models import graph_def, model_cases, onnx_model


@pytest.fixture
def cann(cli, monkeypatch, tmp_path):
    cann = FakeCann(monkeypatch, tmp_path).add_strict_tools()
    assert cli("install", "--from", loadable_package(tmp_path / "package"))[0] == 0
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return cann


def save_chain(path, *op_types, dtype=TensorProto.FLOAT, shape=(2, 32)):
    nodes = [helper.make_node(op, [f"v{k}", "gamma"], [f"v{k + 1}"], f"n{k}") for k, op in enumerate(op_types)]
    x, y = (helper.make_tensor_value_info(f"v{k}", dtype, shape) for k in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", [x], [y], [helper.make_tensor("gamma", dtype, [32], [2.0] * 32)])
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def compiled(path):
    return json.loads(Path(path).read_text())


def test_minilms_default_export_is_converted(cli, cann, tmp_path):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "minilm.onnx")
    shapes = "--input-shape=input_ids:1,128;attention_mask:1,128;token_type_ids:1,128"
    for soc, options in {"Ascend310P3": [shapes], "Ascend910_9391": []}.items():
        status, _, err = cli("convert", tmp_path / "minilm.onnx", "-o", tmp_path / "minilm.om", "--soc", soc, *options)
        assert status == 0, err
        result = compiled(tmp_path / "minilm.om")
        assert result["soc"] == soc
        assert Counter(result["nodes"]) == {"FusedAddRowNorm": 12, "FusedRowNorm": 1, "FusedGeluMatMul": 6}


@pytest.mark.parametrize("folder", ["plain", "my models", "a.omni"])
def test_all_that_atc_writes_ends_up_beside_the_output(cli, cann, folder):
    save_chain(f"{folder}/m.onnx", "LayerNormalization", shape=("batch", 32))
    Path(folder, "weight").mkdir()
    Path(folder, "weight/of_another_model").write_text("kept")
    extra = ["--external_weight=1", "--save_original_model=true"]
    status, _, err = cli("convert", f"{folder}/m.onnx", "-o", f"{folder}/m.om", "--soc", "910B2", "--", *extra)
    assert status == 0, err
    (weights,) = compiled(f"{folder}/m.om")["weights"]
    expected = {"m.onnx", "m.om", "m_original.om", "weight", "weight/of_another_model", weights}
    assert set(snapshot(Path(folder))) == expected


def test_the_old_model_stays_if_the_weights_cannot_be_written(cli, cann):
    save_chain("m.onnx", "LayerNormalization")
    for name in ("weight", "m.om"):
        Path(name).write_text("old")
    status, _, err = cli("convert", "m.onnx", "-o", "m.om", "--soc", "910B2", "--", "--external_weight=1")
    assert status == 2 and "cannot write weight/" in err and Path("m.om").read_text() == "old"


@pytest.mark.parametrize(
    ("model", "output"), [("./-m.fused.onnx", "./-m.om"), ("it's mine/$m.onnx", "it's mine/a b.om")]
)
def test_a_dry_run_works_as_printed(cli, cann, model, output):
    save_chain(model, "LayerNormalization")
    original = Path(model).read_bytes()
    cann.add_tool("tbe-ops", "from tbe_ops.cli import main; sys.exit(main(sys.argv[1:]))")
    status, out, _ = cli("convert", model, "-o", output, "--soc", "310P3", "--dry-run", "--", "--external_weight=1")
    done = subprocess.run(["sh", "-ec", out], capture_output=True, text=True)
    assert (status, done.returncode) == (0, 0), done.stdout + done.stderr
    assert compiled(output)["nodes"] == ["FusedLayerNorm"] and Path(model).read_bytes() == original
    assert Path(output).with_name("weight").is_dir()


@pytest.mark.parametrize(("folder", "shape"), [("plain", ("batch", 32)), ("a b", (2, 32))])
def test_a_dry_run_leaves_the_files_that_converting_does(cli, cann, folder, shape):
    save_chain("m.onnx", "FusedRmsNorm", shape=shape)
    Path(folder).mkdir()
    for name in ("x.om", "compiled_original.om"):
        Path(folder, name).write_text("old")
    command = ["convert", "m.onnx", "-o", f"{folder}/x.om", "--soc", "310P3"]
    extra = ["--", "--save_original_model=true", "--external_weight=1"]
    script = json.loads(cli(*command, "--dry-run", "--json", *extra)[1])["script"]
    subprocess.run(["sh", "-ec", "\n".join(script)], check=True)
    left = snapshot(Path(folder))
    assert left["compiled_original.om"] == b"old" != left["x.om"]
    assert {name for name in left if name.endswith(".om")} == {"x.om", "x_original.om", "compiled_original.om"}
    assert cli(*command, *extra)[0] == 0 and snapshot(Path(folder)) == left


@pytest.mark.parametrize("encode", [onnx_model, graph_def])
def test_a_model_with_our_nodes_is_checked_against_the_chip(cli, cann, encode):
    cases = chip_cases(CHIPS["Ascend910B2"])
    Path("all").write_bytes(encode(model_cases(cases)))
    narrow = [case for case in cases if case.dtype == "bfloat16" and case.operator.name == "add_layer_norm"]
    Path("bf16").write_bytes(encode(model_cases(narrow)))
    for options in ([], ["--dry-run"]):
        status, _, err = cli("convert", "all", "-o", "m.om", "--soc", "310B1", *options)
        assert status == 2 and "Ascend310B1 cannot run" in err and "lacks this operator" in err
    status, _, err = cli("convert", "bf16", "-o", "m.om", "--soc", "310P3", "--dry-run")
    assert status == 0 and "in float32 on Ascend310P3: it has no kernel for bfloat16" in err
    assert not cann.calls("atc")
    status, _, err = cli("convert", "all", "-o", "m.om", "--soc", "910B2")
    assert status == 0 and "not searched" not in err
    assert len(compiled("m.om")["nodes"]) == len(model_cases(cases))


def test_a_node_that_atc_must_round_is_named_and_needs_a_mode_that_allows_it(cli, cann):
    text = "g (float[2,32] x, float[32,32] w) => (y) { v = FusedRmsNorm(x) [n1] y = FusedGeluMatMul(v, w) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), "m.onnx")
    command = ["convert", "m.onnx", "-o", "m.om", "--soc", "910B2", "--dry-run"]
    status, _, err = cli(*command)
    assert status == 0 and "run FusedGeluMatMul in float16" in err
    status, _, err = cli(*command, "--", "--precision_mode=must_keep_origin_dtype")
    assert status == 2 and "'n1': it has no kernel for float32 x" in err


def test_a_fused_model_that_atc_cannot_open_is_named(cli, cann):
    save_chain("m.onnx", "FusedRmsNorm", "FusedLayerNorm", shape=("batch", "width"))
    options = "-o", "m.om", "--soc", "310P3", "--input-shape", "v0:2,32"
    assert cli("convert", "m.onnx", *options)[0] == 0
    status, _, err = cli("convert", shutil.copy("m.onnx", "my model.onnx"), *options)
    assert status == 2 and "my model.onnx; move or rename it" in err


def test_the_model_is_never_its_own_output(cli, cann):
    save_chain("m.om", "LayerNormalization")
    status, _, err = cli("convert", "m.om", "-o", "m", "--soc", "310P3")
    assert status == 2 and "the model itself" in err
