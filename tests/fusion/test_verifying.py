"""`--verify` compares numbers, or says that it cannot and why."""

import numpy as np
import onnx
import pytest
from onnx_support import write

import tbe_ops as ops
from tbe_ops.fusion import verification
from tbe_ops.fusion.onnx.verification import verify

NORM = "y = LayerNormalization(x, gamma)"
OPEN = "(float[B, S, 4] x) => (float[B, S, 4] y)"


@pytest.fixture
def verified(tmp_path):
    def run(signature, body, weights=(), **options):
        path = write(tmp_path / "a.onnx", signature, body, **{"gamma": (4,), **dict(weights)})
        report = ops.fuse(path, tmp_path / "b.onnx", verify=True, **options)
        assert report.fused and report.verification.passed, report
        return report.verification

    return run


DECODER = """
    keys = Concat<axis=2>({past}, {new}) m = Cast<to=1>({mask}) weights = Unsqueeze(m, axes)
    scores = Mul(keys, weights) y = LayerNormalization(scores, gamma)
"""


@pytest.mark.parametrize(
    ("names", "total", "given", "expected"),
    [
        (("x", "attention_mask", "past_key_values.0.key"), "T", None, (2, 7, 12, 5)),
        (("x", "attention_mask", "past_key_values.0.key"), "S", None, (2, 7, 12, 5)),  # as old exports name it
        (("x", "attention_mask", "past"), "T", "ids:3,1", (3, 1, 6, 5)),
        (("x", "attention_mask", "past"), "T", "ids:1,4;attention_mask:1,20", (1, 4, 20, 16)),
        (("x", "attention_mask", "past"), "T", "past:1,1,0,4", (1, 7, 7, 0)),
        (("x", "arg1", "arg2"), "T", None, (2, 7, 12, 5)),
    ],
)
def test_a_decoder_with_a_cache(verified, names, total, given, expected):
    _, mask, past = names
    signature = f'(int64[B, S] ids, int64[B, {total}] {mask}, float[B, 1, P, 4] "{past}") => (float[B, 1, ?, 4] y)'
    body = "e = Gather(table, ids) new = Unsqueeze(e, one)" + DECODER.format(past=f'"{past}"', new="new", mask=mask)
    result = verified(signature, body, {"table": (2, 4), "one": [1], "axes": [1, 3]}, input_shape=given)
    batch, new, both, cached = expected
    assert result.inputs == {"ids": (batch, new), mask: (batch, both), past: (batch, 1, cached, 4)}


def test_the_users_inputs_and_shapes(verified, tmp_path):
    signature = "(float[B, S, 4] raw, float[B, S, 4] other) => (float[B, S, 4] y)"
    body = f"l = Log(raw) x = Add(l, other) {NORM}"
    np.savez(tmp_path / "inputs.npz", raw=np.random.default_rng(0).uniform(1, 2, (3, 5, 4)).astype(">f8"))
    assert verified(signature, body, inputs=tmp_path / "inputs.npz").inputs == {"raw": (3, 5, 4), "other": (3, 5, 4)}
    assert verified(OPEN, NORM, input_shape={"x": (5, -1, 4)}).inputs == {"x": (5, 7, 4)}
    assert onnx.load(tmp_path / "b.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "B"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.write_bytes(b"\x93NUMPY"), "not an .npz file"),
        (lambda path: np.savez(path), "no arrays"),
        (lambda path: np.savez(path, np.ones((1, 1, 4))), "'arr_0'; the model's inputs are x"),
        (lambda path: np.savez(path, x=np.ones((1, 5))), "the model has"),
        (lambda path: np.savez(path, x=np.full((1, 1, 4), 1e300)), "float32 cannot hold"),
        (lambda path: np.savez(path, x=np.full((1, 1, 4), "1")), "float32 cannot hold"),
        (lambda path: np.savez(path, x=np.full((1, 1, 4), None)), "cannot read"),
    ],
)
def test_unusable_inputs(verified, tmp_path, save, message):
    save(tmp_path / "inputs.npz")
    with pytest.raises(ops.ArgumentError, match=message):
        verified(OPEN, NORM, inputs=tmp_path / "inputs.npz")


