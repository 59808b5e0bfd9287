"""`patch` on hand-written models: what it knows by its results, what it must leave, and what keeps working."""

import copy
import itertools
import random
import sys
from collections import Counter

import pytest
import torch
from patched import assert_close, counted, gradients, shaken, twins
from torch import nn
from torch.nn import functional as F

import tbe_ops.torch as fused

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
ANGLES = torch.arange(9.0)[:, None] / torch.arange(1, 5)


class Scale(nn.Module):
    def __init__(self, formula=None):
        super().__init__()
        self.g, self.b, self.tiny = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.zeros(16)), 0.25
        self.formula = formula or (lambda self, x: (1 + self.g) * rms(x, self.tiny))

    def forward(self, x):
        return self.formula(self, x)


class HandNorm(Scale):
    pass


def rms(x, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def turn(x, c, s):
    a, b = x[..., 0::2], x[..., 1::2]
    c, s = c[: x.shape[2]], s[: x.shape[2]]
    return torch.stack((a * c - b * s, a * s + b * c), -1).flatten(-2)


def blend(heads):
    return heads.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = HandNorm(), nn.LayerNorm(16)
        self.w1, self.w2, self.w3 = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        self.tail = nn.Sequential(nn.Linear(16, 24), nn.GELU("tanh"), nn.Dropout(0.5), nn.Linear(24, 16))

    def forward(self, x):
        heads = self.first(x).unflatten(-1, (2, 8)).transpose(1, 2)
        x = self.second(x + blend(turn(heads, ANGLES.cos(), ANGLES.sin())))
        return self.tail(self.w2(F.silu(self.w1(x)) * self.w3(x)))


def assert_same(stock, model, *inputs):
    """Returns the calls."""
    (actual, calls), (expected, _) = counted(model, *inputs), counted(stock, *inputs)
    assert_close(actual, expected)
    assert_close(gradients(model, actual), gradients(stock, expected))
    return calls


def test_a_hand_written_model_is_fused_throughout():
    stock, model, report = twins(shaken(Block()).eval())
    assert report.skipped == {}
    assert report.swapped == {
        "": "FusedRope",
        "first": "FusedRmsNorm",
        "second": "FusedAddLayerNorm",
        "w2": "FusedGatedMatMul",
        "tail.3": "FusedGeluMatMul",
    }
    assert assert_same(stock, model, X) == Counter(report.swapped.values())
    assert "FusedGeluMatMul" not in assert_same(stock.train(), model.train(), X)  # now it drops units


def test_what_changes_after_patch_takes_effect(monkeypatch):
    stock, model, _ = twins(shaken(Block()).eval())
    for each in (stock, model):
        each.first.tiny, each.tail[1].approximate = 3.0, "none"
    monkeypatch.setattr(sys.modules[__name__], "blend", lambda heads: -heads.transpose(1, 2).flatten(2))
    assert assert_same(stock, model, X).keys() == {"FusedAddLayerNorm", "FusedGatedMatMul"}
    monkeypatch.setattr(Block, "forward", lambda self, x: self.w1(x))
    assert not assert_same(stock, model, X)


NORMS = {
    "offset": (lambda m, x: (1 + m.g) * rms(x, m.tiny), "FusedRmsNorm"),
    "plain": (lambda m, x: m.b * rms(x, 1e-6), "FusedRmsNorm"),
    "centred": (lambda m, x: m.b * rms(x - x.mean(-1, keepdim=True), 1e-12) + m.g, "FusedLayerNorm"),
    "epsilon outside": (lambda m, x: m.g * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8), "its result"),
    "unbiased": (lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * m.g, "its result"),
    "axis 1": (lambda m, x: m.g * x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt(), "its result"),
    "clamp": (lambda m, x: m.g * rms(x.clamp(-1e9, 1e9), 1e-6), "it uses clamp"),
    "values": (lambda m, x: m.g * rms(x, 1e-6) if x.sum() < 1e30 else x, "the values"),
    "length": (lambda m, x: m.g * rms(x, 1e-6) if x.shape[0] < 999 else x, "the size"),
    "training": (lambda m, x: m.g * rms(x, 1e-6) * (1 if m.training else 2), "its result"),
    "detached": (lambda m, x: m.g * x / (x.detach().square().mean(-1, True) + 1e-6).sqrt(), "it uses detach"),
    "state": (lambda m, x: setattr(m, "seen", 1) or m.g * rms(x, 1e-6), "it sets self.seen"),
    "chance": (lambda m, x: m.g * rms(x, 1e-6) if random.random() < 2 else x, "random numbers"),
    "first rows": (lambda m, x: m.g * rms(x[:512], 1e-6), "the size"),
    "noise": (lambda m, x: m.g * rms(x, 1e-6) + 1e-9 * torch.randn(1), "it uses randn"),
}


