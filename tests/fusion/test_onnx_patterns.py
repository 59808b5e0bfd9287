"""Hand-written graphs: what must be fused, and the look-alikes that must not."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import fuse_and_verify, op_types, write

import tbe_ops as ops

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "root2": 2**0.5, "eps": 1e-5}
ROWS = "(float[B, S, 8] x) => (float[B, S, 8] y)"
GELU = "d = Div(x, root2) e = Erf(d) p = Add(e, one) q = Mul(x, p) g = Mul(q, half) "
RMS = "s = Pow(x, two) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e) n = Div(x, r) y = Mul(n, gamma)"
LAYER = (
    "m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes=[-1]>(s) "
    "e = Add(v, eps) r = Sqrt(e) n = Div(c, r) t = Mul(n, gamma) y = Add(t, beta)"
)
HEADS = "(float[B, 3, S, 8] x, float[B, 1, S, 8] cos, float[B, 1, S, 8] sin) => (float[B, 3, S, 8] y)"
ROPE = (
    "a = Slice(x, zero, middle, last) b = Slice(x, middle, end, last) n = Neg(b) t = Concat<axis=-1>(n, a) "
    "p = Mul(x, cos) q = Mul(t, sin) y = Add(p, q)"
)
WEIGHTS = {"w": (8, 8), "bias": (8,), "gamma": (8,), "beta": (8,), "zero": [0], "middle": [4], "end": [8], "last": [3]}


@pytest.fixture
def model(tmp_path):
    return lambda signature, body, **changes: write(
        tmp_path / "model.onnx", signature, body, **{**NUMBERS, **WEIGHTS, **changes}
    )


def case(name, signature, body, expected, **changes):
    return pytest.param(signature, body, changes, expected, id=name)


MATRIX = "(float[M, 8] x) => (float[M, 8] y)"
GELU_MATMUL, LAYER_NORM, RMS_NORM = ["FusedGeluMatMul"], ["FusedLayerNorm"], ["FusedRmsNorm"]
SQUEEZED_ROPE = ["Squeeze", "Squeeze", "FusedRope"]


@pytest.mark.parametrize(
    ("signature", "body", "changes", "expected"),
    [
        case("bias first", ROWS, GELU + "z = MatMul(g, w) y = Add(bias, z)", GELU_MATMUL),
        case("transB", MATRIX, GELU + "y = Gemm<transB=1>(g, w, bias)", GELU_MATMUL),
        case("beta without C", MATRIX, GELU + "y = Gemm<beta=0.0>(g, w)", GELU_MATMUL),
        case("row of bias", MATRIX, GELU + "y = Gemm(g, w, bias)", ["Squeeze", *GELU_MATMUL], bias=(1, 8), opset=11),
        case("residual is no bias", ROWS, GELU + "z = MatMul(g, w) y = Add(z, x)", [*GELU_MATMUL, "Add"]),
        case("Gelu", ROWS, 'g = Gelu<approximate="tanh">(x) y = MatMul(g, w)', GELU_MATMUL, opset=20),
        case(
            "product read before its bias",
            "(float[M, 8] x) => (float[M, 8] y, float[M, 8] z)",
            GELU + "z = MatMul(g, w) y = Add(z, bias)",
            [*GELU_MATMUL, "Add"],
        ),
        case(
            "Shape reader",
            MATRIX,
            GELU + "shape = Shape(g) z = MatMul(g, w) y = Reshape(z, shape)",
            ["Shape", *GELU_MATMUL, "Reshape"],
        ),
        case("LayerNorm", ROWS, LAYER, LAYER_NORM, opset=11),
        case("beta alone", ROWS, LAYER.replace("t = Mul(n, gamma) y = Add(t,", "y = Add(n,"), LAYER_NORM),
        case("scalar gamma", ROWS, RMS, [*RMS_NORM, "Mul"], gamma=3.0),
        case("no epsilon", ROWS, RMS.replace("e = Add(v, eps) r = Sqrt(e)", "r = Sqrt(v)"), RMS_NORM),
        case("power", ROWS, RMS.replace("Sqrt(e) n = Div", "Pow(e, power) n = Mul"), RMS_NORM, power=-0.5),
        case(
            "channels first",
            "(float[N, 8, H, 8] x) => (float[N, 8, H, 8] y)",
            LAYER.replace("[-1]", "[1]"),
            ["Squeeze", "Squeeze", *LAYER_NORM],
            gamma=(8, 1, 1),
            beta=(8, 1, 1),
        ),
        case(
            "gamma along another axis",
            "(float[N, 8, 8] x) => (float[N, 8, 8] y)",
            RMS.replace("[-1]", "[1]"),
            [*RMS_NORM, "Mul"],
        ),
        case(
            "two axes",
            "(float[N, 4, 8] x) => (float[N, 4, 8] y)",
            "y = LayerNormalization<axis=1, epsilon=0.5>(x, gamma)",
            LAYER_NORM,
            gamma=(4, 8),
        ),
        case("RMSNormalization", ROWS, "y = RMSNormalization(x, gamma)", RMS_NORM, opset=23),
        case(
            "sum read early and returned",
            "(float[B, 8] a, float[B, 8] b) => (float[B, 8] x, float[B, 8] z, float[B, 8] y)",
            "x = Add(a, b) z = Relu(x) " + RMS,
            ["FusedAddRmsNorm", "Relu"],
        ),
        case("RoPE", HEADS, ROPE, SQUEEZED_ROPE, opset=11),
        case("BSND", HEADS.replace("3, S", "S, 3").replace("1, S", "S, 1"), ROPE, SQUEEZED_ROPE),
        case("2-D tables", HEADS.replace("B, 1, S", "S"), ROPE, ["Unsqueeze", "Unsqueeze", "FusedRope"]),
        case(
            "by pair",
            HEADS.replace("1, S, 8", "1, S, 4"),
            "a, b = Split<axis=-1>(x) p = Mul(a, cos) q = Mul(b, sin) r = Mul(b, cos) s = Mul(sin, a) "
            "u = Sub(p, q) v = Add(s, r) y = Concat<axis=3>(u, v)",
            SQUEEZED_ROPE,
        ),
        case(
            "RotaryEmbedding",
            HEADS.replace("1, S, 8", "S, 4"),
            "y = RotaryEmbedding(x, cos, sin)",
            ["FusedRope"],
            opset=23,
        ),
        case(
            "partial RotaryEmbedding with positions",
            "(float[B, 3, S, 8] x, int64[B, S] positions) => (float[B, 3, S, 8] y)",
            "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(x, cos, sin, positions)",
            ["FusedRope"],
            cos=(20, 2),
            sin=(20, 2),
            opset=23,
        ),
    ],
)
def test_fuses(model, signature, body, changes, expected):
    path = model(signature, body, **changes)
    report = fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == expected
    assert not report.near_misses
    assert max(report.verification.errors.values()) < 1e-5
    names = [[output.name for output in onnx.load(p).graph.output] for p in (path, path.with_name("fused.onnx"))]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    ("signature", "body", "changes", "reason"),
    [
        case("1.41", ROWS, GELU + "y = MatMul(g, w)", "constants", root2=1.41),
        case("0.6", ROWS, GELU + "y = MatMul(g, w)", "constants", half=0.6),
        case("GELU read twice", ROWS, GELU + "z = MatMul(g, w) y = Mul(z, g)", "read elsewhere"),
        case("GELU returned", MATRIX[:-1] + ", float[M, 8] g)", GELU + "y = MatMul(g, w)", "read elsewhere"),
        case("alpha", MATRIX, GELU + "y = Gemm<alpha=2.0>(g, w)", "alpha = 2"),
        case("beta", MATRIX, GELU + "y = Gemm<beta=0.5>(g, w, bias)", "beta = 0.5"),
        case("transA", MATRIX.replace("M", "8"), GELU + "y = Gemm<transA=1>(g, w)", "transA"),
        case("column of C", MATRIX.replace("M", "8"), GELU + "y = Gemm(g, w, bias)", "each column", bias=(8, 1)),
        case("batched w", ROWS, GELU + "y = MatMul(g, w)", "w has shape", w=(1, 8, 8)),
        case("epsilon is an input", ROWS.replace("x)", "x, float eps)"), RMS, "epsilon"),
        case("negative epsilon", ROWS, RMS, "epsilon", eps=-1e-9),
        case("other axes", ROWS, LAYER.replace("[-1]>(s)", "[1]>(s)").replace("Div(c", "Div(x"), "statistics"),
        case("not centred", ROWS, LAYER.replace("Div(c", "Div(x"), "statistics"),
        case("keepdims", MATRIX.replace("M", "8"), RMS.replace("]>", "], keepdims=0>"), "drops the axes"),
        case("mean returned", ROWS[:-1] + ", float[B, S, 1] m)", LAYER, "read elsewhere"),
        case("Mean output", ROWS[:-1] + ", float[B, S, 1] m)", "y, m = LayerNormalization(x, gamma)", "elsewhere"),
        case("float64", ROWS.replace("float", "double"), RMS, "float64", dtype="float64"),
        case(
            "statistics rounded",
            ROWS,
            RMS.replace("r = Sqrt(e)", "h = Cast<to=10>(e) f = Cast<to=1>(h) r = Sqrt(f)"),
            "float16",
        ),
        case("uneven halves", HEADS, ROPE, "halves", middle=[3]),
        case("halves swapped", HEADS, ROPE.replace("Neg(b)", "Neg(a)").replace("(n, a)", "(n, b)"), "halves"),
        case("tables by head", HEADS.replace("1, S", "3, S"), ROPE, "shared by the heads"),
        case("tables of another length", HEADS.replace("1, S", "1, T"), ROPE, "each token"),
    ],
)
def test_leaves_alone(model, signature, body, changes, reason):
    path = model(signature, body, **changes)
    report = ops.fuse(path, path.with_name("fused.onnx"))
    assert not report.fused
    assert [reason in miss.reason for miss in report.near_misses] == [True], report.near_misses
    assert op_types(path.with_name("fused.onnx")) == op_types(path)


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[B, 8] a, float[C, 8] b", "x = Add(a, b) " + RMS, "may broadcast"),
        ("float[8] a, float[8] b", "x = Add(a, b) scale = Relu(x) y = LayerNormalization(x, scale)", "depend"),
    ],
)
def test_a_sum_that_must_stay_outside_is_reported(model, inputs, body, reason):
    report = fuse_and_verify(model(f"({inputs}) => ({inputs.split(' a')[0]} y)", body))
    assert sum(report.fused.values()) == 1 and not any("Add" in op_type for op_type in report.fused)
    assert [(miss.operator[:8], reason in miss.reason) for miss in report.near_misses] == [("FusedAdd", True)]


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("cast", [False, True])
def test_layer_norm_survives_exporter_changes(model, opset, cast):
    body = LAYER.replace("s = Pow(c,", "f = Cast<to=1>(c) s = Pow(f,") if cast else LAYER
    if opset == 18:
        body = body.replace("<axes=[-1]>(x)", "(x, axes)").replace("<axes=[-1]>(s)", "(s, axes)")
    path = model("(float[3] x) => (float[3] y)", body, opset=opset, axes=[-1], gamma=[1.0] * 3, beta=[0.0] * 3)
    fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == LAYER_NORM
    (y,) = onnxruntime.InferenceSession(path.with_name("fused.onnx")).run(None, {"x": np.float32([1, 2, 3])})
    np.testing.assert_allclose(y, [-1.2247, 0, 1.2247], atol=1e-4)


def test_fuses_inside_a_subgraph_but_not_across(model):
    branches = (
        "yes = Constant<value=bool {1}>() y = If(yes)<"
        "then_branch = a() => (float[B, S, 8] u) { u = LayerNormalization(x, gamma) }, "
        "else_branch = b() => (float[B, S, 8] v) { v = MatMul(g, w) }>"
    )
    report = fuse_and_verify(model(ROWS, GELU + branches))
    assert report.fused == {"FusedLayerNorm": 1}
    assert "subgraph" in report.near_misses[0].reason


def test_each_use_of_a_type_gets_its_own_function(model):
    path = model(ROWS, "z = LayerNormalization<epsilon=4.0>(x, gamma, beta) y = LayerNormalization(z, gamma)")
    assert fuse_and_verify(path).fused == {"FusedLayerNorm": 2}
    assert len(onnx.load(path.with_name("fused.onnx")).functions) == 2


def test_a_weight_that_is_also_an_input_can_still_be_fed(model):
    path = model(ROWS.replace("x)", "x, float[8] gamma)"), RMS)
    assert fuse_and_verify(path).inputs == {"x": (-1, -1, 8)}
    feeds = {"x": np.ones((1, 1, 8), "float32"), "gamma": np.full(8, 3, "float32")}
    np.testing.assert_allclose(onnxruntime.InferenceSession(path.with_name("fused.onnx")).run(None, feeds)[0], 3, 1e-4)


def test_atc_gets_one_domain_and_every_attribute(model, tmp_path):
    path = model(ROWS, GELU + "z = MatMul(g, w) y = LayerNormalization(z, gamma)")
    fuse_and_verify(path)
    for source in (path, tmp_path / "fused.onnx"):  # the second has local functions
        report = ops.fuse(source, tmp_path / "atc.onnx", verify=True)
        fused = onnx.load(tmp_path / "atc.onnx")
        assert report.verification.passed and not report.warnings and not fused.functions
        assert [(imported.domain, imported.version) for imported in fused.opset_import] == [("", 17)]
        assert [
            (node.domain, node.op_type, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute})
            for node in fused.graph.node
        ] == [
            ("", "FusedGeluMatMul", {"approximate": b"none", "transpose_w": 0, "out_dtype": b"same"}),
            ("", "FusedLayerNorm", {"axes": [-1], "epsilon": pytest.approx(1e-5)}),
        ]


def test_warns_of_what_atc_may_not_read(model, tmp_path):
    path = model(ROWS, "z = RMSNormalization(x, gamma) y = vendor.Other(z)", opset=23)
    proto = onnx.load(path)
    proto.opset_import.add(domain="vendor", version=1)
    onnx.save(proto, path)
    domain, opset = ops.fuse(path, tmp_path / "atc.onnx").warnings
    assert "E16005" in domain and "opset 23" in opset


@pytest.mark.parametrize(
    ("dtype", "soc", "fused"), [("float32", "910b2", False), ("float16", "910b2", True), ("float16", "310b1", False)]
)
def test_fuses_only_what_the_chip_runs(model, dtype, soc, fused):
    signature = ROWS.replace("float", "float16") if dtype == "float16" else ROWS
    path = model(signature, GELU + "z = MatMul(g, w) y = LayerNormalization(z, gamma)", dtype=dtype)
    report = fuse_and_verify(path, soc=soc)
    assert report.fused == {"FusedLayerNorm": 1, **({"FusedGeluMatMul": 1} if fused else {})}
    assert [soc in miss.reason.lower() for miss in report.near_misses] == ([] if fused else [True])


def test_bfloat16_and_weights_that_are_not_raw_data(tmp_path):
    signature = "(bfloat16[B, 2] x) => (bfloat16[B, 2] y) <float[2] wide = {2, 3}>"
    path = write(tmp_path / "model.onnx", signature, "gamma = Cast<to=16>(wide) y = LayerNormalization(x, gamma)")
    assert ops.fuse(path, tmp_path / "fused.onnx", target="onnxruntime", soc="910b1").fused == {"FusedLayerNorm": 1}
    onnx.checker.check_model(tmp_path / "fused.onnx", full_check=True)
    assert onnx.load(tmp_path / "fused.onnx").graph.initializer[0].float_data == [2, 3]
    assert "bfloat16" in ops.fuse(path, tmp_path / "fused.onnx", soc="310p3").near_misses[0].reason


def test_verifies_a_model_that_runs_only_at_batch_one(model):
    path = model(HEADS.replace("B, 1, S, 8", "1, S, 4"), "y = RotaryEmbedding(x, cos, sin)", opset=23)
    assert fuse_and_verify(path).fused == {"FusedRope": 1}


def stated_shapes(path):
    """For each input of the one fused node, the constant shape that a Reshape gives it, or None."""
    nodes = onnx.load(path).graph.node
    makers = {node.output[0]: node for node in nodes}
    (fused,) = (node for node in nodes if node.op_type.startswith("Fused"))
    reshapes = [node if (node := makers.get(name)) and node.op_type == "Reshape" else None for name in fused.input]
    shapes = [node and makers[node.input[1]] for node in reshapes]
    constants = [node if node and node.op_type == "Constant" else None for node in shapes]
    return [node and onnx.numpy_helper.to_array(node.attribute[0].t).tolist() for node in constants]


COMPUTED_X = "sizes = Shape<end=2>(u) shape = Concat<axis=0>(sizes, heads) x = Reshape(u, shape) "
BARE_RMS = RMS.replace("Mul(n, gamma)", "Identity(n)")
TABLES = "angles = Unsqueeze(u, second) cos = Cos(angles) sin = Sin(angles) "


@pytest.mark.parametrize(
    ("batch", "body", "expected"),
    [
        ("B", TABLES + ROPE, [[0, 0, 0, 8], [0, 0, 8], [0, 0, 8]]),
        ("B", BARE_RMS, [[0, 0, 0, 8]]),
        ("B", BARE_RMS.replace("[-1]", "[-2, -1]"), [[0, 0, 1, 8]]),
        ("B", "z = Add(x, x) " + BARE_RMS.replace("(x,", "(z,"), [[0, 0, 0, 8]] * 2),
        ("B", RMS, [None, None]),  # gamma tells the width
        ("B", GELU + "y = MatMul(g, w)", [None, None]),  # and w tells K
        ("2", TABLES + ROPE, [None] * 3),  # ATC folds a shape that is all known
    ],
)
def test_sizes_that_a_computed_reshape_hides_from_atc_are_stated(model, batch, body, expected):
    signature = f"(float[{batch}, 5, 8] u) => (float[{batch}, 5, 1, 8] y)"
    path = model(signature, COMPUTED_X + body, heads=[1, 8], second=[2])
    fuse_and_verify(path)
    assert stated_shapes(path.with_name("fused.onnx")) == expected
