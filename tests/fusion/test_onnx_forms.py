"""Gated blocks, TensorFlow's norms, ONNX Runtime's nodes and other ways to write RoPE, with their look-alikes."""

import onnx
import pytest
from onnx_support import fuse_and_verify, op_types, write

import tbe_ops as ops
from tbe_ops.patterns.algebra import Polynomial

NUMBERS = {"eps": 1e-5, "nought": 0.0, "two": 2.0, "eight": 8.0, "quick": 1.702, "index0": 0, "index1": 1}
WEIGHTS = {"w": (8, 8), "v": (8, 8), "wide": (8, 16), "bias": (8,), "gamma": (8,), "beta": (8,)}
LISTS = {"zero": [0], "middle": [4], "end": [8], "last": [-1], "pairs": [0, 0, 0, 4, 2], "heads": [0, 0, 0, 8]}
CONSTANTS = NUMBERS | WEIGHTS | LISTS
ROWS = "(float[B, S, 8] x) => (float[B, S, 8] y)"
IMAGE = "(float[N, 8, H, 8] x) => (float[N, 8, H, 8] y)"
HEADS = "(float[B, 3, S, 8] x, float[S, 8] cos, float[S, 8] sin) => (float[B, 3, S, 8] y)"

PROJECTIONS = "g = MatMul(x, w) u = MatMul(x, v) "
SWIGLU = PROJECTIONS + "s = Sigmoid(g) a = Mul(g, s) h = Mul(a, u) "
MEAN = "m = ReduceMean<axes=[-1]>(x) "
VARIANCE = MEAN + "c = Sub(x, m) q = Mul(c, c) var = ReduceMean<axes=[-1]>(q) "
FOLDED = "e = Add(var, eps) r = Sqrt(e) i = Reciprocal(r) s = Mul(i, gamma) a = Mul(x, s) b = Mul(m, s) "
SHIFTED = FOLDED + "d = Sub(beta, b) y = Add(a, d)"
CLAMPED = MEAN + "q = Mul(x, x) ms = ReduceMean<axes=[-1]>(q) mm = Mul(m, m) raw = Sub(ms, mm) var = Max(raw, nought) "
SUMMED = "q = Pow(x, two) t = ReduceSum(q, last) ms = Div(t, eight) e = Add(eps, ms) r = Sqrt(e) y = Div(x, r)"
UNSQUEEZED = (
    "m0 = ReduceMean<axes=[-1], keepdims=0>(x) m = Unsqueeze(m0, last) c = Sub(x, m) q = Mul(c, c) "
    "v0 = ReduceMean<axes=[-1], keepdims=0>(q) var = Unsqueeze(v0, last) "
)
CHANNELS = "t = Transpose<perm=[0, 2, 3, 1]>(x) n = LayerNormalization(t, gamma) y = Transpose<perm=[0, 3, 1, 2]>(n)"
ROTATE = "p = Mul(x, cos) q = Mul(t, sin) y = Add(p, q)"
UNBOUND = (
    "r = Reshape(x, pairs) a = Gather<axis=-1>(r, index0) b = Gather<axis=-1>(r, index1) n = Neg(b) "
    "n1 = Unsqueeze(n, last) a1 = Unsqueeze(a, last) j = Concat<axis=-1>(n1, a1) t = Reshape(j, heads) " + ROTATE
)
PARTIAL = (
    "h = Slice(x, zero, middle, last) rest = Slice(x, middle, end, last) a, b = Split<axis=-1>(h) n = Neg(b) "
    "t = Concat<axis=-1>(n, a) p = Mul(h, cos) q = Mul(t, sin) z = Add(p, q) y = Concat<axis=3>(z, rest)"
)
NARROW = HEADS.replace("[S, 8]", "[1, S, 4]")


@pytest.fixture
def model(tmp_path):
    def make(body, signature=ROWS, **changes):
        path = write(tmp_path / "model.onnx", signature, body, **{**CONSTANTS, **changes})
        if "com.microsoft" in body:
            proto = onnx.load(path)
            proto.opset_import.add(domain="com.microsoft", version=1)
            onnx.save(proto, path)
        return path

    return make


def case(name, body, expected, **changes):
    return pytest.param(body, changes, expected, id=name)


GATED = "MatMul MatMul FusedGatedMatMul"
SKIP = "u = Relu(x) y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, u, gamma, beta"


