"""Declarations that are unlike the pack's own, to hold shared code to the whole language."""

from tbe_ops.core.declarations import Attribute, Declaration, Input, Output, forms

FLOATS = ("float16", "float32")

HALVES = Declaration(
    "Halves",
    "halves",
    "Arithmetic on sizes, and `...` in the middle.",
    [Input("packed", FLOATS, "B, ..., W"), Input("extra", "packed", "1|B, >=W", optional=True)],
    [Output("half", "packed", "B, ..., W / parts"), Output("joined", "float32", "2 * B + 1, W - 2")],
    [Attribute("parts", 2, least=1)],
)
POOL = Declaration(
    "Pool",
    "pool",
    "Shapes that an attribute picks, and a scalar.",
    [Input("values", FLOATS), Input("weights", ["values", "float32"], forms.picked("over"), optional=True)],
    [
        Output("kept", "values", forms.reduced("over", keepdims=True, keep=True), forms.reduced("over", keep=False)),
        Output("spread", "float32", forms.picked("over", keepdims=True)),
        Output("count", "int64", ""),
    ],
    [Attribute("over", tuple, axes_of="values"), Attribute("keep", True)],
)
