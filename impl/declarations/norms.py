"""LayerNorm and RMSNorm, each also with a residual sum in front, and their backward pass."""

from __future__ import annotations

from dataclasses import replace

from ..common.declaration import FLOATS, Attribute, Declaration, Input, Output
from ..common.forms import picked, sizes

_PARAMETER_FORMS = picked("axes"), picked("axes", keepdims=True, on_chip=True)
_X, _RESIDUAL = Input("x", FLOATS), Input("residual", "x")
_GAMMA = Input("gamma", ["x", "float32"], *_PARAMETER_FORMS, optional=True, neutral=1)
_BETA = Input("beta", ["x", "float32"], *_PARAMETER_FORMS, optional=True)

# Of x and what is like it, and of gamma and beta.
_FORMATS = [(x, "ND") for x in ("ND", "NCHW", "NHWC")]
_FORMATS += [(x, parameters) for x in ("NC1HWC0", "FRACTAL_NZ") for parameters in ("ND", x)]
_LAYER_EPSILON, _RMS_EPSILON = 1e-5, 1e-6


def _norm(op_type: str, name: str, doc: str, inputs: list[Input], epsilon: float, variant_of: str = "") -> Declaration:
    outputs = [Output("y", "x"), Output("sum", "x")] if _RESIDUAL in inputs else [Output("y", "x")]
    return Declaration(
        op_type,
        name,
        doc,
        inputs,
        outputs,
        [Attribute("axes", (-1,), axes_of="x", alias="axis"), Attribute("epsilon", epsilon, least=0)],
        known_on_chip=["axes"],  # tiling hands a kernel storage sizes only, so 1 / length must be a constant
        formats=[
            {tensor.name: parameters if tensor.optional else x for tensor in [*inputs, *outputs]}
            for x, parameters in _FORMATS
        ],
        works_in_place=True,
        variant_of=variant_of,
        op_info={"dynamicFormat": {"flag": "true"}},
        backward="norm_grad",
    )


LAYER_NORM = _norm(
    "FusedLayerNorm",
    "layer_norm",
    """(x − mean) / sqrt(variance + epsilon) · gamma + beta, with float32 statistics.

    `axis` names exactly the logical axes to normalise, whatever x's format. gamma and beta have the shape of those
    axes, in the order in which x has them.
    """,
    [_X, _GAMMA, _BETA],
    _LAYER_EPSILON,
)
RMS_NORM = _norm(
    "FusedRmsNorm",
    "rms_norm",
    """x / sqrt(mean(x²) + epsilon) · gamma, with float32 statistics.

    `axis` and gamma are as in `layer_norm`.
    """,
    [_X, _GAMMA],
    _RMS_EPSILON,
)
ADD_LAYER_NORM = _norm(
    "FusedAddLayerNorm",
    "add_layer_norm",
    "`layer_norm` of x + residual, and that sum. The sum is normalised before it is rounded.",
    [_X, _RESIDUAL, _GAMMA, _BETA],
    _LAYER_EPSILON,
    variant_of=LAYER_NORM.name,
)
ADD_RMS_NORM = _norm(
    "FusedAddRmsNorm",
    "add_rms_norm",
    "`rms_norm` of x + residual, and that sum. The sum is normalised before it is rounded.",
    [_X, _RESIDUAL, _GAMMA],
    _RMS_EPSILON,
    variant_of=RMS_NORM.name,
)


def _row_form(op_type: str, name: str, layer: Declaration, rms: Declaration) -> Declaration:
    """A type of its own, since CANN's automatic tiling serves only a type that has no tiling function."""
    return replace(
        layer,
        op_type=op_type,
        name=name,
        doc=f"`{layer.name}` if `centre`, and otherwise `{rms.name}`, over the last axis and in TIK.",
        attributes=[*layer.attributes, Attribute("centre", True)],
        formats=[{}],
        has_tiling=True,
        form_of={layer.name: {"centre": True}, rms.name: {"centre": False}},
        variant_of="",
        op_info={},
    )


ROW_NORM = _row_form("FusedRowNorm", "row_norm", LAYER_NORM, RMS_NORM)
ADD_ROW_NORM = _row_form("FusedAddRowNorm", "add_row_norm", ADD_LAYER_NORM, ADD_RMS_NORM)

PART_ROWS = 16  # of any width and dtype, they end with a 32-byte block, so no two cores share one

NORM_GRAD = Declaration(
    "FusedNormGrad",
    "norm_grad",
    """The gradients of `layer_norm` if `centre`, and otherwise of `rms_norm`, over the last axis, from that of y.

    For an add form, x is its `sum` and dsum the gradient of that; dx then serves both terms. The rows are cut into
    `parts` runs of one length, the least multiple of 16 that covers them. dgamma and dbeta have a sum for each run,
    so that a chip's cores need not wait for each other. One that is not wanted is a single zero.
    """,
    inputs=[
        Input("dy", FLOATS, "..., W"),
        Input("x", "dy"),
        Input("gamma", ["dy", "float32"], "W"),
        Input("dsum", "dy", optional=True),
    ],
    outputs=[
        Output("dx", "dy"),
        Output("dgamma", "float32", sizes("parts, W", with_dgamma=True), "1, 1"),
        Output("dbeta", "float32", sizes("parts, W", with_dbeta=True), "1, 1"),
    ],
    attributes=[
        Attribute("epsilon", _LAYER_EPSILON, least=0),
        Attribute("centre", True),
        Attribute("with_dgamma", True),
        Attribute("with_dbeta", True),
        Attribute("parts", 1, least=1),
    ],
    known_on_chip=["W"],
    has_tiling=True,
    is_backward=True,
)