@pytest.mark.parametrize(
    ("body", "changes", "expected"),
    [
        case("SwiGLU", SWIGLU + "z = MatMul(h, w) y = Add(z, bias)", GATED),
        case("regrouped", PROJECTIONS + "s = Sigmoid(g) a = Mul(u, g) h = Mul(s, a) y = MatMul(h, w)", GATED),
        case("gate read twice", SWIGLU + "z = MatMul(h, w) y = Max(z, g)", GATED + " Max"),
        case("no product", SWIGLU + "y = Relu(h)", "MatMul MatMul FusedGatedActivation Relu"),
        case(
            "GeGLU of a split",
            "p = MatMul(x, wide) u, g = Split<axis=-1, num_outputs=2>(p) a = Gelu(g) h = Mul(u, a) y = MatMul(h, w)",
            "MatMul Split FusedGatedMatMul",
            opset=20,
        ),
        case("Einsum", SWIGLU + 'y = Einsum<equation="abc, dc -> abd">(h, w)', GATED),
        case("idle Dropout", SWIGLU + "d, mask = Dropout(h) y = MatMul(d, w)", GATED),
        case("axes put back", UNSQUEEZED + SHIFTED, "FusedLayerNorm"),
        case(
            "sum of squares",
            SUMMED.replace("q = Pow(x, two) t = ReduceSum(q", "t = ReduceSumSquare(x"),
            "FusedRmsNorm",
            opset=18,
        ),
        case("QuickGELU", "k = Mul(x, quick) s = Sigmoid(k) g = Mul(x, s) y = MatMul(g, w)", "FusedGeluMatMul"),
        case("SiLU with a scale", "s = Sigmoid(x) a = Mul(x, s) y = Mul(a, gamma)", "Sigmoid Mul Mul"),
        case("folded", VARIANCE + SHIFTED, "FusedLayerNorm"),
        case("folded otherwise", VARIANCE + FOLDED + "d = Add(a, beta) y = Sub(d, b)", "FusedLayerNorm"),
        case("clamped", CLAMPED + SHIFTED, "FusedLayerNorm"),
        case("sum over the count", SUMMED, "FusedRmsNorm"),
        case("pooled", (VARIANCE + SHIFTED).replace("ReduceMean<axes=[-1]>", "GlobalAveragePool"), "FusedLayerNorm"),
        case("channels first", CHANNELS, "FusedLayerNorm", signature=IMAGE),
        case(
            "transposed on",
            CHANNELS.replace("0, 3, 1, 2", "0, 2, 1, 3"),
            "Transpose FusedLayerNorm Transpose",
            signature=IMAGE,
        ),
        case("early LayerNormalization", "y = LayerNormalization(x, gamma, beta)", "FusedLayerNorm", opset=14),
        case("Simplified", "y = SimplifiedLayerNormalization(x, gamma)", "FusedRmsNorm", opset=14),
        case("Skip", SKIP + ")", "Relu FusedAddLayerNorm"),
        case("Skip with a bias", SKIP + ", bias)", "Relu Add FusedAddLayerNorm"),
        case(
            "Skip with its sum",
            'u = Relu(x) n, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(x, u, gamma) y = Max(n, t)',
            "Relu FusedAddRmsNorm Max",
        ),
        case("FastGelu", "g = com.microsoft.FastGelu(x) y = MatMul(g, w)", "FusedGeluMatMul"),
        case("BiasGelu", "g = com.microsoft.BiasGelu(x, bias) y = MatMul(g, w)", "Add FusedGeluMatMul"),
        case(
            "QuickGelu as SiLU",
            PROJECTIONS + "a = com.microsoft.QuickGelu<alpha=1.0>(g) h = Mul(a, u) y = MatMul(h, w)",
            GATED,
        ),
        case(
            "neighbours to halves",
            "r = Reshape(x, pairs) a = Gather<axis=-1>(r, index0) b = Gather<axis=-1>(r, index1) "
            "p = Mul(a, cos) q = Mul(b, sin) u = Sub(p, q) k = Mul(a, sin) m = Mul(cos, b) t = Add(k, m) "
            "y = Concat<axis=-1>(u, t)",
            "Reshape Gather Gather Concat Reshape FusedRope",
            signature=NARROW,
        ),
        case("unbound pairs", UNBOUND, "Unsqueeze Unsqueeze FusedRope", signature=HEADS),
        case(
            "neighbours, by pair",
            "r = Reshape(x, pairs) a = Gather<axis=-1>(r, index0) b = Gather<axis=-1>(r, index1) "
            "p = Mul(a, cos) q = Mul(b, sin) u = Sub(p, q) k = Mul(a, sin) m = Mul(cos, b) t = Add(k, m) "
            "u1 = Unsqueeze(u, last) t1 = Unsqueeze(t, last) j = Concat<axis=-1>(u1, t1) y = Reshape(j, heads)",
            "FusedRope",
            signature=NARROW,
        ),
        case(
            "partial, in one Concat",
            "h = Slice(x, zero, middle, last) rest = Slice(x, middle, end, last) a, b = Split<axis=-1>(h) "
            "p = Mul(a, cos) q = Mul(b, sin) u = Sub(p, q) k = Mul(a, sin) m = Mul(cos, b) t = Add(k, m) "
            "y = Concat<axis=-1>(u, t, rest)",
            "FusedRope",
            signature=HEADS.replace("[S, 8]", "[1, S, 2]"),
        ),
        case("partial", PARTIAL, "FusedRope", signature=NARROW),
    ],
)
def test_fuses(model, body, changes, expected):
    path = model(body, **changes)
    report = fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == expected.split()
    assert (report.near_misses, report.warnings) == ([], [])
    assert max(report.verification.errors.values()) < 1e-5


