"""Rotary position embedding."""

from __future__ import annotations

from typing import Any, Mapping

from ..common.declaration import FLOATS, INDICES, Attribute, Declaration, Input, Output
from ..common.errors import require
from ..common.forms import sizes
from ..common.shapes import UNKNOWN


def _check_widths(size: Mapping[str, int], attributes: Mapping[str, Any]) -> None:
    head, rotated = size["D"], attributes["rotary_dim"] or size["D"]
    if attributes["rotary_dim"]:
        fits = rotated % 2 == 0 and (head == UNKNOWN or rotated <= head)
        require(fits, f"rotary_dim is {rotated}; it must be even, from 2 to x's head size, {head}")
    else:
        require(
            head == UNKNOWN or head % 2 == 0, f"x's head size is {head}; it must be even, unless rotary_dim is given"
        )
    require(
        UNKNOWN in (rotated, size["width"]) or size["width"] in (rotated // 2, rotated),
        f"cos is {size['width']} wide; for a rotary_dim of {rotated} it must be {rotated // 2} or {rotated}",
    )


ROPE = Declaration(
    "FusedRope",
    "rope",
    """Rotary position embedding of the first `rotary_dim` elements of each head, computed in float32.

    x is 4-D, "BSND" or "BNSD". `mode` pairs element i with i + rotary_dim / 2 ("half") or with its neighbour
    ("interleaved"). cos and sin are [length, ·] or [B, S, ·], with one value a pair or one an element. `positions`,
    [S] or [B, S], picks rows of a 2-D table.
    """,
    inputs=[
        Input("x", FLOATS, sizes("B, S, N, D", layout="BSND"), sizes("B, N, S, D", layout="BNSD")),
        Input(
            "cos",
            ["x", "float32"],
            sizes(">=S, width", positions="absent"),
            sizes("1|B, S, width", positions="absent"),
            sizes("length, width", positions="given", on_chip=False),
            sizes(">=1, width", positions="given", on_chip=True),  # a chip takes the nearest row for a bad position
        ),
        Input("sin", "cos"),
        Input("positions", INDICES, "S", "1|B, S", optional=True, keyword=True),
    ],
    outputs=[Output("y", "x")],
    attributes=[
        Attribute("mode", "half", choices=("half", "interleaved")),
        Attribute("layout", "BSND", choices=("BSND", "BNSD")),
        Attribute("rotary_dim", 0, least=2, defaults_to_none=True),  # 0 is the whole head
    ],
    check=_check_widths,
    known_on_chip=["D", "width"],
    known_on_cpu=["D", "width"],
    works_in_place=True,
    lacking_families=["Ascend310B"],
    has_tiling=True,
    backward="rope",  # the rotation back
)
