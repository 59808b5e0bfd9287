"""For ATC and a chip, a norm over an open number of rows becomes the chip's form of it. Reports still name the norm."""

import onnx
import pytest
from onnx_support import op_types, write

import tbe_ops as ops
from tbe_ops.fusion.report import AlreadyFusedError

BOTH_NORMS = """
    n = LayerNormalization(x, gamma, gamma)
    s = Add(n, x)
    square = Mul(s, s)
    mean = ReduceMean<axes = [-1]>(square)
    safe = Add(mean, epsilon)
    rms = Sqrt(safe)
    unit = Div(s, rms)
    y = Mul(unit, gamma)
"""


def both_norms(folder, rows="B"):
    signature = f"(float[{rows}, 64] x) => (float[{rows}, 64] y)"
    return write(folder / "model.onnx", signature, BOTH_NORMS, gamma=(64,), epsilon=1e-5)


def centres(path):
    nodes = onnx.load(path).graph.node
    return [(node.op_type, each.i) for node in nodes for each in node.attribute if each.name == "centre"]


def test_open_rows_take_the_form_and_verify(tmp_path):
    report = ops.fuse(both_norms(tmp_path), tmp_path / "fused.onnx", soc="310P3", verify=True)
    assert report.verification.passed
    assert report.fused == {"FusedAddRmsNorm": 1, "FusedLayerNorm": 1}
    assert centres(tmp_path / "fused.onnx") == [("FusedRowNorm", 1), ("FusedAddRowNorm", 0)]
    with pytest.raises(AlreadyFusedError) as raised:
        ops.fuse(tmp_path / "fused.onnx", tmp_path / "again.onnx")
    assert raised.value.report.fused == report.fused


@pytest.mark.parametrize(
    ("rows", "options"), [(8, {"soc": "310P3"}), ("B", {}), ("B", {"soc": "310P3", "target": "onnxruntime"})]
)
def test_otherwise_the_types_stay(tmp_path, rows, options):
    ops.fuse(both_norms(tmp_path, rows), tmp_path / "fused.onnx", **options)
    assert op_types(tmp_path / "fused.onnx") == ["FusedLayerNorm", "FusedAddRmsNorm"]


def test_other_axes_keep_their_type(tmp_path):
    signature, body = "(float[B, 4, 8] x) => (float[B, 4, 8] y)", "y = LayerNormalization<axis = 1>(x, gamma)"
    ops.fuse(write(tmp_path / "model.onnx", signature, body, gamma=(4, 8)), tmp_path / "fused.onnx", soc="910B2")
    assert op_types(tmp_path / "fused.onnx") == ["FusedLayerNorm"]


def test_a_fused_model_takes_the_form_when_it_is_converted(cli, tmp_path):
    fused, kept = tmp_path / "fused.onnx", tmp_path / "kept.onnx"
    ops.fuse(both_norms(tmp_path), fused)
    status, out, _ = cli("convert", fused, "-o", tmp_path / "m.om", "--soc", "910B2", "--dry-run")
    assert status == 0 and "--keep-fused --soc Ascend910B2" in out
    assert cli("fuse", fused, "-o", kept, "--keep-fused", "--soc", "910B2")[0] == 0
    assert centres(kept) == [("FusedRowNorm", 1), ("FusedAddRowNorm", 0)]
    status, out, _ = cli("convert", kept, "-o", tmp_path / "m.om", "--soc", "910B2", "--dry-run")
    assert status == 0 and "tbe-ops fuse" not in out


def test_a_form_has_no_function_or_command(cli):
    assert not hasattr(ops, "row_norm")
    assert "row_norm" not in cli("run", "--help")[1]
