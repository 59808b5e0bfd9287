"""Valid ONNX models of every kind get in, with the right sizes and constants, in time linear in their depth."""

import numpy as np
import onnx
import onnxruntime
import pytest
from counting import calls_made_by
from onnx import helper, numpy_helper
from onnx_support import fuse_and_verify, op_types, write

import tbe_ops as ops
from tbe_ops.fusion.onnx import shapes
from tbe_ops.fusion.onnx.reading import read
from tbe_ops.patterns.onnx.shape_arithmetic import folded
from tbe_ops.patterns.onnx.values import constant, sizes

ROWS = "(float[3, 4] x) => (float[3, 4] y)"

# A dense layer as tf2onnx writes it, a convolution, and a node whose sizes nothing tells.
LAYERS = {
    "dense": """s{i} = Shape(x{i}) lead{i} = Gather(s{i}, free) rows{i} = ReduceProd(lead{i})
        flat{i} = Concat<axis=0>(rows{i}, width) back{i} = Concat<axis=0>(lead{i}, width)
        narrow{i} = Cast<to=1>(back{i}) wide{i} = Cast<to=7>(narrow{i})
        a{i} = Reshape(x{i}, flat{i}) b{i} = MatMul(a{i}, w) f{i} = Reshape(b{i}, wide{i})""",
    "convolution": "f{i} = Conv<pads=[1, 1]>(x{i}, kernel)",
    "opaque": "f{i} = Resize(x{i}, , scales)",
}


def residual_stack(path, kind, depth):
    body = " ".join(f"{LAYERS[kind]} x{i + 1} = Add(f{i}, x{i})".format(i=i) for i in range(depth))
    signature = f"(float[B, 4, {4 if kind == 'dense' else 'S'}] x0, float[3] scales) => (float[?, ?, ?] x{depth})"
    return write(path, signature, body, free=[0, 1], width=[4], w=(4, 4), kernel=(4, 4, 3))


def values_of(model):
    return {value.name: value for node in model.graph.all_nodes() for value in node.outputs}


@pytest.mark.parametrize("kind", LAYERS)
def test_ten_times_the_depth_is_ten_times_the_work(tmp_path, kind):
    shallow, deep = (residual_stack(tmp_path / f"{depth}.onnx", kind, depth) for depth in (12, 120))
    if kind == "dense":  # which has many nodes
        shallow, deep = residual_stack(shallow, kind, 3), residual_stack(deep, kind, 30)
    model = read(shallow)
    assert calls_made_by(lambda: read(deep)) < 13 * calls_made_by(lambda: read(shallow))
    assert (sizes(model.graph.outputs[0]) == sizes(model.graph.inputs[0])) == (kind != "opaque")


def test_sizes_are_those_that_onnx_runtime_finds(tmp_path):
    body = """
        cached = Concat<axis=2>(past, x) s = Shape(cached) total = Gather(s, two)
        positions = Slice(table, zero, total) odd = Slice(cached, one, end, two, two)
        tail = Slice(cached, minus_three, end, two) half = Div(total, two) head = Slice(cached, zero, half, two)
        count = Squeeze(total) start = Squeeze(one) steps = Range(start, count, start)
        padded = Pad(x, pads) pooled = MaxPool<kernel_shape=[3], strides=[2]>(padded)
        same = Conv<auto_pad="SAME_UPPER", strides=[3]>(cached, kernel) wide = Conv<dilations=[2]>(cached, kernel)
        flat = Flatten<axis=2>(cached) rest = Reshape(cached, rows) tiled = Tile(x, s) y = Add(x, mask)
    """
    numbers = {"zero": [0], "one": [1], "two": [2], "minus_three": [-3], "end": [2**63 - 1], "rows": [-1, 2]}
    signature = "(float[B, 2, S] x, float[C, 2, P] past, float[M, 1, 1] mask) => (float[?, ?, ?] y)"
    path = write(
        tmp_path / "a.onnx", signature, body, table=(9, 2), kernel=(2, 2, 3), pads=[0, 0, 1, 0, 0, 2], **numbers
    )
    model, proto = read(path), onnx.load(path)
    values = values_of(model)
    proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in values if name != "y")
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for batch, new, past, masks in ((1, 1, 4, 3), (2, 7, 5, 1), (3, 4, 2, 3)):
        given = {"x": (batch, 2, new), "past": (batch, 2, past), "mask": (masks, 1, 1)}
        results = session.run(list(values), {name: np.ones(shape, "float32") for name, shape in given.items()})
        resolver = shapes.resolver(model, given)
        assert [resolver.shape(sizes(value)) for value in values.values()] == [each.shape for each in results]
    assert sizes(values["y"]) != sizes(model.graph.inputs[0])  # the mask may widen the batch


