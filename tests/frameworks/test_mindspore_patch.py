"""`patch` on MindSpore cells, against the stock cells."""
# ruff: noqa: F811

import copy
import importlib
import pickle
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, amp, mint, nn, ops
from mindspore_support import away_from_the_checkout, both_modes, mode, normal  # noqa: F401

import tbe_ops
import tbe_ops.mindspore as fused
from tbe_ops.mindspore import nodes

X = Tensor(normal(2, 3, 8))


@pytest.fixture
def used(monkeypatch):
    """The operators that are called, or compiled into a graph."""
    names, select = [], nodes._select
    monkeypatch.setattr(nodes, "_select", lambda name, *rest: names.append(name) or select(name, *rest))
    return names


class Scale(nn.Cell):
    """An RMSNorm as Gemma has it, by another name."""

    def __init__(self):
        super().__init__()
        self.weight, self.eps = Parameter(Tensor(normal(8))), 3e-4

    def construct(self, hidden):
        wide = hidden.astype(ms.float32)
        return (wide * ops.rsqrt((wide * wide).mean(-1, True) + self.eps) * (1 + self.weight)).astype(hidden.dtype)


class WrittenNorm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = Parameter(Tensor(normal(8))), Parameter(Tensor(normal(8, seed=1)))

    def construct(self, x):
        x = x - x.mean(-1, True)
        return x / ops.sqrt((x * x).mean(-1, True) + 2e-5) * self.gain + self.shift


