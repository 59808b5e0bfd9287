"""The torch.library operators and the layers: values, gradients, tracing and refusals."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from tails import arrays_of, assert_gradients_in_the_tails
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch_cases import HEADS, ONE_OF_A_KIND, ROWS, TABLE, UNUSUAL, USUAL, X, plain, plain_rope, tensors

import tbe_ops as ops
import tbe_ops.torch as fused
from tbe_ops.operators.registry import operators
from tbe_ops.torch.serving import serves
from tbe_ops.torch.tensors import to_array, to_tensor


@pytest.mark.parametrize(
    ("name", "shapes", "options", "dtype"),
    [(*case, torch.float32) for case in USUAL + UNUSUAL]
    + [(*case, torch.bfloat16) for case in ONE_OF_A_KIND]
    + [(*USUAL[3], torch.float16)],
    ids=lambda value: str(value) if isinstance(value, str | torch.dtype) else "",
)
def test_values_and_every_gradient_match_float64(name, shapes, options, dtype):
    inputs = tensors(dtype, **shapes)
    exact_inputs = {key: tensor.detach().double().requires_grad_() for key, tensor in inputs.items()}
    results, exact = getattr(fused, name)(**inputs, **options), plain(name, **exact_inputs, **options)
    results = results if isinstance(results, tuple) else (results,)
    torch.manual_seed(1)
    upstream = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, list(inputs.values()), upstream)
    exact_gradients = torch.autograd.grad(exact, list(exact_inputs.values()), [u.double() for u in upstream])
    tolerance = max(torch.finfo(dtype).eps, 2e-6)
    for actual, expected in zip((*results, *gradients), (*exact, *exact_gradients), strict=True):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(("name", "shapes"), [case[:2] for case in USUAL])
def test_opcheck_with_the_names_of_op_info(name, shapes):
    """Tracing the backward pass takes longest, and the compiled block below does that too."""
    declaration = operators()[name].declaration
    overload = getattr(torch.ops.tbe_ops, declaration.op_type).default
    assert [a.name for a in overload._schema.arguments] == [
        a.name for a in (*declaration.inputs, *declaration.attributes)
    ]
    inputs = tensors(**shapes) | {"positions": ROWS}
    arguments = [inputs[tensor.name] for tensor in declaration.inputs] + [a.default for a in declaration.attributes]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (name == "gated_matmul")
    assert set(torch.library.opcheck(overload, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_shared_and_tensors_stay_ordinary(dtype):
    x = torch.randn(X).to(dtype)
    assert to_tensor(to_array(x).copy()).equal(x)
    assert to_array(x).ctypes.data == x.data_ptr()
    y = fused.rms_norm(x.requires_grad_(), torch.ones(16, dtype=dtype))
    y.mul_(2).sum().backward()
    assert x.grad.shape == X
    assert x.untyped_storage().resizable()


def test_a_result_outlives_the_reuse_of_memory():
    x = torch.randn(64, 1024)
    row = fused.rms_norm(x)[3]
    expected = row.clone()
    for _ in range(3):
        fused.rms_norm(-x)
    assert row.equal(expected)


def test_strided_and_empty_tensors():
    x, gamma = torch.randn(16, 5, 2).permute(2, 1, 0), torch.randn(32)[::2].requires_grad_()
    torch.testing.assert_close(fused.rms_norm(x, gamma), functional.rms_norm(x, (16,), gamma, 1e-6))
    for name, shapes, _ in USUAL:
        inputs = tensors(**{key: (2, 0, *s[2:]) if s in (X, HEADS) else s for key, s in shapes.items()})
        y = getattr(fused, name)(**inputs)
        y = y[0] if isinstance(y, tuple) else y
        assert y.shape[:2] == (2, 0)
        assert not any(gradient.any() for gradient in torch.autograd.grad(y.sum(), list(inputs.values())))


def test_out_dtype_takes_a_torch_dtype():
    inputs = tensors(torch.bfloat16, **USUAL[4][1])
    assert fused.gelu_matmul(**inputs, out_dtype=torch.float32).dtype == torch.float32
    on_meta = {key: tensor.to("meta") for key, tensor in inputs.items()}
    y = fused.gelu_matmul(**on_meta, out_dtype=torch.float32)
    assert (y.shape, y.dtype, y.is_meta) == ((2, 5, 7), torch.float32, True)


def without_storage(tensor):
    fused.rms_norm(tensor)  # so that the call is a known one
    tensor.untyped_storage().resize_(0)  # as FSDP does
    return tensor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fused.layer_norm(torch.ones(X), torch.ones(16, device="meta")), "gamma is on meta"),
        (lambda: fused.layer_norm(torch.ones(X), torch.ones(5)), r"layer_norm: gamma has shape \(5,\)"),
        (lambda: fused.rms_norm(torch.ones(X, dtype=torch.float64)), "x has dtype float64"),
        (lambda: fused.rms_norm(torch.ones(X, dtype=torch.int32)), r"convert it with x.to\(torch.float32\)"),
        (lambda: fused.rms_norm(without_storage(torch.ones(X))), "rms_norm: an input has no memory"),
        (lambda: fused.gated_activation(*torch.ones(2, 3), activation=["silu"]), r"activation is \['silu'\]"),
        (lambda: fused.rms_norm(torch.ones(X, device="meta"), axis=3), "rms_norm: axis is"),
        (lambda: fused.rope(torch.ones(HEADS), *torch.ones(2, *TABLE), rotary_dim=0), "rotary_dim is 0"),
        (lambda: fused.rope(torch.ones(HEADS), *torch.ones(2, *TABLE), positions=ROWS + 1), "positions holds 9"),
        (lambda: fused.LayerNorm(8, elementwise_affine=False)(torch.ones(X)), r"must end in \(8,\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ops.ArgumentError, match=message):
        call()


def test_only_plain_tensors_in_declared_dtypes_are_served():
    x, gamma = torch.ones(X), nn.Parameter(torch.ones(16))
    assert serves("layer_norm", x, None, gamma) and serves("rms_norm", x.bfloat16(), gamma)
    subclass = type("Subclass", (torch.Tensor,), {})
    for other in (x.double(), x.to("meta"), x.to_sparse(), x.as_subclass(subclass), x.numpy(), None):
        assert not serves("rms_norm", other, None) and not serves("add_rms_norm", x, other, None)
    assert not serves("rms_norm", x, gamma.bfloat16())


def test_another_device_is_refused_while_tracing():
    with (
        FakeTensorMode(),
        pytest.raises(ops.ArgumentError, match=r"x is on cuda.*on the CPU and on an Ascend NPU only"),
    ):
        fused.rms_norm(torch.empty(X, device="cuda"))


def test_without_pytorch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import tbe_ops.torch"
    assert "pip install torch" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("LayerNorm", {"normalized_shape": (5, 16), "bias": False}, torch.float32),
        ("LayerNorm", {"normalized_shape": 16, "elementwise_affine": False}, torch.float32),
        ("RMSNorm", {"normalized_shape": 16}, torch.float32),
        ("RMSNorm", {"normalized_shape": 16}, torch.bfloat16),
    ],
)
def test_a_norm_layer_drops_in(name, options, dtype):
    stock, ours = (getattr(module, name)(**options, dtype=dtype) for module in (nn, fused))
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(X, dtype=dtype) * 1e-3  # so that epsilon matters
    torch.testing.assert_close(ours(x), stock(x))


class Block(nn.Module):
    """A transformer block with all six layers."""

    def __init__(self):
        super().__init__()
        self.first, self.second = fused.RMSNorm(32, 1e-6), fused.AddLayerNorm(32)
        self.third, self.last = fused.AddRMSNorm(32, 1e-6), fused.LayerNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), fused.GeluLinear(64, 32)
        self.rotary = fused.RotaryEmbedding(16, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, 16)).unbind(2)
        y, x = self.second(attend(self.rotary(q), self.rotary(k), v), x)
        y, x = self.third(self.down(self.up(y)), x)
        return self.last(y + x)


class StockBlock(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.first, self.second = nn.RMSNorm(32, 1e-6), nn.LayerNorm(32)
        self.third, self.last = nn.RMSNorm(32, 1e-6), nn.LayerNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)
        self.tables = [torch.from_numpy(table) for table in ops.rope_tables(64, 16)]
        self.load_state_dict(weights)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, 16)).unbind(2)
        x = x + attend(plain_rope(q, *self.tables), plain_rope(k, *self.tables), v)
        x = x + self.down(functional.gelu(self.up(self.second(x))))
        return self.last(self.third(x) + x)


def attend(*qkv):
    return functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2).flatten(2)


def test_a_block_trains_with_the_loss_curve_of_stock_layers():
    torch.manual_seed(0)
    ours, (x, target) = Block(), torch.randn(2, 4, 10, 32)
    curves = []
    for model in (StockBlock(ours.state_dict()), ours):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        curves.append([])
        for _ in range(20):
            optimiser.zero_grad()
            loss = functional.mse_loss(model(x), target)
            loss.backward()
            optimiser.step()
            curves[-1].append(loss.item())
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert curves[1][-1] < curves[1][0] / 2


def test_autocast_follows_the_stock_layers():
    torch.manual_seed(0)
    ours, x = Block(), torch.randn(2, 10, 32)
    with torch.autocast("cpu"):
        actual, expected = ours(x), StockBlock(ours.state_dict())(x)
        assert ours.down(torch.ones(64)).dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03)
    actual.square().sum().backward()
    assert ours.down.weight.grad.dtype == torch.float32


def test_the_gated_operators_follow_autocast():
    gate, up, w = tensors(gate=X, up=X, w=(16, 7)).values()
    with torch.autocast("cpu"):
        left = functional.silu(gate.bfloat16()) * up
        torch.testing.assert_close(fused.gated_activation(gate.bfloat16(), up), left, rtol=2**-7, atol=0)
        y = fused.gated_matmul(gate.bfloat16(), up, w)
        torch.testing.assert_close(y, left @ w, rtol=0, atol=0.1)
        compiled = torch.compile(fused.gated_matmul, backend="eager", fullgraph=True)
        assert compiled(gate.bfloat16(), up, w).equal(y)
    y.sum().backward()
    assert {each.grad.dtype for each in (gate, up, w)} == {torch.float32}


def test_gradients_of_the_activations_are_right_in_both_tails():
    def gradients(name, arguments):
        inputs = {key: torch.tensor(value, requires_grad=True) for key, value in arrays_of(arguments).items()}
        getattr(fused, name)(**(arguments | inputs)).sum().backward()
        return {key: tensor.grad.numpy() for key, tensor in inputs.items()}

    assert_gradients_in_the_tails(gradients)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_batch_and_length(backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    eager = Block()
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for index, shape in enumerate([(3, 7, 32), (5, 11, 32), (2, 40, 32)]):
        x, upstream = torch.randn(2, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual, expected = compiled(x.clone()), eager(x)
        torch.testing.assert_close(actual, expected)
        gradients = [torch.autograd.grad(y, m.parameters(), upstream) for y, m in ((actual, model), (expected, eager))]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_inductor_runs_every_operator():
    def chain(x, w, cos, sin):
        y, total = fused.add_rms_norm(*fused.add_layer_norm(fused.rms_norm(x), fused.layer_norm(x)))
        return fused.gelu_matmul(fused.rope(y, cos, sin), w), fused.gated_matmul(fused.gated_activation(y, x), total, w)

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    for length in (5, 7):
        arguments = torch.randn(2, length, 3, 16), torch.randn(16, 6), torch.randn(TABLE), torch.randn(TABLE)
        torch.testing.assert_close(compiled(*arguments), chain(*arguments))


THREADS = """
import os, pathlib, torch, tbe_ops, tbe_ops.torch

def own_threads():
    return sum(path.read_text().strip() == "tbe-ops" for path in pathlib.Path("/proc/self/task").glob("*/comm"))

x, w = torch.randn(64, 512), torch.randn(512, 512)
results = []
for count in (1, 2, 5):  # fewer and more than the pack's own three
    torch.set_num_threads(count)
    results.append(tbe_ops.torch.gelu_matmul(x, w).numpy())
assert own_threads() == 0

if os.fork() == 0:  # PyTorch's threads are gone here
    os._exit(int((tbe_ops.torch.gelu_matmul(x, w).numpy() != results[0]).any()))
assert os.wait()[1] == 0

expected = tbe_ops.gelu_matmul(x, w)
assert own_threads() == 2 and all((result == expected).all() for result in results)
"""


def test_kernels_run_on_the_threads_of_pytorch():
    subprocess.run([sys.executable, "-c", THREADS], env=os.environ | {"TBE_OPS_THREADS": "3"}, check=True, timeout=120)