@pytest.mark.parametrize(
    ("body", "changes", "reason"),
    [
        case("SiLU read twice", SWIGLU + "y = Max(h, a)", "read elsewhere"),
        case(
            "up may broadcast",
            "s = Sigmoid(x) a = Mul(x, s) y = Mul(a, u)",
            "may broadcast",
            signature=ROWS.replace("x)", "x, float[C, S, 8] u)"),
        ),
        case("1.7", "k = Mul(x, quick) s = Sigmoid(k) g = Mul(x, s) y = MatMul(g, w)", "constants", quick=1.7),
        case(
            "QuickGELU gate",
            SWIGLU.replace("s = Sigmoid(g)", "k = Mul(g, quick) s = Sigmoid(k)") + "y = Relu(h)",
            "Quick",
        ),
        case("GELU alone", "y = Gelu(x)", "not the first operand", opset=20),
        case("unbiased", SUMMED, "1.143 times", eight=7.0),
        case("late epsilon", VARIANCE + "r = Sqrt(var) e = Add(r, eps) y = Div(c, e)", "after the root"),
        case("standardised", "y = MeanVarianceNormalization<axes=[2]>(x)", "after the root"),
        case("unit length", "n = ReduceL2<axes=[-1]>(x) y = Div(x, n)", "8 times"),
        case("mean not scaled", VARIANCE + SHIFTED.replace("Mul(m, s)", "Mul(m, i)"), "statistics"),
        case("variance with a floor", CLAMPED + SHIFTED, "at least 0.5", nought=0.5),
        case(
            "mean of the wrong rows",
            UNSQUEEZED.replace("Sub(x, m)", "Sub(x, m0)") + "e = Add(var, eps) r = Sqrt(e) d = Sub(x, m) y = Div(d, r)",
            "not those of",
            signature="(float[8, 8] x) => (float[8, 8] y)",
        ),
        case("constant gamma", SUMMED.replace("y = Div(x, r)", "i = Div(two, r) y = Mul(x, i)"), "constant factor"),
        case("training", "g = Gelu(x) d = Dropout(g, eps, yes) y = MatMul(d, w)", "not the first", opset=20, yes=True),
        case("other Einsum", 'g = Gelu(x) y = Einsum<equation="abc,cc->abc">(g, w)', "not a product", opset=20),
        case("inverse rotation", UNBOUND.replace("Add(p, q)", "Sub(p, q)"), "other signs", signature=HEADS),
        case("scalar scale", "y = LayerNormalization(x, scale)", "a single number", scale=[2.0]),
        case("turned back", UNBOUND.replace("(n1, a1)", "(a1, n1)"), "halves", signature=HEADS),
        case("stacked as halves", UNBOUND.replace("axis=-1>(n1", "axis=-2>(n1"), "halves", signature=HEADS),
    ],
)
def test_leaves_alone(model, body, changes, reason):
    path = model(body, **changes)
    report = ops.fuse(path, path.with_name("fused.onnx"))
    assert not report.fused
    assert [reason in miss.reason for miss in report.near_misses] == [True], report.near_misses


@pytest.mark.parametrize(("node", "activation"), [("SwiGLU", b"silu"), ('GeGLU<approximate="tanh">', b"gelu_tanh")])
def test_the_opset_that_onnx_writes_by_default_is_read(model, node, activation):
    path = model(PROJECTIONS + f"h = {node}(g, u) y = Gemm(h, w, bias)", opset=29)
    ops.fuse(path, path.with_name("fused.onnx"))
    *_, node = onnx.load(path.with_name("fused.onnx")).graph.node
    assert (node.op_type, list(node.input)) == ("FusedGatedMatMul", ["g", "u", "w", "bias"])
    assert onnx.helper.get_node_attr_value(node, "activation") == activation


