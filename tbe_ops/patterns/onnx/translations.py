"""The steps that each type of ONNX node stands for. An output that is given none counts as "other"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxscript import ir

from tbe_ops.patterns.graph import Graph, Origin, Tensor, einsum_product, like, reduction
from tbe_ops.patterns.onnx.shape_arithmetic import slices
from tbe_ops.patterns.onnx.values import attribute, constant, integers

RUNTIME_DOMAIN = "com.microsoft"  # of most nodes that ONNX Runtime's optimiser writes


@dataclass
class Node:
    graph: Graph
    origin: Origin
    inputs: Sequence[Any]  # tensors, with None for an absent one
    outputs: Sequence[Tensor]

    @property
    def source(self) -> ir.Node:
        return self.origin.node

    def given(self, count: int) -> list[Any]:
        return [*self.inputs, *[None] * count][:count]

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.source, name, default)

    def axis(self, default: int = 0) -> int | None:
        """Counted from the front."""
        rank = self.inputs[0].rank
        return self.get("axis", default) % rank if rank else None

    def step(self, kind: str, *inputs: Tensor, into: Tensor | None = None, **attributes: Any) -> Tensor:
        """Unless `into` is given, the result is an intermediate one, like the first input."""
        return self.graph.add(self.origin, kind, inputs, into or like(inputs[0]), **attributes)

    def finish(self, kind: str, *inputs: Tensor, **attributes: Any) -> None:
        self.step(kind, *inputs, into=self.outputs[0], **attributes)


def _unary(kind: str, node: Node, **attributes: Any) -> None:
    node.finish(kind, node.inputs[0], **attributes)


def _binary(kind: str, node: Node) -> None:
    if len(node.inputs) == 2 and all(node.inputs):
        node.finish(kind, *node.inputs)


def _with_number(kind: str, name: str, node: Node, x: Tensor, other: Tensor | None) -> None:
    if other and other.number is not None and x.rank == node.outputs[0].rank:
        node.finish(kind, x, **{name: other.number})


def _maximum(node: Node) -> None:
    if len(node.inputs) == 2:
        _with_number("at_least", "bound", node, *sorted(node.inputs, key=lambda each: each.number is not None))


def _clip(node: Node) -> None:
    x, least, most = node.given(3)
    if not most:
        _with_number("at_least", "bound", node, x, least)


def _reduce(node: Node, *, is_sum: bool, of_squares: bool = False, with_root: bool = False) -> None:
    x, axes = node.inputs[0], integers(node.source, "axes", 1)
    if axes == [] and not node.get("noop_with_empty_axes"):
        axes = list(range(x.rank or 0))
    if attributes := reduction(x, axes, bool(node.get("keepdims", 1)), is_sum=is_sum):
        terms, result = node.step("power", x, exponent=2) if of_squares else x, node.outputs[0]
        total = node.step("mean", terms, into=like(result) if with_root else result, **attributes)
        if with_root:
            node.finish("power", total, exponent=0.5)


def _standardise(node: Node) -> None:
    """MeanVarianceNormalization, which ONNX defines as (x − mean) / (deviation + 1e-9)."""
    x = node.inputs[0]
    if attributes := reduction(x, node.get("axes", (0, 2, 3)), True, is_sum=False):
        centred = node.step("sub", x, node.step("mean", x, **attributes))
        variance = node.step("mean", node.step("power", centred, exponent=2), **attributes)
        epsilon = Tensor(x.dtype, (), number=1e-9, is_fixed=True)
        node.finish("div", centred, node.step("add", node.step("power", variance, exponent=0.5), epsilon))


def _pool(node: Node) -> None:
    """tf2onnx writes it for a mean over all axes but the first two."""
    x = node.inputs[0]
    node.finish("mean", x, **reduction(x, range(2, x.rank or 0), True, is_sum=False) or {})


def _transpose(node: Node) -> None:
    if rank := node.inputs[0].rank:
        node.finish("transpose", node.inputs[0], order=list(node.get("perm", range(rank)[::-1])))


def _slice(node: Node) -> None:
    x, cuts = node.inputs[0], slices(node.source) or {}
    cuts = {axis: cut for axis, cut in cuts.items() if cut != (0, x.shape[axis], 1)}
    if len(cuts) != 1:
        node.finish("pick", x, axis=None, positions=None)
        return
    ((axis, bounds),) = cuts.items()
    is_known = all(bound is not None and bound.is_Integer for bound in bounds) and bounds[2] > 0
    node.finish("pick", x, axis=axis, positions=range(*bounds) if is_known else None)


def _split(node: Node) -> None:
    axis, start = node.axis(), 0
    lengths = [None if axis is None or not part.shape else part.shape[axis] for part in node.outputs]
    known = [length for length in lengths if isinstance(length, int)]
    for place, part in enumerate(node.outputs):
        positions = range(start, start := start + known[place]) if known == lengths else None
        node.step("pick", node.inputs[0], into=part, axis=axis, positions=positions)


def _gather(node: Node) -> None:
    x, axis, indices = node.inputs[0], node.axis(), constant(node.inputs[1].value)
    size = None if axis is None else x.shape[axis]
    if indices is not None and isinstance(size, int) and all(-size <= index < size for index in indices.flat):
        node.finish("pick", x, axis=axis, positions=indices.ravel().tolist())


def _product(node: Node) -> None:
    """MatMul, Gemm, and ONNX Runtime's FusedMatMul."""
    a, w, bias = node.given(3)
    attributes: dict[str, Any] = {"transpose_w": bool(node.get("transB"))}
    for name, plain in {"transA": 0, "transBatchA": 0, "transBatchB": 0, "alpha": 1, "beta": 1}.items():
        if node.get(name, plain) != plain and (name != "beta" or bias):
            attributes["fault"] = f"{node.origin.op_type} has {name} = {node.get(name):g}"
    if not bias:
        node.finish("matmul", a, w, **attributes)
        return
    product = node.step("matmul", a, w, into=like(node.outputs[0]), **attributes)
    node.finish("other" if "fault" in attributes else "add", product, bias)


