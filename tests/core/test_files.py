"""Files that a command replaces, and writes that fail."""

import errno
import os
import resource
import stat
from contextlib import contextmanager

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.core.files import replacing

SHAPE = ("gelu_matmul", "--shape", "16,16,16")
WRITERS = {
    "run": ("run", "rms_norm", "x.npy", "-o"),
    "fuse": ("fuse", "model.onnx", "-o"),
    "tune": ("tune", *SHAPE, "-o"),
    "timeline": ("profile", *SHAPE, "--timeline"),
    "trace": ("profile", *SHAPE, "--trace"),
}
each_writer = pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    import onnx

    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((2, 8), "f4"))
    text = '<ir_version: 8, opset_import: ["": 17]> m (float[2, 8] x, float[8] g) => (float[2, 8] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = LayerNormalization(x, g) }"), "model.onnx")
    return tmp_path


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def permissions(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


@each_writer
def test_a_replaced_file_keeps_its_permissions_and_nothing_else_is_left(cli, folder, command):
    (old := folder / "old").touch()
    old.chmod(0o660)
    if os.geteuid() == 0:
        os.chown(old, 1234, 4321)
    os.utime(old, (0, 0))
    before = permissions(old)
    assert cli(*command, "old")[0] == 0
    assert permissions(old) == before and old.stat().st_size and old.stat().st_mtime
    assert sorted(os.listdir()) == ["model.onnx", "old", "x.npy"]


@each_writer
def test_a_failed_write_names_the_file_and_keeps_the_old_one(cli, folder, command):
    assert cli(*command, "result")[0] == 0
    before = (folder / "result").read_bytes()
    with files_limited_to(20):
        status, _, errors = cli(*command, "result")
    assert status == 1 and "cannot write" in errors and "result: " in errors
    assert (folder / "result").read_bytes() == before
    assert sorted(os.listdir()) == ["model.onnx", "result", "x.npy"]


def test_a_package_keeps_its_folders_mode_and_a_failed_write_names_it(cli, tmp_path):
    command, vendor = ("package", "--sources-only", "-o", f"{tmp_path}/new/"), tmp_path / "new/vendors/tbe_ops"
    assert cli(*command)[0] == 0
    vendor.chmod(0o700)
    assert cli(*command)[0] == 0 and permissions(vendor)[0] == 0o700
    with files_limited_to(20):
        assert f"cannot write {vendor}: " in cli(*command)[2]


@pytest.mark.parametrize("name", ["new/", "new/.", ""])
def test_a_folders_name_makes_no_file(cli, folder, name):
    for command in (*WRITERS.values(), ("convert", "model.onnx", "--soc", "910B1", "--dry-run", "-o")):
        status, _, errors = cli(*command, name)
        assert status == 2 and "names a folder" in errors
    with pytest.raises(ops.ArgumentError, match="names a folder"):
        ops.fuse("model.onnx", name)
    assert sorted(os.listdir()) == ["model.onnx", "x.npy"]


def test_the_draft_of_a_private_file_is_private_and_a_new_file_is_ordinary(tmp_path):
    (tmp_path / "private").touch(0o600)
    with replacing(tmp_path / "private") as draft:
        assert permissions(draft)[0] == 0o600
    (tmp_path / "ordinary").touch()
    with replacing(tmp_path / "new"):
        pass
    assert permissions(tmp_path / "new") == permissions(tmp_path / "ordinary")


def test_a_failure_about_another_file_keeps_that_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as raised, replacing(tmp_path / "new"):
        (tmp_path / "absent").read_bytes()
    assert raised.value.errno == errno.ENOENT and not os.listdir(tmp_path)
