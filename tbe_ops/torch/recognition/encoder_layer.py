"""`nn.TransformerEncoderLayer`, which in inference runs as one kernel and calls none of its parts."""

from typing import Any

from torch import Tensor, nn

from tbe_ops.torch.recognition.findings import Findings
from tbe_ops.torch.serving import serves

_STOCK = nn.TransformerEncoderLayer.forward


def find(module: nn.Module, found: Findings) -> None:
    if type(module).forward is _STOCK:
        found.methods["forward"] = _part_by_part


def _part_by_part(
    self: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Tensor:
    masks = src_mask, src_key_padding_mask, is_causal
    if not serves("layer_norm", src, None, None):
        return _STOCK(self, src, *masks)
    if self.norm_first:
        x = src + self._sa_block(self.norm1(src), *masks)
        return x + self._ff_block(self.norm2(x))
    x = self.norm1(src + self._sa_block(src, *masks))
    return self.norm2(x + self._ff_block(x))