@pytest.mark.parametrize(("formula", "outcome"), NORMS.values(), ids=NORMS)
def test_a_norm_is_known_by_its_formula_and_not_by_its_weights(formula, outcome):
    stock, model, report = twins(HandNorm(formula))  # while its weights are zeros
    assert outcome in (report.swapped | report.skipped)[""]
    assert assert_same(shaken(stock), shaken(model), X) == Counter(report.swapped.values())


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.act = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16), nn.SiLU()


class Clamped(Parts):
    def forward(self, x):
        hidden = self.up(x) * F.gelu(self.gate(x).clamp(max=50), approximate="tanh")
        if x.shape[0] > 1:
            hidden = hidden.clamp(-99, 99)
        return self.down(hidden)


class ReadTwice(Parts):
    def forward(self, x):
        gate = self.act(self.gate(x))
        y = self.down(gate * self.up(x))
        return y + gate.mean()


class ReadInTheNextRound(Parts):
    def forward(self, x):
        gate = 0
        for _ in range(2):
            x = x + torch.as_tensor(gate).sum() / 1e4
            gate = self.act(self.gate(x))
            y = self.down(gate * self.up(x))
        return y


class ReadAfterALoop(Parts):
    def forward(self, x):
        gate = self.act(self.gate(x))
        y = self.down(gate * self.up(x))
        for _ in range(2):
            break
        return y + gate.mean()


class ChangedInBetween(Parts):
    def forward(self, x):
        raw = self.gate(x)
        gate = F.silu(raw.data)
        up = raw.mul_(0.5)
        return self.down(gate * up).detach() + self.down.bias


class Broadcast(Parts):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)[:, :1])


@pytest.mark.parametrize(
    ("kind", "calls"),
    [(Clamped, {"FusedGatedActivation": 1})]
    + [(kind, {}) for kind in (ReadTwice, ReadInTheNextRound, ReadAfterALoop, ChangedInBetween)],
)
def test_a_block_keeps_its_clamps_branches_and_other_readers(kind, calls):
    stock, model, report = twins(kind())
    assert assert_same(stock, model, X) == calls == Counter(report.swapped.values())
    assert bool(report.skipped) != bool(calls)
    torch.testing.assert_close(model(300 * X), stock(300 * X), rtol=1e-3, atol=0.1)


def test_a_gate_that_broadcasts_takes_the_stock_path():
    assert not assert_same(*twins(Broadcast())[:2], X)


def test_a_block_without_source_is_fused_if_it_has_no_branch():
    scope = {"Parts": Parts, "F": F}
    exec(
        "class Straight(Parts):\n"
        " def forward(self, x):\n"
        "  a, b = self.gate(x).repeat(1, 1, 2).chunk(2, dim=-1)\n"
        "  return x - 2 * self.down(F.silu(a) * -b[..., :])\n"
        "class Branching(Parts):\n"
        " def forward(self, x):\n"
        "  return self.down(F.silu(self.gate(x)) * self.up(x)) if self.training else x\n",
        scope,
    )
    assert assert_same(*twins(scope["Straight"]())[:2], X) == {"FusedGatedMatMul": 1}
    assert fused.patch(scope["Branching"]()).skipped == {"": "the source of its forward cannot be read"}


def apply_rope_to_short_inputs(x, cos, sin):
    return turn(x, cos, sin) if x.shape[2] < 4096 else x


class Rotating(nn.Module):
    def forward(self, x, cos, sin):
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


class RotatingShortInputs(nn.Module):
    def forward(self, x):
        return apply_rope_to_short_inputs(x, ANGLES.cos(), ANGLES.sin())


