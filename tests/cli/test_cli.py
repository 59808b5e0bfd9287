"""The entry point, `check` and `doctor`."""

import json
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops._version import __version__
from tbe_ops.cli import COMMANDS
from tbe_ops.core.errors import ToolchainError
from tbe_ops.operators import judging as check
from tbe_ops.operators.registry import framework_operators, operators


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tbe_ops", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.fixture
def replace_rms_norm(monkeypatch):
    monkeypatch.setattr("tbe_ops.operators.judging.operators", lambda: ["rms_norm"])
    return lambda function: monkeypatch.setattr(operators()["rms_norm"], "function", function)


def test_version(cli):
    assert cli("--version") == (0, f"tbe-ops {__version__}\n", "")


def test_the_module_exits_with_the_commands_status():
    result = subprocess.run([sys.executable, "-m", "tbe_ops", "nothing"], capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "nothing" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(cli, command):
    assert command in cli("--help")[1]
    status, out, _ = cli(command, "--help")
    assert status == 0 and "--json" in out
    status, out, _ = cli(command, "--json", "--no-such-option")
    assert status == 2 and "--no-such-option" in json.loads(out)["error"]


@pytest.mark.parametrize("command", ["--help", "doctor"])
def test_no_compiler_or_framework_is_imported(command):
    imported = imported_by(command)
    assert "click" in imported
    assert not imported & {"tvm", "torch", "tensorflow", "mindspore", "onnx", "onnxruntime"}


def test_check_passes_every_operator(cli):
    status, out, err = cli("check", "--json")
    report = json.loads(out)
    assert (status, report["passed"]) == (0, True)
    assert {case["operator"] for case in report["cases"]} == set(framework_operators())
    assert all(0 < case["mean_relative"] < case["mean_limit"] for case in report["cases"])
    assert f"[1/{len(report['cases'])}]" in err


def test_check_prints_a_row_for_each_case_of_the_operators_named(cli):
    status, out, _ = cli("check", "rope")
    assert status == 0 and "rms_norm" not in out
    assert [line.split()[-1] for line in out.splitlines() if "rope" in line] == ["ok"] * len(check.plan(["rope"]))


def test_check_refuses_an_unknown_operator(cli):
    status, out, err = cli("check", "softmax")
    assert (status, out) == (2, "")
    assert "softmax" in err and "layer_norm" in err


def test_check_does_not_pass_over_a_chip(cli):
    status, _, err = cli("check", "--soc", "910B2")
    assert status == 2 and "--backend sim" in err


def test_check_fails_a_wrong_result(cli, replace_rms_norm):
    replace_rms_norm(lambda **arguments: ops.rms_norm(**arguments, epsilon=0.1))
    status, out, _ = cli("check")
    assert status == 1 and "FAIL rms_norm float32" in out


def test_check_fails_dirty_padding_and_nan_in_strict_json(cli, replace_rms_norm):
    def dirty(**arguments):
        y = ops.rms_norm(**arguments)
        (y.data if isinstance(y, ops.Tensor) else y).flat[-1] = np.nan
        return y

    replace_rms_norm(dirty)
    status, out, _ = cli("check", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (status, report["passed"]) == (1, False)
    cases = [case for case in report["cases"] if case["operator"] == "rms_norm"]
    assert not any(case["passed"] for case in cases)
    assert cases[-1]["faults"] == ["padding is not zero"]


@pytest.mark.parametrize(
    ("error", "expected"), [(ToolchainError, 1), (ops.ArgumentError, 2), (OSError, 1), (ZeroDivisionError, 1)]
)
def test_an_error_is_one_message_and_a_status(cli, replace_rms_norm, error, expected):
    def failing(**_):
        raise error("the cause")

    replace_rms_norm(failing)
    status, out, err = cli("check")
    assert (status, out) == (expected, "") and "the cause" in err
    status, out, _ = cli("check", "--json")
    assert status == json.loads(out)["status"] == expected and "the cause" in json.loads(out)["error"]


def test_doctor_reports_what_is_here(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TBE_OPS_CACHE", str(tmp_path / "[red]缓存"))
    status, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    assert (status, report["problems"], report["cache"]["kernels"]) == (0, [], 0)
    assert report["frameworks"]["torch"] == metadata.version("torch")
    text = cli("doctor")[1]
    assert str(tmp_path / "[red]缓存") in text and report["cpu"]["features"] in text


@pytest.mark.parametrize(("variable", "folder"), [("ASCEND_HOME_PATH", ""), ("ASCEND_OPP_PATH", "/opp/")])
def test_doctor_finds_cann(cli, monkeypatch, tmp_path, variable, folder):
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "opp").mkdir()
    (tmp_path / "opp/version.info").write_bytes(b"Version=7.7.0.1.238\r\nversion_dir=8.1.RC1\r\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/atc").touch(0o700)
    monkeypatch.setenv(variable, f"{tmp_path}{folder}")
    assert json.loads(cli("doctor", "--json")[1])["cann"] == {
        "path": str(tmp_path),
        "found_by": variable,
        "version": "8.1.RC1",
        "atc": str(tmp_path / "bin/atc"),
    }


def test_doctor_says_why_cann_was_not_found(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("ASCEND_OPP_PATH", raising=False)
    monkeypatch.delenv("ASCEND_CUSTOM_OPP_PATH", raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    status, out, _ = cli("doctor")
    assert status == 0 and "ASCEND_HOME_PATH points to" in out


def test_doctor_fails_without_a_c_compiler(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))
    status, out, _ = cli("doctor")
    assert status == 1 and "no C compiler" in out
