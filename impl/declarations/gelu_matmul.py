"""GELU and the product after it."""

from ..common.declaration import FLOATS, SAME, Attribute, Declaration, Input, Output
from ..common.forms import sizes

GELU_MATMUL = Declaration(
    "FusedGeluMatMul",
    "gelu_matmul",
    """GELU(x) · w + bias. GELU is computed in float32 and rounded to x's dtype; the product accumulates in float32.

    x is [..., K]. w is [K, N], or [N, K] with `transpose_w`. `approximate` is "tanh" or "none" (erf). `out_dtype` is
    x's dtype or float32.
    """,
    inputs=[
        # The Cube calls of TIK have no bfloat16, and not every chip has float32.
        Input("x", FLOATS, "..., K", on_chip=["float16"]),
        Input("w", "x", sizes("K, N", transpose_w=False), sizes("N, K", transpose_w=True)),
        Input("bias", ["x", "float32"], "N", optional=True),
    ],
    outputs=[Output("y", ["x", "float32"], "..., N", dtype_attribute="out_dtype")],
    attributes=[
        Attribute("approximate", "tanh", choices=("tanh", "none")),
        Attribute("transpose_w", False),
        Attribute("out_dtype", SAME, choices=(SAME, *FLOATS), defaults_to_none=True),
    ],
    known_on_chip=["K", "N"],
    formats=[{}, {"w": "FRACTAL_NZ"}],
    lacking_families=["Ascend310B"],
    uses_cube=True,
    has_tiling=True,
    op_info={"heavyOp": {"flag": "true"}},  # so that CANN stores w in FRACTAL_NZ
)
