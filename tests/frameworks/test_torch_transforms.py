"""Derivatives of every mode and order, the `torch.func` transforms, and what is kept for the backward pass."""

import io

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_cases import HEADS, ONE_OF_A_KIND, ROWS, TABLE, UNUSUAL, USUAL, X, plain, tensors

import tbe_ops as ops
import tbe_ops.torch as fused


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def assert_agrees(transform, case):
    """`transform(function, *inputs)` gives the same for our operator as for the plain one in float64."""
    name, shapes, options = case

    def flat(operator):
        def function(*inputs):
            results = operator(**dict(zip(shapes, inputs, strict=True)), **options)
            return torch.cat([each.reshape(-1) for each in (results if isinstance(results, tuple) else [results])])

        return function

    inputs = [each.detach() for each in tensors(**shapes).values()]
    actual = transform(flat(getattr(fused, name)), *inputs)
    expected = transform(
        flat(lambda **arguments: plain(name, **arguments)), *[each.detach().double() for each in inputs]
    )
    for ours, exact in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        assert ours.dtype == torch.float32
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=3e-5 * max(exact.abs().max().item(), 1))


def directions(inputs):
    return tuple((3 * each.detach()).cos() for each in inputs)


def loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


def of_one(function, inputs, place):
    return lambda value: function(*inputs[:place], value, *inputs[place + 1 :])


def along_a_line(function, inputs):
    """Of two numbers, each of which moves every input."""
    steps = directions(inputs)
    return lambda t: function(*[each + t[0] * step + t[1] * each for each, step in zip(inputs, steps, strict=True)])


def jvp(function, *inputs):
    return func.jvp(function, inputs, directions(inputs))


def grad(function, *inputs):
    return func.grad(loss(function), tuple(range(len(inputs))))(*inputs)


def each_input_alone(function, *inputs):
    singles = [(of_one(function, inputs, place), each) for place, each in enumerate(inputs)]
    return [(jvp(*single), grad(*single)) for single in singles]


def vmap_over_each_input(function, *inputs):
    batches = [torch.stack((each, step), -1) for each, step in zip(inputs, directions(inputs), strict=True)]
    singles = [func.vmap(of_one(function, inputs, place), -1)(batch) for place, batch in enumerate(batches)]
    return singles, func.vmap(function, -1)(*batches)


def double_backward(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    first = torch.autograd.grad(loss(function)(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


def dual_tensors_through_backward(function, *inputs):
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, [each.requires_grad_() for each in inputs], directions(inputs)))
        results = (function(*duals), *torch.autograd.grad(loss(function)(*duals), duals))
        return [tuple(forward_ad.unpack_dual(each)) for each in results]


def nested(function, *inputs):
    curve, at = along_a_line(loss(function), inputs), inputs[0].new_zeros(2)
    pairs = [outer(inner(curve))(at) for outer in (func.jacfwd, func.jacrev) for inner in (func.jacfwd, func.jacrev)]
    return pairs, func.jacfwd(func.hessian(curve))(at)


def gradients_by_sample(function, *inputs):
    return func.vmap(lambda x: grad(function, x, *inputs[1:]))(torch.stack((inputs[0], -inputs[0])))


def functionalized(function, *inputs):
    return func.functionalize(function)(*inputs), grad(func.functionalize(function), *inputs)


def batched_gradients(function, *inputs):
    y = function(*[each.requires_grad_() for each in inputs])
    upstream = torch.stack(directions((y, -2 * y)))
    by_vmap = func.vmap(lambda dy: torch.autograd.grad(y, inputs, dy, retain_graph=True))(upstream)
    return by_vmap, torch.autograd.grad(y, inputs, upstream, is_grads_batched=True)


def checkpointed(function, *inputs):
    for use_reentrant in (False, True):
        checkpoint(loss(function), *[each.requires_grad_() for each in inputs], use_reentrant=use_reentrant).backward()
    return [each.grad for each in inputs]


def linearized(function, *inputs):
    return func.linearize(function, *inputs)[1](*directions(inputs))


@named(USUAL + UNUSUAL)
def test_forward_mode_vmap_and_second_derivatives_by_every_input(case):
    for transform in (jvp, each_input_alone, vmap_over_each_input, double_backward):
        assert_agrees(transform, case)


@named(ONE_OF_A_KIND)
@pytest.mark.parametrize(
    "transform",
    [dual_tensors_through_backward, nested, gradients_by_sample, functionalized, batched_gradients, checkpointed],
)
def test_transforms_compose(transform, case):
    assert_agrees(transform, case)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # PyTorch's own, for any function
def test_linearize():
    assert_agrees(linearized, USUAL[3])


def with_dual_tensors(function, *inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, directions(inputs)))).tangent


@pytest.mark.parametrize(
    ("transform", "backend"), [(jvp, "aot_eager"), (grad, "aot_eager"), (with_dual_tensors, "eager")]
)
def test_a_transform_inside_a_compiled_graph(transform, backend):
    x, gamma = (each.detach() for each in tensors(**USUAL[1][1]).values())
    torch.compiler.reset()
    actual = torch.compile(transform, backend=backend, fullgraph=True)(fused.rms_norm, x, gamma)
    torch.testing.assert_close(actual, transform(lambda x, gamma: functional.rms_norm(x, (16,), gamma, 1e-6), x, gamma))


