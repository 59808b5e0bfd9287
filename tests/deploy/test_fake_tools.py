"""The fake `atc` and `msopst` accept the package as it is, and refuse each fault that Huawei's tools refuse."""

import json
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest
from fake_cann import FakeCann, copy_tree, loadable_package

from tbe_ops.core.chips import CHIPS
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.deploy.tiny_models import graph_def, model_cases, onnx_model

ONNX = "atc --model=m.onnx --framework=5 --output=m --soc_version=Ascend910B2"
GRAPH_DEF = "atc --model=m.pb --framework=3 --output=m --soc_version=Ascend910B2"
SINGLE = "atc --singleop=case.json --output=models --soc_version=Ascend910B2"
MSOPST = "msopst run -i cases/ascend910b/case.json -soc Ascend910B2 -out st"
OPEN = "--input_shape=rms_norm_x:-1,32"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    vendor, cases = loadable_package(folder), model_cases(chip_cases(CHIPS["Ascend910B2"], ["rms_norm"]))
    (folder / "m.onnx").write_bytes(onnx_model(cases))
    (folder / "m.pb").write_bytes(graph_def(cases))
    (folder / "vendors/config.ini").write_text("load_priority=other,tbe_ops\n")
    family = (vendor / "testcases").rename(folder / "cases") / "ascend910b"
    for kind, path in (("singleop", folder / "case.json"), ("msopst", family / "case.json")):
        path.write_text(json.dumps(json.loads((family / f"fused_rms_norm_{kind}.json").read_text())[1:2]))
    for path in (family, family / "case.json"):
        path.chmod(0o700)
    return folder


@pytest.fixture(autouse=True)
def cann(monkeypatch, tmp_path, prepared):
    cann = FakeCann(monkeypatch, tmp_path).add_strict_tools()
    monkeypatch.chdir(copy_tree(prepared, tmp_path / "work"))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(Path.cwd()))
    return cann


def refusal(command, *more):
    done = subprocess.run([*command.split(), *more], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr if done.returncode else ""


def change(path, edit):
    cases = json.loads(Path(path).read_text())
    edit(cases)
    Path(path).write_text(json.dumps(cases))


@pytest.mark.parametrize("command", [ONNX, GRAPH_DEF, SINGLE, MSOPST, f"{ONNX} {OPEN} -dynamic-dims 1;2"])
def test_the_package_is_accepted(command):
    assert refusal(command) == "" and any(Path().rglob("*.om"))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--no_such=1", "unknown command line flag"),
        ("stray", "is no option"),
        ("--log", "missing its argument"),
        ("--output=", "E10004"),
        ("--output=folder/", "E10022"),
        ("--output=a+b", "illegal character"),
        ("--model=none.onnx", "E13000"),
        ("--model=case.json", "E16004"),
        ("--framework=3", "E19005"),
        ("--external_weight=yes", "is not one of"),
        ("--precision_mode=force_fp16 --precision_mode_v2=origin", "E10056"),
        ("--soc_version=910B2", "no platform file"),
        ("--soc_version=Ascend310", "EZ3003"),
        ("--input_shape=1,32", "E10002"),
        ("--input_shape=other:1,32", "E10016"),
        ("--input_shape=rms_norm_x:0,32", "E10011"),
        ("--dynamic_dims=1;2", "E10004"),
        ("--input_shape=rms_norm_x:1~4,-1 --dynamic_dims=1;2", "E10040"),
        (f"{OPEN} --dynamic_dims=1,2;3,4", "E10003"),
        (f"{OPEN} --dynamic_dims=1", "E10035"),
        (f"{OPEN} --dynamic_dims=1;1", "E10039"),
        (f"{OPEN} --dynamic_dims=1;2 --dynamic_batch_size=1,2", "E10009"),
        (f"{OPEN} --output=a.omni/m", "cannot open"),
    ],
)
def test_bad_flags(options, said):
    assert said in refusal(f"{ONNX} {options}")


def test_a_models_real_path_counts():
    Path("link.onnx").symlink_to(shutil.copy("m.onnx", "my model.onnx"))
    assert "illegal character" in refusal(ONNX, "--model=link.onnx")


