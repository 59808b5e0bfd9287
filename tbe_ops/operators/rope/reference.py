"""RoPE in float64."""

from __future__ import annotations

import numpy as np


def rope(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    mode: str,
    layout: str,
    positions: np.ndarray | None,
    rotary_dim: int | None,
) -> np.ndarray:
    y = x.astype(np.float64)
    heads = y if layout == "BSND" else y.swapaxes(1, 2)  # a view, [B, S, N, D]
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    first, second = slice(0, width // 2, 1), slice(width // 2, width, 1)
    if mode == "interleaved":
        first, second = slice(0, width, 2), slice(1, width, 2)

    def factors(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the first and the second element of each pair, [(B,) S, 1, width / 2]."""
        rows = table[..., : heads.shape[1], :] if positions is None else table[positions]
        rows = rows.astype(np.float64)[..., None, :]
        return (rows[..., first], rows[..., second]) if rows.shape[-1] == width else (rows, rows)

    (cos_a, cos_b), (sin_a, sin_b) = factors(cos), factors(sin)
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    return y
