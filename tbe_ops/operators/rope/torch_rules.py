"""RoPE in PyTorch: gradients from its own operators."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def gradients(
    upstream: list[Tensor], inputs: dict[str, Any], wanted: Collection[str], mode: str, layout: str, rotary_dim: int
) -> dict[str, Tensor]:
    """Of (a, b) → (a·cos − b·sin, b·cos + a·sin), where a and b may each have a table entry of their own."""
    heads = layout.index("N")
    x, dy = inputs["x"].transpose(heads, 2), upstream[0].transpose(heads, 2)  # [B, S, N, D]
    width, table, positions = rotary_dim or x.shape[-1], inputs["cos"], inputs["positions"]
    per_element = table.shape[-1] == width

    def split(tensor: Tensor) -> Sequence[Tensor]:
        rotated = tensor[..., :width]
        return rotated.chunk(2, -1) if mode == "half" else (rotated[..., 0::2], rotated[..., 1::2])

    def join(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat((a, b), -1) if mode == "half" else torch.stack((a, b), -1).flatten(-2)

    def factors(whole: Tensor) -> Sequence[Tensor]:
        rows = (whole[..., : x.shape[1], :] if positions is None else whole[positions]).unsqueeze(-2)
        return split(rows) if per_element else (rows, rows)

    def into_table(of_a: Tensor, of_b: Tensor) -> Tensor:
        rows = (join(of_a, of_b) if per_element else of_a + of_b).sum(2)  # [B, S, ·]
        if positions is not None:
            return torch.zeros_like(table).index_add(0, positions.expand(x.shape[:2]).flatten(), rows.flatten(0, 1))
        if table.ndim == 3:
            return rows.sum_to_size(table.shape)
        return functional.pad(rows.sum(0), (0, 0, 0, table.shape[0] - x.shape[1]))

    (a, b), (da, db) = split(x), split(dy)
    found = {}
    if "x" in wanted:
        (cos_a, cos_b), (sin_a, sin_b) = factors(table), factors(inputs["sin"])
        dx = join(torch.addcmul(da * cos_a, db, sin_b), torch.addcmul(db * cos_b, da, sin_a, value=-1))
        found["x"] = (torch.cat((dx, dy[..., width:]), -1) if rotary_dim else dx).transpose(heads, 2)
    if "cos" in wanted:
        found["cos"] = into_table(da * a, db * b)
    if "sin" in wanted:
        found["sin"] = into_table(-da * b, db * a)
    return found
