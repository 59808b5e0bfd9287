"""What `fuse` chooses to put in, and what it says of the gain."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import fuse_and_verify, op_types, write

import tbe_ops as ops
from tbe_ops.fusion import timing
from tbe_ops.operators.products import payoff
from tbe_ops.operators.products.profile import ProductCall, fused_and_unfused_us, profile

PRODUCT = "g = Gelu(x) y = MatMul(g, w)"
BLOCK = "s = Add(x, x) n = LayerNormalization(s, gamma) m = LayerNormalization(n, gamma) g = Gelu(m) y = MatMul(g, w)"
WINS = (256, 64)  # K and N. On a 310P3 it is modelled to win


def product(folder, w, rows="B", dtype="float16", body=PRODUCT, **weights):
    k, n = w if isinstance(w, tuple) else w.shape
    kind = dtype.replace("float32", "float")
    signature = f"({kind}[{rows}, {k}] x) => ({kind}[{rows}, {n}] y)"
    return write(folder / "a.onnx", signature, body, opset=20, dtype=dtype, w=w, **weights)


def fuse(path, **options):
    return ops.fuse(path, path.with_name("b.onnx"), **options)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"only": "layer_norm"}, ["AddLayerNorm", "LayerNorm"]),
        ({"only": ["add-layer-norm", "gelu_matmul"]}, ["AddLayerNorm", "GeluMatMul"]),
        ({"skip": ["layer_norm"]}, ["GeluMatMul"]),
        ({"only": "layer_norm", "skip": "add_layer_norm"}, ["LayerNorm"]),
    ],
)
def test_a_norms_name_covers_its_add_form(tmp_path, options, fused):
    report = fuse(product(tmp_path, WINS, body=BLOCK, gamma=(256,)), **options)
    assert [name.removeprefix("Fused") for name in report.fused] == fused
    assert report.near_misses and all("leaves it out" in miss.reason for miss in report.near_misses)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"only": "FusedRope"}, "choose from"),
        ({"only": "rope", "skip": "rope"}, "both name rope"),
        ({"dtype": "bfloat16"}, "must be 'float16'"),
        ({"input_shape": {"z": (1, 256)}}, "inputs are x"),
        ({"input_shape": {"x": (1, 255)}}, "the model has"),
        ({"input_shape": (1, 256)}, "sizes by name"),
        ({"inputs": "a.npz"}, "--verify"),
    ],
)
def test_bad_options_are_named(tmp_path, options, said):
    with pytest.raises(ValueError, match=said):
        fuse(product(tmp_path, WINS), **options)
    assert not (tmp_path / "b.onnx").exists()


def test_a_product_that_loses_is_left_out_unless_forced(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TBE_OPS_VECTOR_CORES", "1")
    command = "fuse", product(tmp_path, (1024, 1024), rows=512), "-o", tmp_path / "b.onnx", "--soc", "910B2"
    status, out, _ = cli(*command)
    assert status == 0 and "modelled to be slower at 512 rows" in out and "--force" in out
    assert op_types(tmp_path / "b.onnx") == ["Gelu", "MatMul"]
    estimate = json.loads(cli(*command, "--force", "--json")[1])["modelled"]["GeluMatMul"]
    expected = profile("gelu_matmul", "Ascend910B2", (512, 1024, 1024), approximate="none").report
    assert (estimate["before_us"], estimate["after_us"]) == pytest.approx(
        (expected["unfused_us"], expected["modelled_us"])
    )
    assert op_types(tmp_path / "b.onnx") == ["FusedGeluMatMul"] and "only by force" in estimate["notes"][0]


def test_given_shapes_decide_and_the_output_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(payoff, "fused_and_unfused_us", lambda call, _: (call.m, 32))
    path = product(tmp_path, WINS)
    assert not fuse(path, soc="310P3", input_shape={"x": (64, 256)}).fused
    assert "at 64 rows" in fuse(path, soc="310P3", input_shape="x:1~64,256").near_misses[0].reason
    assert fuse(path, soc="310P3", input_shape="x:16,256").fused
    assert onnx.load(tmp_path / "b.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "B"


def test_open_rows_are_fused_with_the_number_from_which_it_pays(tmp_path, monkeypatch):
    speedups = {1: 0.9, 16: 1.1, 64: 0.9, 256: 1.1, 1024: 1.2, 4096: 1.2}
    monkeypatch.setattr(payoff, "fused_and_unfused_us", lambda call, _: (1, speedups[call.m]))
    estimate = fuse(product(tmp_path, WINS), soc="310P3").modelled["GeluMatMul"]
    assert (estimate.pays_from_rows, estimate.after_us) == (256, None) and "from 256 rows" in estimate.notes[-1]
    speedups[4096] = 0.9
    report = fuse(product(tmp_path, WINS), soc="310P3")
    assert report.fused and "does not pay at 4,096 rows" in report.modelled["GeluMatMul"].notes[-1]


def test_each_kind_has_its_time_and_its_conditions(cli, tmp_path):
    body = "n = LayerNormalization(x, gamma) u = MatMul(n, up) g = Gelu(u) y = MatMul(g, w)"
    signature = "(float16[B, 384] x) => (float16[B, 384] y)"
    weights = {"gamma": (384,), "up": (384, 1536), "w": (1536, 384)}
    path = write(tmp_path / "a.onnx", signature, body, opset=20, dtype="float16", **weights)
    status, out, _ = cli("fuse", path, "-o", tmp_path / "b.onnx", "--soc", "910B2", "--input-shape", "x:4096,384")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.startswith(" ")}
    assert status == 0 and float(rows["GeluMatMul"][0]) > float(rows["GeluMatMul"][1])
    assert rows["LayerNorm"][0] == "–" and float(rows["LayerNorm"][1]) > 0
    for said in ("needs CANN to overlap", "into the product before it", "LayerNorm: what CANN makes of the unfused"):
        assert said in out


def test_deciding_stops_after_a_fixed_amount_of_work(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_STEPS", 50_000)  # for one kernel
    weights = {"w": (256, 64), "v": (64, 256), "u": (256, 64)}
    body = "a = Gelu(x) b = MatMul(a, w) c = Gelu(b) d = MatMul(c, v) e = Gelu(d) y = MatMul(e, u)"
    path = product(tmp_path, rows=64, body=body, **weights)
    first, again = (fuse(path, soc="310P3") for _ in range(2))  # the second finds the kernel built
    assert first == again and first.fused == {"FusedGeluMatMul": 2}
    assert "limit on the work of deciding" in first.near_misses[0].reason


def test_any_number_of_rows_is_scaled():
    few, many = (fused_and_unfused_us(ProductCall("gelu_matmul", "Ascend310P3", m, *WINS)) for m in (2**14, 2**34))
    assert many == pytest.approx([time * 2**20 for time in few], rel=0.05)


def test_float16_products_keep_their_bias_and_result_in_float32(tmp_path):
    body = "n = LayerNormalization(x, gamma) g = Gelu(n) p = MatMul(g, w) y = Add(p, bias)"
    path = product(tmp_path, WINS, rows=64, dtype="float32", body=body, gamma=(256,), bias=np.full(64, 1e5))
    (miss,) = fuse(path, soc="310P3").near_misses
    assert "x is float32" in miss.reason and "--dtype float16" in miss.reason
    report = fuse_and_verify(path, soc="310P3", dtype="float16")
    assert report.totals == {"GeluMatMul": 1, "LayerNorm": 1}
    assert op_types(tmp_path / "fused.onnx") == ["FusedLayerNorm", "Cast", "Cast", "FusedGeluMatMul"]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("scale", "corner", "said"),
    [(1, -7e4, "it holds 70000"), (1e-7, 0, "loses digits"), (1, 1e-30, None), (1, np.inf, None), (0, 0, None)],
)
def test_weights_must_fit_float16(tmp_path, external, scale, corner, said):
    w = np.full((512, 256), float(scale))
    w[-1, -1] = corner
    path = product(tmp_path, w, dtype="float32")
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    report = fuse(path, dtype="float16")
    assert (not report.fused and said in report.near_misses[0].reason) if said else report.fused


def test_a_weight_that_is_also_listed_as_an_input_must_fit_too(tmp_path):
    signature = "(float[B, 16] x, float[16, 16] w) => (float[B, 16] y)"
    path = write(tmp_path / "a.onnx", signature, PRODUCT, opset=20, w=np.full((16, 16), 1e6))
    assert "does not fit float16" in fuse(path, dtype="float16").near_misses[0].reason


@pytest.mark.parametrize("options", [{"only": 5}, {"verify": True, "inputs": {"x": np.ones((1, 256))}}])
def test_an_option_of_the_wrong_type_is_named(tmp_path, options):
    with pytest.raises(ops.ArgumentError, match=r"no operator '5'|inputs is a dict"):
        fuse(product(tmp_path, WINS), **options)


def test_a_misspelt_node_that_is_to_keep_its_dtype_is_named(cli, tmp_path):
    path, options = product(tmp_path, WINS, dtype="float32"), ["--keep-dtype", "y", "--keep-dtype", "why"]
    _, _, err = cli("fuse", path, "-o", tmp_path / "b.onnx", "--dtype", "float16", *options)
    assert "'why' is to keep its dtype, but no node" in err and "'y'" not in err


def test_a_dtype_that_no_option_mends_needs_another_export(tmp_path):
    path = product(tmp_path, WINS, dtype="bfloat16", body=BLOCK, gamma=(256,))
    reasons = {miss.operator: miss.reason for miss in fuse(path, soc="310P3", dtype="float16").near_misses}
    assert reasons["FusedGeluMatMul"].endswith("export the model in float16")
    assert reasons["FusedLayerNorm"].endswith("export the model in float16 or float32")


@pytest.mark.parametrize("target", ["atc", "onnxruntime"])
def test_a_model_with_some_of_our_nodes_gets_the_rest(tmp_path, target):
    body = BLOCK.replace("LayerNormalization", "FusedLayerNorm")
    path = product(tmp_path, WINS, dtype="float32", body=body, gamma=(256,))
    report = fuse(path, target=target, verify=True)
    assert report.fused == {"FusedAddLayerNorm": 1, "FusedGeluMatMul": 1, "FusedLayerNorm": 1}
    assert report.verification.passed
    if target == "onnxruntime":
        onnx.checker.check_model(tmp_path / "b.onnx", full_check=True)
    with pytest.raises(ValueError, match="already fused"):
        fuse(path, only="rope")


def test_a_chips_form_gets_a_function_too(tmp_path):
    first = product(tmp_path, WINS, dtype="float32", body=BLOCK, gamma=(256,))
    fuse(first, soc="310P3")
    assert "FusedRowNorm" in op_types(tmp_path / "b.onnx")
    assert fuse_and_verify(tmp_path / "b.onnx").totals == {"GeluMatMul": 1, "LayerNorm": 2}


@pytest.mark.parametrize(
    "node", ['FusedLayerNorm<axes = [3]>(x, "", beta)', 'FusedRope<mode = "interleaved">(x, longer, longer)']
)
def test_functions_take_what_only_an_adapter_writes(tmp_path, node):
    signature = "(float[2, S, 2, 16] x) => (float[2, S, 2, 16] y)"
    weights = {"beta": (16,), "longer": (9, 8), "w": (16, 16)}
    path = write(tmp_path / "a.onnx", signature, f"n = {node} g = Gelu(n) y = MatMul(g, w)", opset=20, **weights)
    assert sum(fuse_and_verify(path).fused.values()) == 2


def test_a_gated_product_that_loses_keeps_its_activation_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(payoff, "fused_and_unfused_us", lambda call, _: (2, 1))
    body = "s = Sigmoid(x) a = Mul(x, s) up = Cos(x) g = Mul(a, up) y = MatMul(g, w)"
    report = fuse(product(tmp_path, WINS, rows=64, dtype="float32", body=body), soc="310P3", dtype="float16")
    assert op_types(tmp_path / "b.onnx") == ["Cos", "FusedGatedActivation", "MatMul"]
    assert "gated_activation and a matmul (0.50×)" in report.near_misses[0].reason
    assert report.modelled["GatedActivation"].after_us > 0


def test_rope_is_timed_in_its_layout(tmp_path):
    from tbe_ops.operators.rope.profile import PROFILERS

    signature = "(float[1, 4, S, 64] x, float[1, S, 32] t) => (float[1, 4, S, 64] y)"
    path = write(tmp_path / "a.onnx", signature, "y = RotaryEmbedding(x, t, t)", opset=23)
    settings = {"dtype": "float32", "mode": "half", "layout": "BNSD", "rotary_dim": None, "positions": False}
    expected = PROFILERS["rope"].profile("Ascend310P3", (1, 100, 4, 64), **settings).timing.microseconds
    assert fuse(path, soc="310P3", input_shape="x:1,4,100,64").modelled["Rope"].after_us == expected


@pytest.mark.parametrize(("rows", "axis"), [(8, -1), (8, 2), ("B", -1), (8, 1)])
def test_a_norm_over_the_last_axis_is_timed_under_either_type(tmp_path, rows, axis):
    signature = f"(float[{rows}, 4, 64] x) => (float[{rows}, 4, 64] y)"
    body = f"y = LayerNormalization<axis={axis}>(x, gamma)"
    path = write(tmp_path / "a.onnx", signature, body, opset=17, gamma=(8, 4, 64)[axis:])
    report = fuse(path, soc="310P3", input_shape="x:8,4,64" if rows == "B" else None)
    assert (report.modelled["LayerNorm"].after_us is None) == (axis == 1)
