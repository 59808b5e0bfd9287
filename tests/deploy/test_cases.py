"""The cases that the package carries for msopst and `atc --singleop`."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tbe_ops.core.chips import CHIPS
from tbe_ops.core.declarations import combinations_on, packaged_declarations
from tbe_ops.core.storage import arrange
from tbe_ops.deploy.cases import cases_folder, chip_cases, write_cases
from tbe_ops.operators.judging import as_tuple, expected_outputs

FAMILIES = pytest.mark.parametrize("chip", {c.short_name: c for c in CHIPS.values()}.values(), ids=lambda c: c.name)


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    vendor = tmp_path_factory.mktemp("vendor")
    write_cases(vendor)
    return vendor


def entries(folder):
    return [entry for path in sorted(folder.glob("*_msopst.json")) for entry in json.loads(path.read_text())]


def dtype_of(descriptor):
    return "float32" if descriptor["type"] == "float" else descriptor["type"]


@FAMILIES
def test_golden_gives_the_reference_from_the_stored_inputs(vendor, chip, monkeypatch):
    folder = cases_folder(vendor, chip)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("golden", folder / "golden.py")
    spec.loader.exec_module(golden := importlib.util.module_from_spec(spec))
    cases = {case.name: case for case in chip_cases(chip)}
    assert sorted(entry["case_name"] for entry in entries(folder)) == sorted(cases)
    for entry in entries(folder):
        given = {attribute["name"]: attribute["value"] for attribute in entry["attr"]}
        for tensor in entry["input_desc"]:
            if tensor["type"] != "UNDEFINED":
                value = np.fromfile(folder / tensor["value"], dtype_of(tensor))
                given[tensor["name"]] = {"value": value.reshape(tensor.get("typical_shape", tensor["shape"]))}
        results = getattr(golden, entry["calc_expect_func_file"].removeprefix("golden.py:"))(**given)
        case = cases[entry["case_name"]]
        expected = as_tuple(expected_outputs(case.operator, case.case.arguments))
        for result, wanted, tensor in zip(results, expected, entry["output_desc"], strict=True):
            stored = arrange(wanted.astype(dtype_of(tensor)), tensor["format"], tensor.get("ori_format", "ND"))
            assert list(result.shape) == tensor.get("typical_shape", tensor["shape"])
            assert result.tobytes() == stored.tobytes(), entry["case_name"]


@FAMILIES
def test_every_case_is_a_combination_that_the_chip_lists(vendor, chip):
    listed = {each.op_type: each for each in packaged_declarations().values() if combinations_on(each, chip)}
    found = entries(cases_folder(vendor, chip))
    assert {entry["op"] for entry in found} == set(listed)
    for entry in found:
        declaration = listed[entry["op"]]
        tensors = list(zip(declaration.tensors, entry["input_desc"] + entry["output_desc"], strict=True))
        assert re.fullmatch(r"[a-z]\w+", entry["case_name"], re.ASCII)
        assert entry["case_name"].endswith("_dynamic") == (-1 in entry["input_desc"][0]["shape"])
        assert any(
            all(
                combination[tensor.name] == (dtype_of(given), given["format"])
                for tensor, given in tensors
                if given["type"] != "UNDEFINED"
            )
            for combination in combinations_on(declaration, chip)
        ), entry["case_name"]


def test_golden_without_its_cases_can_be_searched_like_any_module():
    golden = importlib.import_module("tbe_ops.deploy.golden")
    assert not hasattr(golden, "silu") and dir(golden) == []


def test_golden_stands_alone_on_canns_python(vendor):
    paths = [vendor / "testcases/ascend910b/golden.py", *vendor.glob("testcases/references/*.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8)))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy"}


_WITH_MSOPST = """
import json, sys
sys.path.append(sys.argv[1])
from op_test_frame.st.interface import atc_transform_om, case_design, st_report
for path in sys.argv[3:]:
    report = st_report.OpSTReport()
    cases, flag = case_design.CaseDesign(path, "all", report).design()
    converter = atc_transform_om.AtcTransformOm(cases, sys.argv[2], flag, True, report)
    ours = json.load(open(path.replace("_msopst.json", "_singleop.json")))
    assert json.loads(converter.create_acl_op_json_content(cases, sys.argv[2], flag)) == [
        entry for index, entry in enumerate(ours) if entry not in ours[:index]
    ], path
"""


def test_msopst_parses_the_cases_and_derives_our_singleop_files(vendor, tmp_path):
    packages = Path(os.environ.get("ASCEND_HOME_PATH", "/nonexistent"), "python/site-packages")
    if not (packages / "op_test_frame").is_dir():
        pytest.skip("needs CANN's op_test_frame: set ASCEND_HOME_PATH")
    command = [sys.executable, "-Bc", _WITH_MSOPST, packages, tmp_path, *vendor.rglob("*_msopst.json")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
