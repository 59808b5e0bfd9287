"""`tbe-ops fuse` on ONNX files: its output, its refusals, and what it does to the files around it."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_support import write

from tbe_ops.fusion.verification import compare
from tbe_ops.operators.products import patterns

ROWS = "(float[B, 64] x) => (float[B, 64] y)"
BODY = "n = LayerNormalization(x, gamma) g = Gelu(n) z = Gemm(g, w) h = Gelu(z) y = Gemm<alpha=2.0>(h, w)"


def make_model(path, *, external=False, w=(64, 64)):
    write(path, ROWS, BODY, opset=20, gamma=(64,), w=w)
    if external:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_prints_the_report(cli, tmp_path):
    status, out, err = cli("fuse", make_model(tmp_path / "模型 1.onnx"), "-o", tmp_path / "融合 1.onnx", "--verify")
    assert status == 0
    for line in ("Fused 1 GeluMatMul, 1 LayerNorm.", "No FusedGeluMatMul at y: Gemm has alpha = 2", "Verified"):
        assert line in out
    assert "opset 20" in err


def test_json(cli, tmp_path):
    status, out, _ = cli("fuse", make_model(tmp_path / "a.onnx"), "-o", tmp_path / "b.onnx", "--verify", "--json")
    report = json.loads(out)
    assert status == 0 and report["verification"]["passed"]
    assert report["totals"] == {"GeluMatMul": 1, "LayerNorm": 1}
    assert report["inputs"] == {"x": [-1, 64]}
    assert report["near_misses"] == [{"node": "y", "operator": "FusedGeluMatMul", "reason": "Gemm has alpha = 2"}]


def test_a_wrong_rewrite_fails_verification_and_leaves_nothing(cli, tmp_path, monkeypatch):
    def transposing(step, matches=patterns.matches):
        return [each.but(attributes={**each.attributes, "transpose_w": True}) for each in matches(step)]

    monkeypatch.setattr(patterns, "matches", transposing)
    model = make_model(tmp_path / "a.onnx", external=True)
    (tmp_path / "b.onnx").write_text("earlier")
    before = contents(tmp_path)
    status, out, _ = cli("fuse", model, "-o", tmp_path / "b.onnx", "--verify")
    assert status == 1 and "FAILED" in out
    assert contents(tmp_path) == before


@pytest.mark.parametrize("actual", [[1.0, np.nan], [1.0, 2.1], [1.0]])
def test_comparison_notices(actual):
    assert not compare({"y": np.array([1.0, 2.0])}, {"y": np.array(actual)}, tolerance=1e-3).passed


def edit(change):
    def damage(path):
        model = onnx.load(path, load_external_data=False)
        change(model)
        path.write_bytes(model.SerializeToString())

    return damage


def relocate(location):
    return edit(lambda model: setattr(model.graph.initializer[1].external_data[0], "value", location))


def link_outside(path):
    data = path.with_name("a.onnx.data")
    data.symlink_to(data.replace(path.parent.parent / "moved.data"))


DAMAGE = {
    "missing": (lambda path: path.unlink(), "cannot read"),
    "empty": (lambda path: path.write_bytes(b""), "empty"),
    "zip": (lambda path: path.write_bytes(b"PK\x03\x04"), "not a model"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
    "name": (lambda path: path.write_bytes(path.read_bytes().replace(b"model", b"\xffodel")), "utf-8"),
    "opset": (edit(lambda model: setattr(model.opset_import[0], "version", 99)), "opset 99"),
    "short tensor": (edit(lambda model: setattr(model.graph.initializer[0], "raw_data", b"abc")), "gamma"),
    "lost node": (edit(lambda model: model.graph.node.pop(0)), "nothing computes"),
    "lost last node": (edit(lambda model: model.graph.node.pop()), "nothing computes"),
    "lost operand": (edit(lambda model: model.graph.node[2].input.pop()), "damaged"),
    "cycle": (edit(lambda model: model.graph.node[0].input.append("y")), "damaged"),
    "data missing": (lambda path: path.with_name("a.onnx.data").unlink(), "missing"),
    "data truncated": (lambda path: path.with_name("a.onnx.data").write_bytes(b"abc"), "does not hold"),
    "data above": (relocate("../a.onnx.data"), "outside"),
    "data absolute": (lambda path: relocate(f"{path}.data")(path), "outside"),
    "data linked": (link_outside, "outside"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_refuses_a_damaged_model(cli, tmp_path, damage, message):
    folder = tmp_path / "model"
    folder.mkdir()
    model = make_model(folder / "a.onnx", external=True)
    damage(model)
    (folder / "b.onnx").write_text("earlier")
    before = contents(folder)
    status, _, err = cli("fuse", model, "-o", folder / "b.onnx")
    assert status == 2 and str(model) in err and message in err.replace(str(tmp_path), "")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.onnx -o a.onnx", "the model itself"),
        ("a.onnx -o a.onnx.data", "holds the weights"),
        ("a.onnx -o nowhere/b.onnx", "no folder nowhere"),
        ("a.onnx -o b.onnx --for tensorflow", "atc or onnxruntime"),
        ("a.onnx -o b.onnx --soc Ascend910B", "ambiguous"),
        ("fused.onnx -o b.onnx", "already fused"),
        (". -o b.onnx", "is a folder"),
    ],
)
def test_refuses_bad_arguments(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli("fuse", make_model(tmp_path / "a.onnx", external=True), "-o", "fused.onnx")[0] == 0
    before = contents(tmp_path)
    status, _, err = cli("fuse", *arguments.split())
    assert status == 2 and message in err
    assert contents(tmp_path) == before


def test_verification_refuses_an_input_past_its_limit(cli, tmp_path):
    model = write(tmp_path / "a.onnx", ROWS.replace("B", "99999999999"), BODY, opset=20, gamma=(64,), w=(64, 64))
    status, _, err = cli("fuse", model, "-o", tmp_path / "b.onnx", "--verify")
    assert status == 2 and "limit of 2^28" in err and list(contents(tmp_path)) == ["a.onnx"]


def test_a_missing_library_is_named_with_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tbe_ops.fusion.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, err = cli("fuse", make_model(tmp_path / "a.onnx"), "-o", tmp_path / "b.onnx")
    assert status == 1 and "needs onnxscript: pip install onnx " in err


def test_external_data_is_copied_and_never_overwritten(cli, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    first = make_model(tmp_path / "a.onnx", external=True)
    second = make_model(tmp_path / "b.onnx", external=True, w=np.eye(64))
    inputs, data = contents(tmp_path), []
    for model in (first, first, second):
        assert cli("fuse", model, "-o", folder / "c.onnx", "--for", "onnxruntime", "--verify")[0] == 0
        data.append({name: content for name, content in contents(folder).items() if name != "c.onnx"})
    assert list(data[0]) == ["c.onnx.data"] and data[1] == data[0]
    assert len(data[2]) == 2 and data[2].items() > data[0].items()
    assert contents(tmp_path) == inputs
    (w,) = (tensor for tensor in onnx.load(folder / "c.onnx").graph.initializer if tensor.name == "w")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(w), np.eye(64))


GROWTH = """
import re, sys, tbe_ops as ops
assert "tbe_ops.fusion" not in sys.modules and "onnx" not in sys.modules
import tbe_ops.fusion.onnx
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
ops.fuse(*sys.argv[1:])
print(peak() - before)
"""


@pytest.mark.parametrize(("external", "limit"), [(False, 2.2), (True, 0.5)])
def test_memory_and_lazy_import(tmp_path, external, limit):
    weights = {f"w{i}": np.zeros((2048, 2048), "float32") for i in range(8)}
    body = " ".join(f"g{i} = Gelu(x{i}) x{i + 1} = MatMul(g{i}, w{i})" for i in range(8))
    path = write(tmp_path / "a.onnx", "(float[B, 2048] x0) => (float[B, 2048] x8)", body, opset=20, **weights)
    size = path.stat().st_size
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    growth = subprocess.check_output([sys.executable, "-c", GROWTH, path, tmp_path / "b.onnx"], timeout=120)
    assert int(growth) < limit * size
