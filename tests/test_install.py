"""The pack works outside the checkout, installed from a wheel and from a git URL. No test here needs a network."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tbe_ops.operators.registry import framework_operators

ROOT = Path(__file__).parents[1]
SHIPPED = {"tbe_ops": "tbe_ops", "impl": "tbe_ops/impl", "op_info": "tbe_ops/op_info"}


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in (*SHIPPED, "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, with no warning."""
    folder = tmp_path_factory.mktemp("dist")
    result = run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    assert "Warning" not in result.stdout + result.stderr
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, repository, wheel, tmp_path_factory):
    """A new environment that holds the pack and borrows its dependencies from this one."""
    folder = tmp_path_factory.mktemp("new environment")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # A directory named in a .pth file has its own .pth files ignored, and so the editable install stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    source = wheel if request.param == "wheel" else f"git+{repository.as_uri()}"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"
    run(folder / "bin/python", "-m", "pip", "install", *options, source, cwd=folder)
    return folder, packages


def check(folder, *operators):
    result = run(folder / "bin/tbe-ops", "check", *operators, "--json", cwd=folder, TBE_OPS_CACHE=str(folder / "cache"))
    report = json.loads(result.stdout)
    assert report["passed"]
    return {case["operator"] for case in report["cases"]}


def test_the_wheel_holds_every_source_file_and_nothing_else(repository, wheel):
    tracked = [name.partition("/") for name in run("git", "ls-files", *SHIPPED, cwd=repository).stdout.splitlines()]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"{SHIPPED[top]}/{rest}" for top, _, rest in tracked}


def test_only_tbe_ops_is_installed(installed):
    """A top-level impl or tbe would shadow CANN's."""
    _, packages = installed
    assert {path.name for path in packages.iterdir() if path.suffix not in (".pth", ".dist-info")} == {"tbe_ops"}


def test_importing_loads_neither_pytorch_nor_the_compiler(installed):
    folder, packages = installed
    script = "import sys, tbe_ops; print(tbe_ops.__file__, *sys.modules, sep='\\n')"
    location, *modules = run(folder / "bin/python", "-c", script, cwd=folder).stdout.splitlines()
    assert Path(location).is_relative_to(packages)
    assert not {"torch", "tvm", "ml_dtypes"} & set(modules)


def test_one_operator_compiles_and_passes_its_check(installed):
    folder, _ = installed
    assert check(folder, "rope") == {"rope"}


@pytest.mark.slow
def test_the_whole_check_passes(installed):
    folder, _ = installed
    assert check(folder) == set(framework_operators())
