"""The activations of a feed-forward block, the product after them, and the activations' backward pass."""

from __future__ import annotations

from ..common.declaration import FLOATS, SAME, Attribute, Declaration, Input, Output
from ..common.forms import like, sizes

_ACTIVATION = Attribute("activation", "silu", choices=("silu", "gelu", "gelu_tanh"))


def _product(op_type: str, name: str, doc: str, first: str, *others: str, activation: Attribute) -> Declaration:
    """The left factor is computed from the inputs `first` and `others`, which are alike."""
    return Declaration(
        op_type,
        name,
        doc,
        inputs=[
            # The Cube calls of TIK have no bfloat16, and not every chip has float32.
            Input(first, FLOATS, "..., K", on_chip=["float16"]),
            *(Input(other, first) for other in others),
            Input("w", first, sizes("K, N", transpose_w=False), sizes("N, K", transpose_w=True)),
            Input("bias", [first, "float32"], "N", optional=True),
        ],
        outputs=[Output("y", [first, "float32"], "..., N", dtype_attribute="out_dtype")],
        attributes=[
            activation,
            Attribute("transpose_w", False),
            Attribute("out_dtype", SAME, choices=(SAME, *FLOATS), defaults_to_none=True),
        ],
        known_on_chip=["K", "N"],
        formats=[{}, {"w": "FRACTAL_NZ"}],
        lacking_families=["Ascend310B"],
        uses_cube=True,
        has_tiling=True,
        op_info={"heavyOp": {"flag": "true"}},  # so that CANN stores w in FRACTAL_NZ
        backward="activation_grad",
    )


GELU_MATMUL = _product(
    "FusedGeluMatMul",
    "gelu_matmul",
    """GELU(x) · w + bias. GELU is computed in float32 and rounded to x's dtype; the product accumulates in float32.

    x is [..., K]. w is [K, N], or [N, K] with `transpose_w`. `approximate` is "tanh", "none" (erf) or "sigmoid"
    (QuickGELU). `out_dtype` is x's dtype or float32.
    """,
    "x",
    activation=Attribute("approximate", "tanh", choices=("tanh", "none", "sigmoid")),
)

GATED_MATMUL = _product(
    "FusedGatedMatMul",
    "gated_matmul",
    """`gated_activation`(gate, up) · w + bias. The left factor has gate's dtype; the product accumulates in float32.

    gate and up are [..., K]. w is [K, N], or [N, K] with `transpose_w`. `out_dtype` is gate's dtype or float32.
    """,
    "gate",
    "up",
    activation=_ACTIVATION,
)

GATED_ACTIVATION = Declaration(
    "FusedGatedActivation",
    "gated_activation",
    """activation(gate) · up, element by element, computed in float32 and rounded once.

    gate and up have one shape and dtype. `activation` is "silu" (SwiGLU), or "gelu" (erf) or "gelu_tanh" (GeGLU).
    """,
    inputs=[Input("gate", FLOATS), Input("up", "gate")],
    outputs=[Output("y", "gate")],
    attributes=[_ACTIVATION],
    works_in_place=True,
    has_tiling=True,
    backward="activation_grad",
)

ACTIVATION_GRAD = Declaration(
    "FusedActivationGrad",
    "activation_grad",
    """The gradients of y = activation(x), or with up of y = activation(x) · up, and y itself, computed in float32.

    In front of a product, y is the left factor, from which the gradient of w is made. dup without up, and y without
    `with_y`, are a single zero.
    """,
    inputs=[Input("dy", FLOATS), Input("x", "dy"), Input("up", "dy", optional=True)],
    outputs=[
        Output("dx", "dy"),
        Output("dup", "dy", like("dy", up="given"), "1"),
        Output("y", "dy", like("dy", with_y=True), "1"),
    ],
    attributes=[
        Attribute("activation", "silu", choices=(*_ACTIVATION.choices, "gelu_sigmoid")),
        Attribute("with_y", True),
    ],
    has_tiling=True,
    is_backward=True,
)
