"""`tbe-ops check --backend npu`, against fake tools: what it asks of them and what it makes of their answers."""

import json
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from fake_cann import FakeCann, loadable_package, snapshot

from tbe_ops.core.chips import CHIPS
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.deploy.package import write_package
from tbe_ops.deploy.tiny_models import graph_def, model_cases, onnx_model
from tbe_ops.deploy.toolkit import run_tool

# As if the kernel of an open FRACTAL_NZ case did not compile.
FAILING_ATC = """
import fake_atc
for case in json.load(open(options["singleop"])) if "singleop" in options else ():
    if case["input_desc"][0]["format"] == "FRACTAL_NZ" and -1 in case["input_desc"][0]["shape"]:
        sys.exit("ATC run failed\\nE40021: Failed to compile Op [norm]")
sys.exit(fake_atc.main(sys.argv[1:]))
"""

MSOPST = """
import fake_msopst, numpy as np
def spoil(results):
    {fault}
fake_msopst.main(sys.argv[1:], spoil)
"""

NPU_SMI = """
print("| npu-smi 24.1.0           Version: 24.1.0 |")
print("| NPU   Name     | Health        | Power(W) |")
print("| 0     910B2    | OK            | 93.6     |")
print("| 0              | 0000:C1:00.0  | 0        |")
"""


