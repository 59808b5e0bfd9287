"""Seeded calls of RoPE."""

from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import DTYPES, Case, normal


def rope_case(
    shape: tuple[int, ...],
    dtype: str,
    mode: str = "half",
    layout: str = "BSND",
    *,
    rotary_dim: int | None = None,
    rows: str = "in order",
    per_element: bool = False,
    table_dtype: str = "float32",
    seed: int = 0,
) -> Case:
    """Random values and angles. `rows` is "in order", "per batch", "positions [S]" or "positions [B, S]"."""
    rng = np.random.default_rng(seed)
    batch, length = shape[0], shape[layout.index("S")]
    width = (rotary_dim or shape[-1]) // (1 if per_element else 2)
    angles = rng.uniform(-np.pi, np.pi, (batch, length, width) if rows == "per batch" else (length + 7, width))
    positions_shape = {"positions [S]": (length,), "positions [B, S]": (batch, length)}.get(rows)
    label = f"{dtype} {'×'.join(map(str, shape))} {layout}, {mode}"
    return Case(
        label + (f" of {rotary_dim}" if rotary_dim else "") + ("" if rows == "in order" else f", {rows}"),
        {
            "x": normal(rng, shape, dtype),
            "cos": np.cos(angles).astype(table_dtype),
            "sin": np.sin(angles).astype(table_dtype),
            "mode": mode,
            "layout": layout,
            "positions": None if positions_shape is None else rng.integers(0, len(angles), positions_shape),
            "rotary_dim": rotary_dim,
        },
    )


def rope_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield rope_case((2, 37, 4, 128), dtype)
    yield rope_case((2, 4, 37, 128), "float16", "interleaved", "BNSD", rotary_dim=64, rows="positions [B, S]")
    yield rope_case((2, 37, 3, 80), "float32", "interleaved", rows="per batch", per_element=True)
    yield rope_case((2, 3, 37, 80), "float16", "half", "BNSD", rotary_dim=20, rows="positions [S]")
