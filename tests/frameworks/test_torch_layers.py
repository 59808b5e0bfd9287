"""Our PyTorch layers: their weight files and their tables."""

import copy

import torch
from patched import assert_close, shaken
from torch import nn

import tbe_ops.torch as fused

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def test_stock_weights_load_into_our_layers_and_back():
    stock = shaken(nn.Sequential(nn.LayerNorm(16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 4)))
    ours = nn.Sequential(fused.LayerNorm(16), fused.RMSNorm(16), nn.Identity(), fused.GeluLinear(16, 4))
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())
    assert_close(ours(X), stock(X))
    torch.testing.assert_close(ours.double()(X.double()), stock.double()(X.double()))


def test_the_rotary_tables_survive_the_meta_device_and_casts():
    layer, x = fused.RotaryEmbedding(8, 4096), X.view(2, 5, 2, 8)
    positions = torch.arange(4091, 4096)
    with torch.device("meta"):
        empty, assigned = fused.RotaryEmbedding(8, 4096), fused.RotaryEmbedding(8, 4096)
    for other in (
        empty.to_empty(device="cpu"),
        assigned,
        copy.deepcopy(layer).bfloat16(),
        copy.deepcopy(layer).double(),
    ):
        assert other(x, positions).equal(layer(x, positions))