def test_a_rotation_is_fused_for_each_order_of_axes_that_it_is_given():
    stock, model, report = twins(Rotating())
    assert report.swapped == {"": "FusedRope"}
    x = X.view(2, 5, 2, 8).clone().requires_grad_()
    for heads, angles, calls in [(x, ANGLES[:5, None], 1), (x.transpose(1, 2), ANGLES[:5], 1), (x, ANGLES[0], 0)]:
        assert assert_same(stock, model, heads, angles.cos(), angles.sin()).total() == calls
    assert "depends on the size" in fused.patch(RotatingShortInputs()).skipped[""]


def turn_both(q, k, cos, sin):
    cos, sin, new = cos[: k.shape[2]], sin[: k.shape[2]], q.shape[2]
    return turn(q, cos[-new:], sin[-new:]), turn(k, cos, sin)


class RotatingTheLastQueries(nn.Module):
    def forward(self, q, k, cos, sin):
        return turn_both(q, k, cos, sin)


def test_a_query_that_is_shorter_than_its_keys_takes_the_stock_path():
    stock, model, _ = twins(RotatingTheLastQueries())
    keys = X.view(2, 2, 5, 8)
    for queries, calls in [(keys, 2), (keys[:, :, -1:], 0)]:
        actual, counts = counted(model, queries, keys, ANGLES.cos(), ANGLES.sin())
        assert_close(actual, stock(queries, keys, ANGLES.cos(), ANGLES.sin()))
        assert counts.total() == calls


def swap_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


class Rotary(nn.Module):
    def forward(self, x):
        angles = ANGLES[: x.shape[2]].repeat(1, 2)
        return angles.sin() * swap_halves(x) + x * angles.cos()


class RotaryInOnePiece(nn.Module):
    def forward(self, x):
        return x * ANGLES.repeat(1, 2).cos() + torch.cat((-x[..., 4:], x[..., :4]), -1) * ANGLES.repeat(1, 2).sin()


def test_a_rotation_that_is_written_out_is_fused_or_named():
    stock, model, report = twins(nn.ModuleList([Rotary(), RotaryInOnePiece()]))
    assert (report.swapped, list(report.skipped)) == ({"0": "FusedRope"}, ["1"])
    assert assert_same(stock[0], model[0], X.view(2, 2, 5, 8).clone().requires_grad_()) == {"FusedRope": 1}