def test_only_the_first_line_of_config_ini_is_read():
    Path("vendors/config.ini").write_text("# a comment\nload_priority=tbe_ops\n")
    assert "E19010" in refusal(ONNX) and "E19010" in refusal(GRAPH_DEF) and "E10501" in refusal(SINGLE)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{}/good/tbe_ops/", None),
        ("good/tbe_ops", "cannot be in"),
        ("{}//good/tbe_ops", "cannot be in"),
        ("{}/vendors/../good/tbe_ops", "cannot be in"),
        ("{}/a b/tbe_ops", "cannot be in"),
        ("{}/renamed", "renamed_impl"),
    ],
)
def test_the_custom_path(monkeypatch, entry, said):
    entry = entry.format(Path.cwd())
    shutil.move("vendors/tbe_ops", Path(entry).resolve())
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", entry)
    assert said in refusal(SINGLE) if said else refusal(SINGLE) == ""


def test_a_library_that_can_be_unloaded():
    library = next(Path("vendors").rglob("libcust_op_proto.so"))
    subprocess.run(["g++", "-shared", "-x", "c++", "/dev/null", "-o", library], check=True)
    assert "libcust_op_proto.so was unloaded" in refusal(ONNX)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda model: model.opset_import.add(domain="tbe_ops", version=1), "E16005"),
        (lambda model: setattr(model.graph.node[0], "domain", "tbe_ops"), "has no version"),
        (lambda model: setattr(model.graph.node[0], "op_type", "FusedOther"), "E19010"),
        (lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", 11), "no kernel"),
        (lambda model: model.graph.node[0].attribute.add(name="other", type=2, i=1), "no attribute other"),
        (lambda model: model.graph.input.pop(), "nothing computes"),
    ],
)
def test_bad_onnx_models(edit, said):
    model = onnx.load("m.onnx")
    edit(model)
    onnx.save(model, "m.onnx")
    assert said in refusal(ONNX)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda case: case["input_desc"][0]["shape_range"].append([32, 32]), "one entry for each -1"),
        (lambda case: case["input_desc"][0].pop("shape_range"), "one entry for each -1"),
        (lambda case: case["input_desc"][0]["shape_range"][0].pop(), "two values"),
        (lambda case: case["input_desc"][0].update(shape=[-2]), "unknown rank"),
        (lambda case: case["input_desc"][0].pop("format"), "E10032"),
        (lambda case: case["input_desc"][0].update(type="bf16"), "is no dtype"),
        (lambda case: case["input_desc"][0].update(format="NZ"), "is no format"),
        (lambda case: case["input_desc"][0].update(format="FRACTAL_Z"), "no kernel"),
        (lambda case: case["input_desc"].pop(), "too few inputs"),
        (lambda case: case["output_desc"][0].update(type="UNDEFINED", format="UNDEFINED"), "cannot be left out"),
        (lambda case: case["attr"][0].update(type="listInt"), "E10030"),
        (lambda case: case.pop("op"), "E10026"),
    ],
)
def test_bad_single_operators(edit, said):
    change("case.json", lambda cases: edit(cases[0]))
    assert said in refusal(SINGLE)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda cases: cases.append(cases[0]), "is repeated"),
        (lambda cases: cases[0].update(case_name="a b"), "is invalid"),
        (lambda cases: cases[0].pop("output_desc"), "lacks output_desc"),
        (lambda cases: cases[0]["input_desc"][0].pop("typical_shape"), "typical_shape"),
        (lambda cases: cases[0]["input_desc"][0].update(typical_shape=[1]), "does not fit"),
        (lambda cases: cases[0]["input_desc"][0]["shape_range"].append([32, 32]), "E13014"),
    ],
)
def test_bad_msopst_cases(edit, said):
    change("cases/ascend910b/case.json", edit)
    assert said in refusal(MSOPST)


def test_bad_msopst_arguments():
    assert "longer than 256" in refusal(MSOPST, "-c", "a," * 129)
    assert "no case" in refusal(MSOPST, "-c", "other")
    Path("st.ini").write_text('[RUN]\natc_singleop_advance_option = "a | b"\n')
    assert "is invalid" in refusal(MSOPST, "-conf", "st.ini")
    assert "illegal characters" in refusal(MSOPST, "-i", shutil.copy("case.json", "用例.json"))
    Path("cases/ascend910b").chmod(0o775)
    assert "written by others" in refusal(MSOPST)