def test_only_what_is_constant_and_small_is_folded(tmp_path):
    body = """
        root = Sqrt(two) quotient = Div(minus_seven, three) gamma = Add(scale, two) s = Shape(x) width = Gather(s, one)
        real = Cast<to=1>(width) factor = Reciprocal(real) huge = ConstantOfShape(billions) shifted = Add(default, two)
        noise = RandomUniformLike(two) dropped = Dropout(two, half, training) y = Identity(x)
    """
    numbers = {"two": 2.0, "half": 0.5, "minus_seven": -7, "three": 3, "one": 1, "billions": [2**20, 2**20]}
    signature = "(float[B, 4] x, float default) => (float[B, 4] y)"
    path = write(tmp_path / "a.onnx", signature, body, scale=np.ones(64), default=1.0, training=True, **numbers)
    values = values_of(read(path))
    assert [constant(values[name]) for name in ("root", "quotient", "factor")] == [np.float32(2**0.5), -2, 0.25]
    assert folded(values["gamma"]).tolist() == [3] * 64
    assert [folded(values[name]) for name in ("huge", "shifted", "noise", "dropped")] == [None] * 4
    ops.fuse(path, tmp_path / "b.onnx")
    assert "Sqrt" in op_types(path) and (tmp_path / "b.onnx").stat().st_size < path.stat().st_size + 500


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) z = If(yes)<then_branch=a() => (int64 p) {p = Size(x)}, "
        "else_branch=b() => (int64 q) {q = Gather(s, two)}>",
        "z = Add(most, two)",
        "a = Mul(most, most) b = Mul(a, a) z = Mod(b, two)",
    ],
)
def test_what_cannot_be_folded_is_unknown(tmp_path, body):
    signature = "(float[3, 4] x) => (float[3, 4] y, int64 z)"
    body += " y = LayerNormalization(x, gamma)"
    path = write(tmp_path / "a.onnx", signature, body, gamma=(4,), yes=True, two=2, most=2**63 - 1)
    report = ops.fuse(path, tmp_path / "b.onnx", verify=True)
    assert report.fused == {"FusedLayerNorm": 1} and report.verification.passed