def _norm(node: Node, x: Tensor, gamma: Tensor | None, beta: Tensor | None, **attributes: Any) -> None:
    if not gamma:
        return
    normalised = node.step("normalise", x, **attributes)
    scaled = node.step("mul", normalised, gamma, into=like(node.outputs[0]) if beta else node.outputs[0])
    if beta:
        node.finish("add", scaled, beta)
    for statistic in node.outputs[1:3]:
        if statistic.is_output or statistic.value.uses():
            node.step("other", normalised, into=statistic)


def _plain_norm(node: Node, *, centre: bool) -> None:
    axis, rank = node.axis(-1), node.inputs[0].rank
    axes = None if axis is None else list(range(axis - rank, 0))
    _norm(node, *node.given(3), centre=centre, axes=axes, epsilon=node.get("epsilon", 1e-5))


def _skip_norm(node: Node, *, centre: bool) -> None:
    x, skip, gamma, *others = node.given(5)
    beta, bias = others if centre else (None, others[0])
    if skip and x.rank and skip.rank:
        total = node.outputs[3] if len(node.outputs) > 3 and node.outputs[3].value.name else None
        total = node.step("add", node.step("add", x, bias) if bias else x, skip, into=total)
        _norm(node, total, gamma, beta, centre=centre, axes=[-1], epsilon=node.get("epsilon", 1e-12))


def _gelu(node: Node, approximate: str) -> None:
    x, bias = node.given(2)
    node.finish("gelu", node.step("add", x, bias) if bias else x, approximate=node.get("approximate", approximate))


def _swish(node: Node, alpha: float) -> None:
    """With a second input it is SwiGLU."""
    x, up = node.given(2)
    factor = Tensor(x.dtype, (), number=node.get("alpha", alpha), is_fixed=True)
    curve = node.step("sigmoid", node.step("mul", x, factor))
    node.finish("mul", *((node.step("mul", x, curve), up) if up else (x, curve)))


def _geglu(node: Node) -> None:
    gate, up = node.given(2)
    if up:
        node.finish("mul", node.step("gelu", gate, approximate=node.get("approximate", "none")), up)