def test_a_loaded_program_has_every_derivative():
    x, file = torch.randn(X), io.BytesIO()
    torch.export.save(torch.export.export(fused.LayerNorm(16), (x,)), file)
    loaded = torch.export.load(file).module()
    assert torch.ops.tbe_ops.FusedLayerNorm.default in [node.target for node in loaded.graph.nodes]
    for transform in (jvp, grad, double_backward):
        torch.testing.assert_close(transform(loaded, x), transform(torch.nn.LayerNorm(16), x), rtol=1e-4, atol=1e-4)


def test_vmap_over_positions_and_over_nothing():
    x, cos, sin = tensors(x=HEADS, cos=TABLE, sin=TABLE).values()
    rotate = func.vmap(lambda positions: fused.rope(x, cos, sin, positions=positions))
    torch.testing.assert_close(rotate(ROWS)[1], plain("rope", x=x, cos=cos, sin=sin, positions=ROWS[1])[0])
    assert rotate(ROWS[:0]).shape == (0, *HEADS)


def test_vmap_does_not_normalise_across_the_batch():
    with pytest.raises(ops.ArgumentError, match="axis"):
        func.vmap(lambda x: fused.rms_norm(x, axis=-3))(torch.ones(X))


def test_a_tangent_has_the_dtype_of_its_result():
    x, gamma, dx = tensors(torch.bfloat16, x=X, gamma=(16,), dx=X).values()
    _, tangent = func.jvp(lambda x: fused.rms_norm(x, gamma), (x,), (dx,))
    _, exact = func.jvp(lambda x: plain("rms_norm", x=x, gamma=gamma)[0], (x.double(),), (dx.double(),))
    torch.testing.assert_close(tangent, exact.bfloat16())


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_gamma_is_accurate_at_a_large_mean(create_graph):
    x, dy, gamma = tensors(x=(2, 16384), dy=(2, 16384), gamma=(16384,)).values()
    x = 40000 + 2 * x.detach()
    (dgamma,) = torch.autograd.grad(fused.layer_norm(x, gamma, gamma.detach()), gamma, dy, create_graph=create_graph)
    exact = (dy * functional.layer_norm(x.double(), (16384,))).sum(0)
    torch.testing.assert_close(dgamma.double(), exact, rtol=0, atol=1e-4)


def test_either_result_of_an_add_form_may_go_unused():
    inputs = tensors(**USUAL[3][1])
    for place in (0, 1):
        ours, theirs = fused.add_rms_norm(**inputs)[place], plain("add_rms_norm", **inputs)[place]
        gradients = [torch.autograd.grad(y.sin().sum(), inputs["residual"]) for y in (ours, theirs)]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("case", "trained", "kept"),
    [
        (USUAL[0], "x", {"x", "gamma"}),
        (USUAL[3], "x residual gamma", {"sum", "gamma"}),
        (USUAL[4], "bias", set()),
        (USUAL[4], "w", {"x"}),
        (USUAL[5], "x", {"cos", "sin"}),
        (USUAL[7], "gate up w bias", {"gate", "up", "w"}),
    ],
)
def test_only_what_the_backward_pass_reads_is_kept(case, trained, kept):
    inputs = {key: each.requires_grad_(key in trained.split()) for key, each in tensors(**case[1]).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        results = getattr(fused, case[0])(**inputs)
    known = inputs | ({"sum": results[1]} if isinstance(results, tuple) else {})
    assert sorted(saved) == sorted(known[key].data_ptr() for key in kept)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((operator.overloadpacket.__name__, arguments))
        return operator(*arguments, **keywords or {})


def test_frozen_weights_cost_no_gradient():
    x, gamma, w = tensors(x=X, gamma=(16,), w=(16, 7)).values()
    y = fused.gelu_matmul(fused.rms_norm(x, gamma.detach()), w.detach()).sum()
    with Recorder() as recorder:
        y.backward()
    calls = dict(recorder.calls)
    assert [name for name, _ in recorder.calls].count("mm") == 1
    assert calls["FusedActivationGrad"][-1] is False  # with_y
    assert calls["FusedNormGrad"][-3:-1] == (False, False)  # with_dgamma and with_dbeta


def test_inference_mode_records_nothing_even_under_enable_grad():
    gamma = torch.ones(16, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert not fused.rms_norm(torch.randn(X), gamma).requires_grad


def test_whatever_watches_calls_sees_the_operator():
    x = torch.randn(X)
    expected = fused.rms_norm(x)  # from now on, the call is one that the short way knows
    with torch.autograd.profiler.profile() as profile:
        fused.rms_norm(x)
    assert "tbe_ops::FusedRmsNorm" in [event.name for event in profile.function_events]
    assert "FusedRmsNorm" in str(make_fx(lambda x: fused.rms_norm(x))(x).graph)
    assert "FusedAddRmsNorm" in str(torch.fx.symbolic_trace(lambda x: fused.add_rms_norm(x, x)).graph)
    with pytest.warns(Warning, match="deprecated"):
        assert "FusedRmsNorm" in str(torch.jit.trace(lambda x: fused.rms_norm(x), x).graph)

    class Tagged(torch.Tensor):
        pass

    assert type(fused.rms_norm(x.as_subclass(Tagged))) is Tagged
    torch.testing.assert_close(fused.rms_norm(torch._neg_view(x)), -expected)