def test_external_data_wherever_a_tensor_can_be(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "local": 1]>
        model (float[3, 4] x) => (float[3, 4] y) <bool yes = {1}> {
            a = local.Scale(x)
            b = If(yes) <then_branch = t() => (float[3, 4] p) <float[4] inner = {1, 2, 3, 4}> {p = Add(a, inner)},
                         else_branch = e() => (float[3, 4] q) {q = Identity(a)}>
            gamma = Constant<value = float[4] {2, 3, 5, 7}>()
            y = LayerNormalization(b, gamma, beta)
        }
        <domain: "local", opset_import: ["": 16]>
        Scale <factor: tensor = float[4] {4, 3, 2, 1}> (x) => (y) {
            c = Constant<value: tensor = @factor>() d = Constant<value = float[1] {3}>() e = Mul(x, c) y = Add(e, d)
        }
    """)
    parts = numpy_helper.from_array(np.float32([5, 6]), "beta"), numpy_helper.from_array(np.array([1, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    x = np.random.default_rng(0).standard_normal((3, 4), "float32")
    function, (sparse,), nodes = model.functions[0], model.graph.sparse_initializer, model.graph.node
    tensors = [function.attribute_proto[0].t, function.node[1].attribute[0].t, sparse.values, sparse.indices]
    with (tmp_path / "data").open("wb") as file:
        for tensor in (*tensors, nodes[1].attribute[0].g.initializer[0], nodes[2].attribute[0].t):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
            onnx.external_data_helper.set_external_data(tensor, "data", file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    (tmp_path / "a.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "out").mkdir()
    assert ops.fuse(tmp_path / "a.onnx", tmp_path / "out/b.onnx", target="onnxruntime").totals == {"LayerNorm": 1}
    (tmp_path / "data").unlink()
    (y,) = onnxruntime.InferenceSession(onnx.load(tmp_path / "out/b.onnx").SerializeToString()).run(None, {"x": x})
    expected = ops.layer_norm(
        x * np.float32([4, 3, 2, 1]) + np.float32([4, 5, 6, 7]), *np.float32([[2, 3, 5, 7], [0, 5, 0, 6]])
    )
    np.testing.assert_allclose(y, expected, atol=1e-4)


NORM = """m = ReduceMean<axes=[-1]>(r) d = Sub(r, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, epsilon)
    s = Sqrt(e) n = Div(d, s) y = Mul(n, gamma)"""


@pytest.mark.parametrize(
    ("opset", "first"),
    [
        (7, "c = Clip<min=-1.0, max=1.0>(x) r = Slice<starts=[1], ends=[3], axes=[2]>(c)"),
        (9, 'r = Upsample<mode="linear">(x, up)'),
        (9, "r = Upsample(x, up)"),
        (10, "r = Resize(x, up)"),
        (10, "r = Resize(x, down)"),
        (10, 'r = Resize<mode="linear">(x, up)'),
        (10, "r = Pad<pads=[0, 0, 1, 0, 0, 0, 2, 0], value=1.5>(x)"),
    ],
)
def test_an_old_opset_keeps_its_meaning(tmp_path, opset, first):
    numbers = {"two": 2.0, "epsilon": 1e-5, "up": [1, 1, 2.5, 1.0], "down": [1, 1.5, 0.6, 1.0]}
    signature = "(float[B, 2, 9, 8] x) => (float[B, ?, ?, 8] y)"
    path = write(tmp_path / "a.onnx", signature, f"{first} {NORM}", opset=opset, gamma=(8,), **numbers)
    model = onnx.load(path)
    model.ir_version = 3  # in which every initializer is listed as an input
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, path)
    report = fuse_and_verify(path)
    assert (report.fused, list(report.inputs)) == ({"FusedLayerNorm": 1}, ["x"])


def test_onnx_runtimes_own_nodes_survive_the_conversion(tmp_path):
    path = write(tmp_path / "a.onnx", ROWS, "y = LayerNormalization(x, gamma)", opset=9, gamma=(4,))
    assert fuse_and_verify(path).fused == {"FusedLayerNorm": 1}


def test_an_opset_that_cannot_be_converted_is_named(tmp_path):
    path = write(tmp_path / "a.onnx", ROWS, "y = Add<broadcast=1, axis=0>(x, column)", opset=0, column=(3,))
    with pytest.raises(ops.ArgumentError, match=r"opset 0, and ONNX cannot convert it .* from 11 to 29"):
        ops.fuse(path, tmp_path / "b.onnx")


def test_onnx_runtimes_norm_gives_the_dtype_of_its_scale(tmp_path):
    signature = "(float16[3, 4] x) => (float[3, 4] y)"
    path = write(tmp_path / "a.onnx", signature, "y = LayerNormalization(x, gamma)", opset=12, gamma=(4,))
    assert read(path).graph.outputs[0].meta["dtype"].numpy() == "float32"
