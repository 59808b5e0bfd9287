"""Our cells under every kind of MindSpore's mixed precision."""
# ruff: noqa: F811

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, nn
from mindspore_support import away_from_the_checkout, mode, normal, slow_in_a_graph  # noqa: F401

import tbe_ops.mindspore as fused

CASTS = {
    "O1": lambda net: amp.auto_mixed_precision(net, "O1"),
    "O2": lambda net: amp.auto_mixed_precision(net, "O2"),
    "O3": lambda net: amp.auto_mixed_precision(net, "O3"),
    "auto": lambda net: amp.auto_mixed_precision(net, "auto"),
    "white list": lambda net: amp.custom_mixed_precision(net, white_list=[nn.Dense, fused.RMSNorm, fused.GeluDense]),
    "black list": lambda net: amp.custom_mixed_precision(net, black_list=[fused.RotaryEmbedding]),
    "to_float": lambda net: net.to_float(ms.float16),
    "to": lambda net: net.to(dtype=ms.float16),
}
QUICK = "O1", "O2"
X = Tensor(normal(2, 3, 2, 8))


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        ms.set_seed(0)
        self.dense, self.first, self.second = (
            nn.Dense(8, 8, has_bias=False),
            fused.AddLayerNorm((8,)),
            fused.AddRMSNorm(8),
        )
        self.chain = nn.SequentialCell(
            fused.LayerNorm((8,)), fused.RotaryEmbedding(8), fused.RMSNorm(8), fused.GeluDense(8, 8)
        )

    def construct(self, x):
        y, x = self.first(self.dense(x), x)
        y, x = self.second(self.dense(y), x)
        return self.chain(fused.gated_activation(y, x))


@slow_in_a_graph
@pytest.mark.parametrize(
    "cast", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASTS]
)
def test_every_cell_runs_and_trains(mode, cast):
    model = Model()
    expected = ms.value_and_grad(model, None, [model.dense.weight])(X)
    narrow = CASTS[cast](model)
    y, gradients = ms.value_and_grad(narrow, None, [model.dense.weight])(X.half() if cast == "to" else X)
    assert y.dtype == (ms.float16 if cast.startswith("to") else ms.float32)
    for actual, wanted in zip((y, *gradients), (expected[0], *expected[1]), strict=True):
        error = np.abs(actual.asnumpy() - wanted.asnumpy()).max()
        assert 0 < error < 0.02 * np.abs(wanted.asnumpy()).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "RotaryEmbedding", "GeluDense"])
def test_o1_of_a_cell_alone(name):
    cell = getattr(fused, name)(*{"LayerNorm": [(8,)], "GeluDense": [8, 8]}.get(name, [8]))
    expected = cell(X).asnumpy()
    np.testing.assert_allclose(CASTS["O1"](cell)(X).asnumpy(), expected, atol=1e-2, strict=True)


def test_o1_narrows_our_product_as_it_does_a_stock_one():
    y = CASTS["O1"](nn.SequentialCell(fused.GeluDense(8, 8)))(X).asnumpy()
    np.testing.assert_array_equal(y, y.astype("float16").astype("float32"), strict=True)


def test_the_tables_survive_a_cast_and_the_meta_device():
    rotary = fused.RotaryEmbedding(8)
    expected = rotary(X).asnumpy()
    rotary.to(dtype=ms.float16).to_float(ms.float16)(X)
    rotary.to("meta").to_empty(device="CPU").to_float(ms.float32)
    np.testing.assert_array_equal(rotary(X).asnumpy(), expected, strict=True)
    assert not rotary.state_dict()