class Gated(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Dense(8, 16), nn.Dense(8, 16), nn.Dense(16, 8, has_bias=False)
        self.act = nn.SiLU()

    def construct(self, x):
        return x + self.down(self.act(self.gate(x)) * self.up(x))


class Mlp(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Dense(8, 16), nn.Dense(16, 8), nn.Dropout(p=0.1)

    def construct(self, x, scale=2.0):
        x = self.first(x)
        x = ops.gelu(x, approximate="tanh")
        x = self.second(x)
        return self.drop(x) * scale


def model():
    ms.set_seed(0)
    norm = nn.LayerNorm((8,), gamma_init=Tensor(normal(8)))
    return nn.SequentialCell(norm, Gated(), Scale(), Mlp(), WrittenNorm(), nn.GELU(False), nn.Dense(8, 4))


SWAPPED = {
    "0": "FusedLayerNorm",
    "1.down": "FusedGatedMatMul",
    "2": "FusedRmsNorm",
    "3.second": "FusedGeluMatMul",
    "4": "FusedLayerNorm",
    "6": "FusedGeluMatMul",
}
CALLS = ["layer_norm", "gated_matmul", "rms_norm", "gelu_matmul", "layer_norm", "gelu_matmul"]


def assert_same(actual, expected, tolerance=2e-5):
    expected = expected.asnumpy()
    np.testing.assert_allclose(actual.asnumpy(), expected, atol=tolerance * np.abs(expected).max(), strict=True)


@both_modes
def test_every_swap_runs_until_it_is_undone(mode, used):
    net = model()
    expected, names = net(X), list(net.parameters_dict())
    assert fused.patch(net) == fused.PatchReport(SWAPPED)
    assert (list(net.parameters_dict()), ms.get_context("mode")) == (names, mode)
    assert_same(net(X), expected)
    assert set(used) == set(CALLS) and (mode == ms.GRAPH_MODE or used == CALLS)
    assert fused.patch(net) == fused.PatchReport()

    used.clear()
    fused.unpatch(net)
    assert_same(net(X), expected, 0)
    assert not used


@pytest.mark.slow
@both_modes
def test_gradients_checkpoints_and_an_unknown_length(mode, used):
    stock, net = model(), model()
    fused.patch(net)
    for source, target in (stock, net), (net, stock):
        ms.save_checkpoint(source, "model.ckpt")
        assert ms.load_param_into_net(target, ms.load_checkpoint("model.ckpt")) == ([], [])
    assert_same(net(X), stock(X))  # a cell that has been compiled alone is parsed in another way
    ours, theirs = (ms.grad(each, None, each.trainable_params())(X) for each in (net, stock))
    assert "norm_grad" in used
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same(actual, expected, 1e-4)
    net.set_inputs(Tensor(shape=[2, None, 8], dtype=ms.float32))
    assert_same(net(X), stock(X))


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("level", ["O1", "O2", "O3", "auto"])
def test_mixed_precision_after_patch(mode, level):
    net = model()
    fused.patch(net)
    assert_same(amp.auto_mixed_precision(net, level)(X), amp.auto_mixed_precision(model(), level)(X), 0.02)


def test_what_the_operators_do_not_serve_takes_the_stock_path(used):
    scale, written, gated = Scale(), WrittenNorm(), Gated()
    calls = [(scale, X.double()), (scale, X[0, 0]), (scale, X[..., :1]), (written, X.half()), (gated, X[0, 0])]
    expected = [cell(x) for cell, x in calls]
    assert all(fused.patch(cell).swapped for cell in (scale, written, gated))
    for (cell, x), y in zip(calls, expected, strict=True):
        assert_same(cell(x), y, 0)
    assert not used


def test_later_changes_are_obeyed(used):
    def change(net):
        net[2].eps = 0.5
        net[1].down.register_forward_hook(lambda cell, inputs, y: y * 2)
        net[3].second = nn.SequentialCell(net[3].second, nn.ReLU())
        net.append(nn.Tanh())
        return net

    net = model()
    fused.patch(net)
    assert_same(change(net)(X), change(model())(X))
    assert used == ["layer_norm", "layer_norm"]


class Configured(Scale):
    tiny = 1e-6

    def __init__(self):
        super().__init__()
        self.config, self.shift = SimpleNamespace(gain=1.0), None

    def scaled(self, x):
        return x * ops.rsqrt((x * x).mean(-1, True) + self.tiny)

    def construct(self, x):
        y = self.scaled(x) * self.weight * self.config.gain
        return y if self.shift is None else y + self.shift


def test_whatever_a_norm_reads_may_change():
    for name, value in [("tiny", 0.5), ("shift", 1.0), ("scaled", ops.tanh), ("config", SimpleNamespace(gain=2.0))]:
        stock, norm = Configured(), Configured()
        assert fused.patch(norm).swapped
        setattr(stock, name, value)
        setattr(norm, name, value)
        assert_same(norm(X), stock(X), 0)
    fused.unpatch(norm)
    assert_same(pickle.loads(pickle.dumps(norm))(X), stock(X), 0)


def test_a_source_file_that_has_changed_is_not_used(tmp_path, monkeypatch):
    text = "from mindspore import nn, ops\nclass Edited(nn.Cell):\n"
    text += " def construct(self, x):\n  return self.dense(ops.gelu(x))"
    (tmp_path / "edited_cell.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    cell = importlib.import_module("edited_cell").Edited()
    cell.dense = nn.Dense(8, 8)
    (tmp_path / "edited_cell.py").write_text(text + " * 2")
    assert "no source that is current" in fused.patch(cell).skipped[""]


def test_a_patched_construct_is_compiled_without_complaint(capfd):
    norm = nn.LayerNorm((8,))
    expected = norm(X)
    fused.patch(norm)
    assert_same(ms.jit(norm.construct)(X), expected)
    assert "[ERROR]" not in capfd.readouterr().err


def test_a_copy_has_its_own_weights(used):
    net = nn.SequentialCell(nn.LayerNorm((8,)), Gated())
    expected = net(X)
    fused.patch(net)
    copied = copy.deepcopy(net)
    net[0].gamma.set_data(ops.zeros(8))
    fused.unpatch(net)
    assert_same(copied(X), expected)
    assert used == ["layer_norm", "gated_matmul"]


def test_mints_layer_norm():
    norm = mint.nn.LayerNorm((3, 8), eps=0.1, bias=False)
    assert fused.patch(norm).swapped == {"": "FusedLayerNorm"}
    assert_same(norm(input=X), Tensor(tbe_ops.layer_norm(X.asnumpy(), axis=(1, 2), epsilon=0.1)))


class EpsilonOutside(Scale):
    def construct(self, x):
        return x / (ops.sqrt((x * x).mean(-1, True)) + self.eps) * self.weight


class ChannelsFirst(Scale):
    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(1, True) + self.eps) * self.weight


class Detached(Scale):
    def construct(self, x):
        return x * ops.stop_gradient(ops.rsqrt((x * x).mean(-1, True) + self.eps)) * self.weight


def limited(x):
    return ops.minimum(x, 6e4)


class LimitedNorm(Configured):
    def construct(self, x):
        return self.scaled(limited(x)) * self.weight


class ShortInputsNorm(Configured):
    def construct(self, x):
        return self.scaled(x) * self.weight if x.shape[0] < 4096 else x


class KeepsTheActivation(Mlp):
    def construct(self, x):
        hidden = ops.gelu(self.first(x))
        y = self.second(hidden)
        return y, hidden


class FailsHere(Scale):
    def construct(self, x):
        return ops.rsqrt(x.astype(ms.bfloat16).mean(-1, True)).astype(x.dtype) * self.weight


class Rotary(nn.Cell):
    pass


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (EpsilonOutside, "its result is not"),
        (ChannelsFirst, "its result is not"),
        (Detached, "its gradients are not"),
        (LimitedNorm, "may depend on"),
        (ShortInputsNorm, "may depend on"),
        (KeepsTheActivation, "goes straight into"),
        (FailsHere, "does not run on a small input"),
        (Rotary, "rotations are not recognised"),
        (lambda: nn.LayerNorm((8,), dtype=ms.float64), "not confirmed for float64"),
        (lambda: nn.LayerNorm((8,), 1, 2), "span other axes"),
        (lambda: nn.SequentialCell(nn.GELU(), nn.Dense(8, 8, activation="relu")), "an activation of its own"),
    ],
)
def test_a_look_alike_is_left_and_named(make, reason):
    report = fused.patch(make())
    assert not report.swapped and reason in report.skipped[""]
    assert Parameter(X + 1).asnumpy().any()  # no error of a trial is left waiting


def test_only_a_cell_is_taken():
    with pytest.raises(tbe_ops.ArgumentError, match="patch: model is a function"):
        fused.patch(model)
