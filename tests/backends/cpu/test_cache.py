"""The kernel cache, seen from fresh processes as a user would see it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tbe_ops.backends.cpu import kernels
from tbe_ops.native import cache, host

PROGRAM = """
import json, sys
import numpy as np
import tbe_ops as ops
y = ops.rms_norm(np.array([3, 4], "float32"))
print(json.dumps({"y": y.tolist(), "compilations": ops.stats()["compilations"], "modules": sorted(sys.modules)}))
"""


def start(root, program=PROGRAM, **environment):
    environment = {**os.environ, "TBE_OPS_CACHE": str(root), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program], env=environment, text=True, **pipes)


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    report = json.loads(output)
    assert report["y"] == pytest.approx([0.8485, 1.1314], abs=1e-4)
    return {**report, "errors": errors}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that three processes raced to fill, and their reports."""
    root = tmp_path_factory.mktemp("cache") / "a folder 缓存"
    return root, [finish(process) for process in [start(root) for _ in range(3)]]


@pytest.fixture
def root(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "copy")


def kernel_file(root):
    (path,) = root.glob("*/fused_rms_norm-*.so")
    return path


def test_racing_processes_leave_one_private_entry_each_for_the_kernel_and_the_launcher(filled):
    (folder,) = filled[0].iterdir()
    assert sorted(path.name.split("-")[0] for path in folder.iterdir()) == ["fused_rms_norm", "launcher"]
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])


def test_compiling_does_not_import_pytorch(filled):
    assert any("tvm" in report["modules"] for report in filled[1])
    assert not any("torch" in report["modules"] for report in filled[1])


def test_a_cached_kernel_needs_neither_tvm_nor_a_c_compiler(root):
    report = finish(start(root, CC="no-such-compiler"))
    assert report["compilations"] == 0
    assert not {"tvm", "tvm_ffi", "torch"} & set(report["modules"])


def test_a_truncated_kernel_and_launcher_are_rebuilt(root):
    for path in root.glob("*/*.so"):
        path.write_bytes(path.read_bytes()[:3000])
    assert finish(start(root))["compilations"] == 1
    assert finish(start(root))["compilations"] == 0


def test_a_process_killed_while_compiling_leaves_a_usable_cache(root, tmp_path):
    kernel_file(root).unlink()
    reached, linker = tmp_path / "reached", tmp_path / "linker"
    linker.write_text(f'#!/bin/sh\nfor last; do :; done\necho half > "$last"\ntouch "{reached}"\nsleep 2\n')
    linker.chmod(0o700)
    process = start(root, CC=str(linker), TMPDIR=str(tmp_path))
    while not reached.exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert finish(start(root))["compilations"] == 1


def test_a_missing_c_compiler_is_named(tmp_path):
    _, errors = start(tmp_path, CC="no-such-compiler").communicate(timeout=300)
    assert "ToolchainError: no C compiler found" in errors


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5", "100000"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("TBE_OPS_THREADS", setting)
    with pytest.raises(ValueError, match=f"TBE_OPS_THREADS is '{setting}'"):
        host.thread_count()


def test_another_cpu_has_other_keys(monkeypatch):
    keys = set()
    for isa in host.INSTRUCTION_SETS:
        monkeypatch.setattr(host, "instruction_set", lambda isa=isa: isa)
        keys.add(kernels.toolchain_key())
    assert len(keys) == len(host.INSTRUCTION_SETS)


def test_changed_source_changes_the_digest(tmp_path):
    for name, text in (("before", "a = 1"), ("after", "a = 2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "operator.py").write_text(text)
    assert cache.source_digest(tmp_path / "before") != cache.source_digest(tmp_path / "after")


class TestEntries:
    """`fetch` with a file of text in place of a library."""

    @pytest.fixture(autouse=True)
    def _own_cache(self, monkeypatch, tmp_path):
        monkeypatch.setenv("TBE_OPS_CACHE", str(tmp_path / "cache"))
        self.builds = 0

    def fetch(self, key="key"):
        def build(path):
            self.builds += 1
            path.write_text(f"library for {key}")

        content = cache.fetch("test", key, build, lambda path: path.read_bytes())
        assert content.startswith(f"library for {key}".encode())

    def entry(self):
        (path,) = cache.directory().iterdir()
        return path

    @pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"L" + data[1:]])
    def test_damage_is_rebuilt(self, damage):
        self.fetch()
        self.entry().write_bytes(damage(self.entry().read_bytes()))
        self.fetch()
        self.fetch()
        assert self.builds == 2

    def test_an_entry_under_another_name_is_not_loaded(self):
        self.fetch("first")
        first = self.entry()
        content = first.read_bytes()
        first.unlink()
        self.fetch("second")
        self.entry().write_bytes(content)
        self.fetch("second")
        assert self.builds == 3

    def test_a_folder_that_others_can_write_is_not_trusted(self):
        self.fetch()
        cache.directory().chmod(0o777)
        with pytest.warns(RuntimeWarning, match="other users can write to it"):
            self.fetch()
        assert self.builds == 2

    def test_a_cache_that_cannot_be_made_only_warns(self, tmp_path):
        (tmp_path / "cache").write_text("a file is in the way")
        with pytest.warns(RuntimeWarning, match="set TBE_OPS_CACHE"):
            self.fetch()

    def test_a_full_disk_only_warns_and_leaves_no_draft(self, monkeypatch):
        def fail(descriptor):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", fail)
        with pytest.warns(RuntimeWarning, match="No space left"):
            self.fetch()
        assert not list(cache.directory().iterdir())