@pytest.fixture
def cann(monkeypatch, tmp_path):
    cann = FakeCann(monkeypatch, tmp_path).add_strict_tools()
    monkeypatch.setattr("tbe_ops.cli.check_npu.write_package", lambda folder, toolkit: loadable_package(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return cann


def add_npu(cann, fault="pass"):
    cann.add_tool("npu-smi", NPU_SMI)
    cann.add_tool("msopst", MSOPST.format(fault=fault))


def check(cli, *arguments):
    status, out, _ = cli("check", "--backend", "npu", "--json", *arguments)
    return status, json.loads(out)


def test_without_an_npu_it_compiles_and_claims_no_more(cli, cann, tmp_path):
    before = snapshot(cann.home)
    status, out, _ = cli("check", "rope", "--backend", "npu", "--soc", "310p3")
    assert status == 0 and "10 of 10 cases compiled" in out and "Nothing was run" in out and " ok" not in out
    assert "ATC compiled an ONNX model for Ascend310P3, with rope." in out and "ATC compiled a GraphDef" in out
    assert cann.calls("atc")[:1] == [
        [
            "--singleop=singleop.json",
            "--soc_version=Ascend310P3",
            "--output=models",
            "--precision_mode=must_keep_origin_dtype",
        ]
    ]
    assert snapshot(cann.home) == before and not list(tmp_path.glob("tbe-ops-check-*"))


def test_with_an_npu_every_case_is_run_and_judged(cli, cann):
    add_npu(cann)
    status, report = check(cli, "add_layer_norm", "gelu_matmul")
    assert status == 0 and report["npu"] == "Ascend910B2"
    checked = {"add_layer_norm", "add_row_norm", "norm_grad", "gelu_matmul", "activation_grad"}
    assert {row["operator"] for row in report["cases"]} == checked
    assert all(row["ran"] and 0 < row["mean_relative"] < row["mean_limit"] for row in report["cases"])
    products = [row["case"] for row in report["cases"] if row["operator"] == "gelu_matmul"]
    assert 2 * sum(case.endswith("one Vector core") for case in products) == len(products)
    unprecedented = [row["operator"] == "gelu_matmul" and "one Vector" not in row["case"] for row in report["cases"]]
    assert unprecedented == sorted(unprecedented)


def test_a_hung_tool_is_stopped_with_its_children_and_the_plainer_variant_is_named(cli, cann, monkeypatch, tmp_path):
    def impatient(command, **options):
        hangs = command[0].endswith("msopst") and options["variables"].get("TBE_OPS_VECTOR_CORES") == "2"
        return run_tool(command, **options | {"seconds": options["seconds"] / 100} if hangs else options)

    monkeypatch.setattr("tbe_ops.deploy.npu_check.run_tool", impatient)
    cann.add_tool("npu-smi", NPU_SMI)
    pid = tmp_path / "runner"
    hang = f"echo launched; sleep 600 & echo $! > {pid}; wait"
    (cann.home / "bin/msopst").write_text(f'#!/bin/sh\n[ "$TBE_OPS_VECTOR_CORES" != 2 ] || {{ {hang}; }}\n')
    status, report = check(cli, "gelu_matmul", "--timeout", 100)
    plain, *_, both = report["cases"]
    assert status == 1 and "left no result" in plain["faults"][0]
    assert "msopst did not finish within 1 s" in both["faults"][0] and "TBE_OPS_VECTOR_CORES=1" in both["faults"][0]
    assert "--timeout" in both["advice"][0] and "launched" in Path(both["log"]).read_text()
    for _ in range(500):
        with suppress(OSError):
            if Path(f"/proc/{int(pid.read_text())}/cmdline").read_bytes():  # empty once it has ended
                time.sleep(0.01)
                continue
        break
    else:
        pytest.fail("the tool's child still runs")


def test_a_hung_compiler_is_not_started_again_for_each_case(cli, cann, monkeypatch):
    def hang(command, **options):
        started.append(command)
        return run_tool(["sleep", "600"], seconds=0.01)

    started = []
    monkeypatch.setattr("tbe_ops.deploy.npu_check.run_tool", hang)
    status, report = check(cli, "rope", "--soc", "310P3")
    assert status == 1 and len(started) == 3  # the cases, and a model of each framework
    assert all("did not finish" in row["faults"][0] for row in report["cases"] + report["models"])


def test_another_chip_is_only_compiled_for(cli, cann):
    add_npu(cann)
    status, out, _ = cli("check", "rope", "--backend", "npu", "--soc", "910A")
    assert status == 0 and "this machine's NPU is an Ascend910B2" in out and not cann.calls("msopst")


@pytest.mark.slow
def test_a_compile_failure_is_traced_to_its_case(cli, cann):
    cann.add_tool("atc", FAILING_ATC)
    add_npu(cann)
    status, report = check(cli, "rms_norm")
    (failed,) = (row for row in report["cases"] if not row["passed"])
    assert status == 1 and "FRACTAL_NZ" in failed["case"] and "dynamic" in failed["case"] and not failed["compiled"]
    assert "E40021" in failed["faults"][0] and "did not compile" in failed["advice"][0]
    assert "--singleop" in Path(failed["log"]).read_text()
    assert sum(row["ran"] for row in report["cases"]) == len(report["cases"]) - 1


@pytest.mark.parametrize(
    ("fault", "result", "said"),
    [
        ("results[0].flat[3] = np.nan", "FAIL: accuracy", "NaN or infinity differs"),
        ("results[0] = results[0][:1]", "FAIL: run", "msopst left no result"),
        ("import no_such_module", "FAIL: run", "CANN's Python cannot import"),
        ("os.kill(os.getpid(), 9)", "FAIL: run", "killed by signal 9"),
    ],
)
def test_a_bad_run_fails_whatever_msopst_says(cli, cann, fault, result, said):
    add_npu(cann, fault)
    status, out, _ = cli("check", "rope", "--backend", "npu")
    assert status == 1 and out.count(result) == 12 and said in out and "logs are kept in" in out


def test_success_without_a_model_is_a_failure(cli, cann):
    cann.add_tool("atc", "print('ATC run success')")
    status, report = check(cli, "rope", "--soc", "310P3")
    assert status == 1 and not any(row["compiled"] for row in report["cases"])


def test_a_missing_tool_is_named(cli, cann):
    cann.add_tool("npu-smi", NPU_SMI)
    (cann.home / "bin/msopst").unlink()
    status, report = check(cli, "rope")
    assert status == 1 and report["error"].startswith("msopst is neither in")


def test_an_operator_that_the_chip_lacks_is_bad_input(cli, cann):
    assert check(cli, "rope", "--soc", "310B1") == (2, {"error": "Ascend310B1 cannot run rope", "status": 2})


def test_every_case_and_model_passes_the_strict_atc_on_every_family(cli, cann):
    families = {chip.short_name: chip.name for chip in CHIPS.values()}
    status, report = check(cli, *(f"--soc={name}" for name in families.values()))
    assert [row for row in report["cases"] + report["models"] if not row["passed"]] == []
    assert status == 0 and len(report["models"]) == 2 * len(families)


@pytest.mark.slow
def test_any_tmpdir_and_umask_will_do(cli, cann, monkeypatch, tmp_path):
    (tmp_path / "临时 files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "临时 files"))
    monkeypatch.setattr("tbe_ops.cli.check_npu.write_package", write_package)
    add_npu(cann)
    umask = os.umask(0o002)
    try:
        status, report = check(cli, "rope")
    finally:
        os.umask(umask)
    assert status == 0 and all(row["ran"] for row in report["cases"])


@pytest.mark.parametrize("framework", ["onnx", "tensorflow"])
def test_a_missing_parser_fails_though_every_case_compiles(cli, cann, monkeypatch, framework):
    def without_parser(folder, toolkit):
        vendor = loadable_package(folder)
        next(vendor.glob(f"framework/{framework}/*.so")).unlink()
        return vendor

    monkeypatch.setattr("tbe_ops.cli.check_npu.write_package", without_parser)
    status, report = check(cli, "rope", "--soc", "310P3")
    (failed,) = (row for row in report["cases"] + report["models"] if not row["passed"])
    assert status == 1 and failed["framework"] == framework and "No parser knows" in failed["advice"][0]
    assert "E19010" in Path(failed["log"]).read_text()


def test_the_frameworks_read_the_tiny_models():
    import onnx
    import tensorflow as tf

    cases = model_cases(chip_cases(CHIPS["Ascend910B2"]))
    model = onnx.load_from_string(onnx_model(cases))
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(graph_def(cases)).node}
    assert {node.op_type for node in model.graph.node} == {
        declaration.op_type for declaration in packaged_declarations().values()
    }
    declared = {value.name: value.type.tensor_type for value in model.graph.input}
    for case, node in zip(cases, model.graph.node, strict=True):
        twin = nodes[node.name]
        assert (twin.op, twin.input) == (node.op_type, node.input)
        for name, given in zip(node.input, case.given_inputs().values(), strict=True):
            assert [dim.dim_value for dim in declared[name].shape.dim] == list(given["shape"])
            assert tf.TensorShape(nodes[name].attr["shape"].shape) == given["shape"]
            assert onnx.helper.tensor_dtype_to_np_dtype(declared[name].elem_type).name == given["dtype"]
            assert tf.as_dtype(nodes[name].attr["dtype"].type).name == given["dtype"]
        for attribute in node.attribute:
            wanted, other = case.binding.attributes[attribute.name], twin.attr[attribute.name]
            other = list(other.list.i) if other.HasField("list") else getattr(other, other.WhichOneof("value"))
            wanted = wanted.encode() if isinstance(wanted, str) else pytest.approx(wanted)
            assert onnx.helper.get_attribute_value(attribute) == other == wanted
