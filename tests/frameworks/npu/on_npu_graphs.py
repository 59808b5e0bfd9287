"""torchair's graphs, in the environment that test_torch_npu.py makes."""

import fake_ge
import pytest
import torch
from npu_calls import CALLS, assert_near, both_passes, launches, random, types

import tbe_ops.torch as fused
from tbe_ops.torch.npu.trial import one_for_each_dtype, plain_cases, run_case

_ROW_FORMS = {
    "FusedLayerNorm": "FusedRowNorm",
    "FusedRmsNorm": "FusedRowNorm",
    "FusedAddLayerNorm": "FusedAddRowNorm",
    "FusedAddRmsNorm": "FusedAddRowNorm",
}


def compiled(function, dynamic):
    torch.compiler.reset()
    return torch.compile(function, backend="npu", dynamic=dynamic, fullgraph=True)


@pytest.mark.parametrize("step", one_for_each_dtype(plain_cases()), ids=lambda step: f"{step[0].name} {step[1].label}")
def test_a_case_is_one_node_and_as_accurate_as_huawei_asks(step):
    with launches() as launched:
        assert not run_case(*step, "graph").faults
    assert len(launched) == 1 and set(fake_ge.compiled[-1]) == {"Data", launched[0].op_type, "NetOutput"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_both_passes_are_graphs(name, dynamic):
    function, inputs, expected_types = CALLS[name]
    start = len(fake_ge.compiled)
    with launches() as launched:
        found = both_passes(compiled(function, dynamic), inputs, torch.Tensor.npu)
    assert types(launched) == [_ROW_FORMS.get(each, each) if dynamic else each for each in expected_types]
    assert [each in graph for each, graph in zip(types(launched), fake_ge.compiled[start:], strict=True)] == [True] * 2
    assert_near(found, both_passes(function, inputs, torch.Tensor.float))


def test_one_graph_serves_every_length_and_another_width_gets_its_own():
    function, start = compiled(fused.rms_norm, dynamic=True), len(fake_ge.compiled)
    with launches() as launched:
        for shape in [(2, 7, 32), (3, 40, 32), (5, 6, 32), (2, 7, 48)]:
            x = random(*shape, dtype=torch.float32)
            torch.testing.assert_close(function(x.npu()).cpu(), torch.rms_norm(x, shape[-1:], eps=1e-6))
    assert len(fake_ge.compiled) - start == 2
    assert [each.layouts[0].shape for each in launched] == [(-1, -1, 32)] * 3 + [(-1, -1, 48)]
    assert {(each.op_type, each.attributes["centre"]) for each in launched} == {("FusedRowNorm", False)}


def test_a_norm_over_another_axis_keeps_its_own_type():
    x = random(2, 32, 5, dtype=torch.float32)
    with launches() as launched:
        result = compiled(lambda x: fused.layer_norm(x, axis=1), dynamic=True)(x.npu())
    assert (launched[0].op_type, launched[0].layouts[0].shape) == ("FusedLayerNorm", (-1, 32, -1))
    torch.testing.assert_close(result.cpu(), torch.layer_norm(x.mT, (32,)).mT)


def test_options_that_the_tracer_leaves_open_become_attributes():
    def function(x, cos, width, axis, epsilon):
        return fused.rms_norm(fused.rope(x, cos, cos, rotary_dim=width), axis=axis, epsilon=epsilon)

    x, graph = random(2, 5, 3, 64, dtype=torch.float32), compiled(function, dynamic=True)
    for width, epsilon in [(32, 0.5), (16, 0.25)]:
        cos = random(5, width // 2, dtype=torch.float32)
        expected = function(x, cos, width, 3, epsilon)
        torch.testing.assert_close(graph(x.npu(), cos.npu(), width, 3, epsilon).cpu(), expected)


def test_a_dtype_that_the_chip_lacks_is_refused_in_our_words():
    x = random(4, 32, dtype=torch.float32).npu()
    with pytest.raises(Exception, match="gelu_matmul: x has dtype float32; on an Ascend910B2 it must be float16"):
        compiled(lambda x: fused.gelu_matmul(x, x, transpose_w=True), dynamic=False)(x)


def test_a_model_on_the_cpu_can_be_exported(tmp_path):
    import torchair

    model = torch.nn.Sequential(fused.LayerNorm(32), fused.GeluLinear(32, 16)).half()
    torch.compiler.reset()
    torchair.dynamo_export(random(2, 5, 32), model=model, export_path=str(tmp_path), dynamic=True)
    assert [each for each in fake_ge.compiled[-1] if each.startswith("Fused")] == ["FusedRowNorm", "FusedGeluMatMul"]
