from collections.abc import Iterator

import numpy as np

from tbe_ops.core.cases import DTYPES, Case, normal


def rope(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    mode: str = "half",
    layout: str = "BSND",
    positions: np.ndarray | None = None,
    rotary_dim: int | None = None,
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


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        yield rope_case((2, 37, 4, 128), dtype)
    yield rope_case((2, 4, 37, 128), "float16", "interleaved", "BNSD", rotary_dim=64, rows="positions [B, S]")
    yield rope_case((2, 37, 3, 80), "float32", "interleaved", rows="per batch", per_element=True)
    yield rope_case((2, 3, 37, 80), "float16", "half", "BNSD", rotary_dim=20, rows="positions [S]")