@pytest.mark.filterwarnings("ignore")
def test_a_graph_is_left():
    for graph in (torch.jit.script(Scriptable()), torch.fx.symbolic_trace(Scriptable())):
        assert "it is a graph" in fused.patch(graph).skipped[""]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_norm_returns_the_stock_dtype_for_every_pair_of_dtypes():
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    kinds, floats = (
        (nn.LayerNorm, nn.RMSNorm, Gemma3RMSNorm, LlamaRMSNorm, T5LayerNorm),
        (torch.float32, torch.bfloat16, torch.float16),
    )
    for kind, of_x, of_weights, autocast in itertools.product(kinds, floats, floats, (False, True)):
        stock, model, _ = twins(shaken(kind(16)).to(of_weights))
        with torch.autocast("cpu", enabled=autocast):
            try:
                expected = stock(X.to(of_x))
            except RuntimeError:
                continue
            torch.testing.assert_close(model(X.to(of_x)), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_encoder_runs_what_is_reported_in_inference_too(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    stock, model, report = twins(shaken(nn.TransformerEncoder(layer, 1, enable_nested_tensor=not norm_first)).eval())
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        actual, calls = counted(model, X)
        assert calls == Counter(report.swapped.values()) == {"FusedLayerNorm": 2, "FusedGeluMatMul": 1}
        assert_close(actual, stock(X))
        assert_close(model(X, src_key_padding_mask=padding), stock(X, src_key_padding_mask=padding))


class Scriptable(Parts):
    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ScriptableNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def under_autocast(model):
    with torch.autocast("cpu"):
        return model[1].bfloat16()(X), model[0](X.bfloat16())


def quantised(model):
    quantisation = torch.ao.quantization
    model = nn.Sequential(quantisation.QuantStub(), model[0], quantisation.DeQuantStub())
    model.qconfig = quantisation.default_qconfig
    (model := quantisation.prepare(model))(X)
    return quantisation.convert(model)(X)


USES = {
    "float64": lambda model: model.double()(X.double()),
    "script": lambda model: torch.jit.script(model)(X),
    "trace": lambda model: torch.jit.trace(model, X)(X[:1]),
    "fx": lambda model: torch.fx.symbolic_trace(model)(X),
    "autocast": under_autocast,
    "jagged": lambda model: (model[:1] + model[3:])(
        torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged)
    ).values(),
    "meta": lambda model: torch.tensor(model.to("meta")(X.to("meta")).shape),
    "empty": lambda model: model(X[:0]),
    "keyword": lambda model: model[2](x=X),
    "static quantisation": quantised,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_what_worked_before_patch_works_after_it(use):
    parts = nn.LayerNorm(16), nn.RMSNorm(16), ScriptableNorm(), Scriptable(), nn.GELU(), nn.Linear(16, 16)
    stock, model, report = twins(shaken(nn.Sequential(*parts)).eval())
    assert len(report.swapped) == 5
    torch.testing.assert_close(use(model), use(stock))


def test_unpatch_keeps_what_patch_did_not_do():
    model = nn.Sequential(nn.LayerNorm(16), fused.LayerNorm(16), HandNorm(), nn.LayerNorm(16))
    model[3].forward = torch.neg
    assert fused.patch(model).skipped == {"3": "its forward has been replaced"}
    nn.utils.parametrize.register_parametrization(model[2], "g", nn.Softplus())
    expected = model(X)
    fused.unpatch(model)
    actual, calls = counted(model, X)
    assert [type(layer) for layer in model[:2]] == [nn.LayerNorm, fused.LayerNorm]
    assert calls == {"FusedLayerNorm": 1}
    assert_close(actual, expected)


EPSILON = 1e-6


class TwoStepNorm(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def scaled(self, x):
        return rms(x, EPSILON)

    def forward(self, x):
        return self.scaled(x) * self.weight


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(TwoStepNorm, "scaled"), *((kind, "forward") for kind in (nn.Linear, nn.SiLU, nn.LayerNorm, nn.RMSNorm))],
)
def test_a_method_that_another_library_replaces_is_called(owner, name, is_early, monkeypatch):
    stock = shaken(nn.Sequential(TwoStepNorm(), Scriptable(), nn.LayerNorm(16), nn.RMSNorm(16)))
    model, original = twins(stock)[1], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, x: original(self, x) + 1)
    if is_early:
        _, model, report = twins(stock)
        assert counted(model, X)[1] == Counter(report.swapped.values())
    assert_same(stock, model, X)


def test_each_patch_sees_the_globals_of_its_time(monkeypatch):
    fused.patch(TwoStepNorm())
    monkeypatch.setattr(sys.modules[__name__], "EPSILON", 0.5)
    assert assert_same(*twins(TwoStepNorm())[:2], X) == {"FusedRmsNorm": 1}


def test_a_norm_with_one_gain_for_all_is_named_as_left():
    assert fused.patch(TwoStepNorm(1)).skipped == {"": "its weights are single numbers"}


class Gate(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


def test_a_result_keeps_the_order_of_axes_that_a_view_needs():
    x = X.view(2, 5, 2, 8).transpose(0, 1)
    for stock, inputs in [(Gate(), (x, x)), (TwoStepNorm(8), (x,))]:
        model = twins(stock)[1]
        assert_close(model(*inputs).transpose(0, 1).view(-1), stock(*inputs).transpose(0, 1).view(-1))


def test_patch_fills_no_registry_and_runs_no_property():
    registry = []

    class Registered(Parts):
        def __init_subclass__(cls):
            registry.append(cls)

    class Cached(Registered):
        @property
        def cache(self):
            raise RuntimeError("there is none yet")

        def forward(self, x, is_cached=False):
            x = self.cache.add(x) if is_cached else x
            return self.down(self.act(self.gate(x)) * self.up(x))

    stock, model, _ = twins(Cached())
    assert assert_same(stock, copy.deepcopy(model), X) == {"FusedGatedMatMul": 1}
    fused.unpatch(model)
    assert registry == [Cached] == [type(model)]
