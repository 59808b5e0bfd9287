"""What the commands share: the files that they write, and the terminals that they print to."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tbe_ops.cli import main

WRITERS = {
    "run": "run rms_norm x.npy -o",
    "fuse": "fuse a.onnx -o",
    "profile": "profile rope --shape 1,8,2,16 --trace",
    "tune": "tune gelu_matmul --shape 16,16,16 -o",
    "convert": "convert a.onnx --soc 910B2 --dry-run -o",
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((3, 8), "float32"))
    text = '<ir_version: 8, opset_import: ["": 17]> model (float[2] x) => (float[2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), "a.onnx")


@pytest.mark.parametrize("command", WRITERS)
def test_an_unusable_output_is_refused(cli, command):
    os.mkfifo("pipe.om")
    Path("loop.om").symlink_to("loop.om")
    before = sorted(os.listdir())
    reasons = {
        "pipe.om": "not a regular file",
        "": "not a regular file",
        "loop.om": "symbolic links",
        "absent/a.om": "no folder absent",
        "x.npy/a.om": "Not a directory",
        "a" * 300: "too long",
    }
    for output, reason in reasons.items():
        status, out, err = cli(*WRITERS[command].split(), output)
        assert (status, out) == (2, "") and output in err and reason in err
    assert sorted(os.listdir()) == before and Path("pipe.om").is_fifo()


@pytest.mark.parametrize("output", ["x.npy", "new.npy"], ids=["file", "folder"])
def test_what_is_read_only_is_refused(cli, monkeypatch, output):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root could write anywhere
    status, _, err = cli(*WRITERS["run"].split(), output)
    assert status == 2 and "read-only" in err


@pytest.mark.parametrize("command", ["run", "fuse", "profile", "tune"])
def test_an_output_that_is_a_link_stays_one(cli, command):
    Path("link").symlink_to("结果 1")
    assert cli(*WRITERS[command].split(), "link")[0] == 0
    assert Path("link").is_symlink() and Path("结果 1").stat().st_size


@pytest.mark.parametrize("encoding", ["gbk", "ascii", "utf-8"])
def test_any_terminal_can_show_a_report(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    name = b"\xcb\xe3.json"  # GBK, and no UTF-8
    assert main([*WRITERS["profile"].split(), os.fsdecode(name)]) == 0
    assert encoding == "ascii" or name in sys.stdout.buffer.getvalue()  # click rewraps an ASCII stream
