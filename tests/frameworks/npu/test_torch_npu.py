"""PyTorch on an NPU, with the real torch_npu. The tests themselves are in on_npu_*.py, and run in its environment."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import npu_environment
import pytest

sys.path.append(str(npu_environment.ROOT / "tests/deploy"))
from fake_cann import FakeCann, loadable_package

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(pytestconfig):
    return npu_environment.install_wheel(pytestconfig.cache.mkdir("torch_npu"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Runs Python with these arguments, on a machine with that chip and the vendor package."""
    folder = tmp_path_factory.mktemp("npu")
    npu_environment.build_toolkit(folder / "cann", wheel)
    vendor = loadable_package(folder)

    def run(soc, *arguments, **variables):
        given = npu_environment.variables(wheel, folder / "cann", soc) | {"ASCEND_CUSTOM_OPP_PATH": str(vendor)}
        command, environment = [sys.executable, *arguments], os.environ | given | variables
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3600)
        assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-5000:]
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("soc", "file", "variables"),
    [
        ("Ascend910B2", "on_npu_eager.py", {}),
        ("Ascend910B2", "on_npu_graphs.py", {}),
        ("Ascend910B2", "on_npu_models.py", {}),
        ("Ascend310P3", "on_npu_eager.py", {"TASK_QUEUE_ENABLE": "0"}),
        ("Ascend310B1", "on_npu_models.py", {}),
    ],
)
def test_in_the_environment_of_torch_npu(python, soc, file, variables):
    options = ["--tb=short", "--disable-warnings", "--show-capture=stderr", "-p", "no:cacheprovider"]
    python(soc, "-m", "pytest", "-q", *options, npu_environment.HERE / file, **variables)


def test_the_manuals_example_runs(python):
    manual = (npu_environment.ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```py\n(.*?)^```$", manual, re.MULTILINE | re.DOTALL)
    printed = python(
        "Ascend910B2", "-c", example + "import fake_acl; print([each.op_type for each in fake_acl.launches])"
    )
    assert "'FusedNormGrad'" in printed and "'FusedRowNorm'" in printed


def test_without_the_package_a_function_says_so_and_a_patched_layer_is_stock(python):
    script = """
import pytest, torch
import tbe_ops, tbe_ops.torch as fused

x, model = torch.randn(2, 32), torch.nn.Sequential(torch.nn.LayerNorm(32))
expected = model(x)
with pytest.raises(tbe_ops.ToolchainError, match="not installed in .*: run `tbe-ops install`"):
    fused.layer_norm(x.npu())
assert fused.patch(model).swapped
with pytest.warns(RuntimeWarning, match="leaves the layers on the NPU to PyTorch, as the operators are not installed"):
    torch.testing.assert_close(model.npu()(x.npu()).cpu(), expected)
"""
    python("Ascend910B2", "-c", script, ASCEND_CUSTOM_OPP_PATH="")


def test_with_jit_compilation_left_off_a_910b_cannot_build_a_norm(python):
    """The stand-in has the trap that the extension avoids."""
    script = """
import pytest, torch
import tbe_ops.torch as fused

torch.npu.set_option = lambda options: None
with pytest.raises(RuntimeError, match="the size of its axis 1 must be known"):
    fused.layer_norm(torch.randn(2, 32).npu())
"""
    python("Ascend910B2", "-c", script, TASK_QUEUE_ENABLE="0")


def test_check_tries_both_routes(wheel, cli, monkeypatch, tmp_path):
    npu_environment.build_toolkit(tmp_path / "acl", wheel)
    cann = FakeCann(monkeypatch, tmp_path).add_strict_tools()
    cann.add_tool("npu-smi", 'print("| 0     910B2    | OK            | 93.6     |")')
    for name, value in npu_environment.variables(wheel, tmp_path / "acl", "Ascend910B2").items():
        if not name.startswith("ASCEND"):
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("ASCEND_OPP_PATH", str(cann.home / "opp"))
    for folder in ("runtime", "compiler"):
        (cann.home / folder).mkdir()
    (cann.home / "lib64/libascendcl.so").symlink_to(tmp_path / "acl/lib64/libascendcl.so")
    monkeypatch.delenv("CXX")
    monkeypatch.setattr("tbe_ops.cli.check_npu.write_package", lambda folder, toolkit: loadable_package(folder))
    monkeypatch.syspath_prepend(wheel)

    status, out, _ = cli("check", "rms_norm", "--backend", "npu", "--json")
    rows = json.loads(out)["torch_npu"]
    assert status == 0, [Path(row["log"]).read_text() for row in rows if row["log"]][:1]
    tried = {(row["route"], row["operator"]) for row in rows if row["mean_relative"] < row["mean_limit"]}
    assert tried == {(route, name) for route in ("eager", "graph") for name in ("rms_norm", "norm_grad")}