def _dropout(node: Node) -> None:
    """Outside training it is a copy."""
    x, _, training = node.given(3)
    if not training or training.number == 0:
        node.finish("cast", x)
        for mask in node.outputs[1:]:
            if not (mask.is_output or mask.value.uses()):
                node.step("other", into=mask)


def _einsum(node: Node) -> None:
    if len(node.inputs) == 2 and all(node.inputs):
        node.finish("matmul", *node.inputs, **einsum_product(node.get("equation", "")))


def _rotate(node: Node, *inputs: Tensor | None) -> None:
    attributes = {"interleaved": node.get("interleaved", 0), "rotary_dim": node.get("rotary_embedding_dim", 0)}
    node.finish("rotate", *(each for each in inputs if each), **attributes)


def _runtime_rotate(node: Node) -> None:
    x, positions, cos, sin = node.given(4)
    is_plain = node.get("scale", 1) == 1 and not node.get("is_packed_batching")
    if is_plain and cos and sin and positions and positions.rank == 2:  # a single position would be an offset
        _rotate(node, x, cos, sin, positions)


TRANSLATIONS: dict[str, Callable[[Node], None]] = {
    **{name: partial(_binary, name.lower()) for name in ("Add", "Sub", "Mul", "Div")},
    **{name: partial(_unary, name.lower()) for name in ("Neg", "Erf", "Tanh", "Sigmoid")},
    **dict.fromkeys(("Identity", "Cast", "CastLike"), partial(_unary, "cast")),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), partial(_unary, "reshape")),
    **dict.fromkeys(("MatMul", "Gemm", f"{RUNTIME_DOMAIN}.FusedMatMul"), _product),
    "Einsum": _einsum,
    "Dropout": _dropout,
    "Sum": partial(_binary, "add"),
    "Erfc": partial(_unary, "erfc"),  # not ONNX's, but tf2onnx leaves it in Keras's GELU
    "Pow": lambda node: _with_number("power", "exponent", node, *node.given(2)),
    "Sqrt": partial(_unary, "power", exponent=0.5),
    "Reciprocal": partial(_unary, "power", exponent=-1),
    "Max": _maximum,
    "Clip": _clip,
    "Relu": partial(_unary, "at_least", bound=0),
    "ReduceMean": partial(_reduce, is_sum=False),
    "ReduceSum": partial(_reduce, is_sum=True),
    "ReduceSumSquare": partial(_reduce, is_sum=True, of_squares=True),
    "ReduceL2": partial(_reduce, is_sum=True, of_squares=True, with_root=True),
    "MeanVarianceNormalization": _standardise,
    "GlobalAveragePool": _pool,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": lambda node: node.finish("concat", *node.inputs, axis=node.axis()),
    "LayerNormalization": partial(_plain_norm, centre=True),
    "RMSNormalization": partial(_plain_norm, centre=False),
    "SimplifiedLayerNormalization": partial(_plain_norm, centre=False),
    "Gelu": partial(_gelu, approximate="none"),
    "GeGLU": _geglu,
    **dict.fromkeys(("Swish", "SwiGLU"), partial(_swish, alpha=1.0)),
    "RotaryEmbedding": lambda node: _rotate(node, *node.inputs),
    f"{RUNTIME_DOMAIN}.SkipLayerNormalization": partial(_skip_norm, centre=True),
    f"{RUNTIME_DOMAIN}.SkipSimplifiedLayerNormalization": partial(_skip_norm, centre=False),
    f"{RUNTIME_DOMAIN}.Gelu": partial(_gelu, approximate="none"),
    f"{RUNTIME_DOMAIN}.BiasGelu": partial(_gelu, approximate="none"),
    f"{RUNTIME_DOMAIN}.FastGelu": partial(_gelu, approximate="tanh"),
    f"{RUNTIME_DOMAIN}.QuickGelu": partial(_swish, alpha=1.702),
    f"{RUNTIME_DOMAIN}.RotaryEmbedding": _runtime_rotate,
}