def test_a_term_that_cancels_may_still_broadcast(model):
    body = "n = LayerNormalization(x, gamma) a = Add(n, z) y = Sub(a, z)"
    path = model(body, "(float[1, 8] x, float[4, 8] z) => (float[4, 8] y)")
    fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == ["FusedLayerNorm", "Add", "Sub"]


def test_a_product_that_the_chip_lacks_leaves_the_gated_activation(model):
    report = fuse_and_verify(model(SWIGLU + "y = MatMul(h, w)"), soc="310B1")
    assert report.fused == {"FusedGatedActivation": 1}
    assert [miss.operator for miss in report.near_misses] == ["FusedGatedMatMul"]


def test_a_skip_that_broadcasts_gives_its_sum_from_an_add(model):
    body = 'n, "", "", t = com.microsoft.SkipLayerNormalization(x, skip, gamma) y = Max(n, t)'
    path = model(body, ROWS.replace("S", "3"), skip=(1, 3, 8))
    fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == ["Add", "FusedLayerNorm", "Max"]


def test_a_float32_sum_of_widened_terms_keeps_the_cast_after_its_norm(model):
    body = "a = Cast<to=1>(x) t = Add(a, a) n = LayerNormalization(t, gamma) y = Cast<to=10>(n)"
    path = model(body, ROWS.replace("float", "float16"))
    assert not fuse_and_verify(path).near_misses
    assert op_types(path.with_name("fused.onnx")) == ["Cast", "FusedAddLayerNorm", "Cast"]


def test_an_early_layer_normalization_gives_the_type_of_its_scale(model):
    path = model("y = LayerNormalization(x, gamma)", ROWS.replace("float", "float16", 1), opset=14)
    fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == ["Cast", "FusedLayerNorm"]


@pytest.mark.parametrize(
    ("body", "signature", "expected"),
    [
        ("u = Relu(x) t = Add(x, u) y = FusedRmsNorm<epsilon=0.5>(t, gamma)", ROWS, "Relu FusedAddRmsNorm"),
        ("u = Relu(x) t = Add(x, u) y = FusedRowNorm<centre=0, axes=[2]>(t, gamma)", ROWS, "Relu FusedAddRmsNorm"),
        (PROJECTIONS + 'h = FusedGatedActivation<activation="gelu">(g, u) y = MatMul(h, w)', ROWS, GATED),
        (CHANNELS.replace("LayerNormalization", "FusedLayerNorm"), IMAGE, "FusedLayerNorm"),
    ],
)
def test_a_node_of_ours_takes_in_its_neighbours(model, body, signature, expected):
    path = model(body, signature)
    fuse_and_verify(path)
    assert op_types(path.with_name("fused.onnx")) == expected.split()


def test_a_node_of_onnx_runtime_that_is_left_is_named(model, tmp_path):
    path = model("g = com.microsoft.FastGelu(x) y = SimplifiedLayerNormalization(g, scale)", scale=[2.0])
    fast, simplified = ops.fuse(path, tmp_path / "fused.onnx", target="onnxruntime").warnings
    assert "FastGelu" in fast and "SimplifiedLayerNormalization" in simplified


def test_the_work_is_linear_in_the_depth_of_pure_arithmetic(model, tmp_path, monkeypatch):
    """Nothing but arithmetic lies between these norms, so only the patterns' own limits stop an expansion."""
    counts = []

    def counting(self, other, multiply=Polynomial.__mul__):
        counts[-1] += 1
        return multiply(self, other)

    monkeypatch.setattr(Polynomial, "__mul__", counting)
    for depth in (30, 120):
        layers = [
            f"q{i} = Mul(x{i}, x{i}) m{i} = ReduceMean<axes=[-1]>(q{i}) r{i} = Sqrt(m{i}) n{i} = Div(x{i}, r{i}) "
            f"x{i + 1} = Add(n{i}, x{i})"
            for i in range(depth)
        ]
        counts.append(0)
        path = model(" ".join(layers), f"(float[B, 8] x0) => (float[B, 8] x{depth})")
        assert ops.fuse(path, tmp_path / "fused.onnx").totals == {"RmsNorm": depth}
    assert counts[1] < 6 * counts[0]