STEP = "s = Add(h, x) o = LayerNormalization(s, gamma)"
LOOP = "<body = b(int64 i, bool c, float[3, 4] h) => (bool k, float[3, 4] o, float[3, 4] s) {" + STEP
SCAN = (
    "body = b(float[4] h, float[4] row) => (float[4] o, float[4] s) {s = Add(h, row) o = LayerNormalization(s, gamma)}"
)


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[3, 4] y, float[?, 3, 4] z", f"y, z = Loop(three, , x){LOOP} k = Identity(c)}}>"),
        ("float[3, 4] y, float[?, 3, 4] z", f"y, z = Loop(three, yes, x){LOOP} k = Less(i, one)}}>"),
        (
            "float[4] y, float[4, 3] z",
            f"y, z = Scan(gamma, x)<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1], {SCAN}>",
        ),
        ("seq(float[3, 4]) q", f"{NORM} q = SequenceConstruct(y, x)"),
        (
            "seq(float[3, 4]) q",
            "p = SequenceConstruct(x, x) q = SequenceMap(p)<body = b(float[3, 4] h) => (float[3, 4] o) {" + STEP + "}>",
        ),
        ("seq(map(int64, float)) q", f"{NORM} q = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1, 2, 3]>(y)"),
    ],
)
def test_loops_and_outputs_that_are_no_tensors(verified, tmp_path, outputs, body):
    signature, weights = f"(float[3, 4] x) => ({outputs})", {"three": 3, "one": 1, "yes": True}
    assert verified(signature, body, weights).unchecked == {}
    assert onnx.load(tmp_path / "b.onnx").graph.output == onnx.load(tmp_path / "a.onnx").graph.output
    other = write(tmp_path / "other.onnx", signature, body, gamma=[1.0, 2, 3, 4], **weights)
    assert not verify(other, tmp_path / "b.onnx", 1e-3).passed


BRANCHES = "y = If(flag)<then_branch = a() => (float[B, S, 4] p) {{p = {}}},"
BRANCHES += " else_branch = b() => (float[B, S, 4] q) {{q = {}}}>"
FUSABLE = "LayerNormalization(x, gamma)"


@pytest.mark.parametrize(
    ("signature", "body", "reason"),
    [
        (OPEN, f"n = {FUSABLE} y = Dropout(n, half, flag)", "output y is random"),
        (
            OPEN[:-1] + ", int64[3] s)",
            "s = Shape(x) l = Log(x) n = Sub(l, inf) y = LayerNormalization(n, gamma)",
            "NaN",
        ),
        (OPEN, BRANCHES.format("Neg(x)", FUSABLE), "no branch that has a fused node"),
        ("(bfloat16[2, 4] x) => (bfloat16[2, 4] y)", "g = Cast<to=16>(gamma) y = LayerNormalization(x, g)", "bfloat16"),
        (OPEN, f"n = {FUSABLE} y = Reshape(n, odd)", r"x \(2, 7, 4\); give others with --input-shape or --inputs"),
        ("(float[] x) => (float[] y)", NORM, "the rank of 'x'"),
    ],
)
def test_no_verdict(verified, tmp_path, signature, body, reason):
    with pytest.raises(ops.ToolchainError, match=f"^cannot verify: .*{reason}"):
        verified(signature, body, {"half": 0.5, "flag": True, "inf": np.inf, "odd": [11, 13, 4]})
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


@pytest.mark.parametrize(("dtype", "end"), [("int64", "y = Cast<to=7>(big)"), ("float", "s = Sin(big) y = Add(n, s)")])
def test_amplified_rounding_is_no_verdict_but_a_wrong_node_is(tmp_path, dtype, end):
    signature, body = f"(float[64, 64] x) => ({dtype}[64, 64] y)", f"n = {FUSABLE} big = Mul(n, gain) {end}"
    path = write(tmp_path / "a.onnx", signature, body, gamma=(64,), gain=1e5)
    with pytest.raises(ops.ToolchainError, match=r"cannot verify: output y differs .* a mere rounding"):
        ops.fuse(path, tmp_path / "b.onnx", verify=True)
    ops.fuse(path, tmp_path / "b.onnx")
    other = write(tmp_path / "other.onnx", signature, body, gamma=np.ones(64), gain=1e5)
    assert not verify(other, tmp_path / "b.onnx", 1e-3).passed


def test_masked_values_do_not_hide_an_error():
    expected, actual = ({"logits": np.float32([value, 2, -3.4e38])} for value in (1, -1))
    assert verification.compare(expected, actual, tolerance=1e-3).errors == {"logits": 1}


def test_what_was_not_checked_is_named(cli, tmp_path):
    body = BRANCHES.format(FUSABLE, FUSABLE) + " z = Dropout(y, half, flag)"
    path = write(tmp_path / "a.onnx", OPEN[:-1] + ", float[B, S, 4] z)", body, gamma=(4,), half=0.5, flag=True)
    status, out, err = cli("fuse", path, "-o", tmp_path / "b.onnx", "--verify")
    assert (status, err) == (0, "")
    assert "Not verified: z is random" in out and "in a branch that these inputs do not take" in out


def test_progress_on_a_large_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_MANY_BYTES", 16)
    path = write(tmp_path / "a.onnx", OPEN, NORM, gamma=(4,))
    status, _, err = cli("fuse", path, "-o", tmp_path / "b.onnx", "--verify", "--json")
    assert status == 0 and "[1/5] Verifying: running the original" in err and "fused model" in err
