"""The benchmark's bookkeeping and fairness. Nothing here asserts a speed."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import tbe_ops as ops
import tbe_ops.torch
from tbe_ops.bench import pytorch, timing
from tbe_ops.bench.cases import FRAMEWORK_CASES, SUITES, select
from tbe_ops.bench.frameworks import suite as frameworks
from tbe_ops.bench.frameworks import torch as in_torch
from tbe_ops.bench.frameworks import training
from tbe_ops.bench.measure import COPY, OURS, OURS_IN_ND, Result, measure
from tbe_ops.bench.peers import PEERS
from tbe_ops.bench.report import summarise
from tbe_ops.bench.timing import Formulation, Timing, Turn
from tbe_ops.cli import main
from tbe_ops.operators.norms import benchmark as norms
from tbe_ops.operators.products.benchmark import PACKED_AT_PEAK, PRODUCTS

SMALL = {
    "layer_norm": (3, 64),
    "rms_norm": (3, 64),
    "add_layer_norm": (3, 64),
    "add_rms_norm": (3, 64),
    "rope": (1, 3, 2, 16),
    "gelu_matmul": (3, 64, 32),
    "gated_activation": (3, 64),
    "gated_matmul": (3, 64, 32),
}
TINY = {"model_type": "distilbert", "dim": 64, "hidden_dim": 64, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
ONE_CASE = ["bench", "rms_norm", "--case", "1x4096-fp32", "--rounds", "1"]


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)


def workload(operator, shape, dtype, **fields):
    model = next(case for cases in SUITES.values() for case in cases if case.operator == operator)
    return type(model)(operator, shape, dtype, **fields)


def measured(case, peers=()):
    return measure(case, peers, rounds=1, peak_gflops=100)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("operator", SMALL)
def test_every_formulation_gives_the_right_result(operator, dtype, short_turns):
    case = workload(operator, SMALL[operator], dtype, transpose_w=operator.endswith("matmul") and dtype == "fp16")
    result = measured(case, ["torch", "onnxruntime"])
    assert result.faults == {}
    assert set(result.timings) == {OURS, "torch", "onnxruntime", COPY}


@pytest.mark.slow
@pytest.mark.parametrize("operator", SMALL)
def test_torch_compile_gives_the_right_result(operator, short_turns):
    result = measured(workload(operator, SMALL[operator], "fp16"), ["torch.compile"])
    assert (result.faults, result.fastest_rival) == ({}, "torch.compile")


@pytest.mark.parametrize(
    "case",
    [
        workload("rms_norm", (2, 3, 3, 32), "fp16", format="NC1HWC0"),
        workload("gelu_matmul", (3, 64, 32), "fp16", format="FRACTAL_NZ"),
    ],
    ids=lambda case: case.name,
)
def test_a_format_is_held_against_our_own_nd(case, short_turns):
    result = measured(case, ["torch"])
    assert (result.faults, set(result.timings)) == ({}, {OURS, OURS_IN_ND, COPY})


def test_a_packed_weight_is_held_against_the_peers_and_with_many_rows_against_the_peak(monkeypatch, short_turns):
    packed, pack = [], ops.pack_weight
    monkeypatch.setattr(ops, "pack_weight", lambda w, **options: packed.append(w) or pack(w, **options))
    few, many = (measured(workload("gelu_matmul", (m, 64, 32), "fp16", packed=True), ["torch"]) for m in (3, 1024))
    assert (len(packed), few.faults, many.faults, few.fastest_rival) == (2, {}, {}, "torch")
    assert many.ratio == pytest.approx(2 * 1024 * 64 * 32 / 100e3 / many.timings[OURS].median_us)


@pytest.mark.parametrize(("microseconds", "met"), [(1100, True), (1120, False)])
def test_nine_tenths_of_the_peak_meet_the_target(microseconds, met):
    timings = {OURS: Timing("", microseconds, [microseconds], disturbed=False)}
    results = [Result(case, timings, {}, case.product_flops / 1e6) for case in select("packed", [], ["1024x"])]
    assert summarise("packed", PACKED_AT_PEAK, results)["met"] is met


def test_a_wrong_or_failing_peer_is_reported_and_not_timed(monkeypatch, short_turns):
    def broken(case, inputs, threads):
        yield Formulation("identity", lambda: inputs["x"])
        raise RuntimeError("no compiler\nand a long log")

    monkeypatch.setattr(pytorch, "eager", broken)
    result = measured(workload("rope", (1, 1, 2, 16), "fp32"), ["torch"])
    wrong, failed = result.faults["torch"]
    assert wrong.startswith("identity: error")
    assert failed == "RuntimeError: no compiler"
    assert result.correct
    assert result.ratio is None


def test_a_wrong_result_of_ours_fails_the_command(monkeypatch, capsys, short_turns):
    monkeypatch.setattr(ops, "rms_norm", lambda x, gamma, epsilon: np.zeros_like(x))
    assert main([*ONE_CASE, "--peer", "none"]) == 1
    assert "Not timed: rms_norm-1x4096-fp32, tbe-ops" in capsys.readouterr().out


def test_rounds_alternate_and_the_best_median_of_each_contender_counts(monkeypatch):
    times = {"steady": [10, 10, 10], "lucky once": [9, 14, 14], "hopeless": [50, 50], "rival": [70, 900, 80]}
    order = []

    def turn(formulation):
        order.append(formulation.name)
        return Turn(times[formulation.name].pop(0), disturbed=False)

    monkeypatch.setattr(timing, "_turn", turn)
    *own, rival = (Formulation(name, list) for name in times)
    assert timing.race({"a": own, "b": [rival]}, 3) == {
        "a": Timing("steady", 10, [10, 10, 10], disturbed=False),
        "b": Timing("rival", 80, [70, 900, 80], disturbed=False),
    }
    assert order == [*times, *reversed(times), "steady", "lucky once", "rival"]


def test_disturbed_turns_do_not_count_and_are_reported(monkeypatch):
    turns = iter([Turn(8000, True), Turn(8000, True), Turn(30, False)])
    monkeypatch.setattr(timing, "_turn", lambda formulation: next(turns))
    assert timing.race({"a": [Formulation("f", list)]}, 3) == {"a": Timing("f", 30, [8000, 8000, 30], disturbed=True)}


def test_a_turn_waits_while_other_threads_spin(monkeypatch):
    cpu_seconds = iter([0, 1, 1, 2, 2, 2])  # read before and after each pause: busy, busy, idle
    monkeypatch.setattr(time, "process_time", lambda: next(cpu_seconds))
    timing.wait_until_idle()
    assert list(cpu_seconds) == []


def product_results(ratios, peers=tuple(PEERS), disturbed=False):
    def result(case, ratio):
        times = {OURS: 1.0, COPY: 0.1} | {name: ratio * (1 + rank) for rank, name in enumerate(peers)}
        return Result(case, {name: Timing("", us, [us], disturbed) for name, us in times.items()}, {}, 0.5)

    return [result(case, ratio) for case, ratio in zip(select("core", ["gelu_matmul"]), ratios, strict=False)]


@pytest.mark.parametrize(
    ("ratios", "mean", "met"),
    [([8, 8, 1, 1, 1, 1], 2, True), ([0.9] * 6, 0.9, False), ([0.5, 8, 2, 2, 2, 2], 2, False), ([1, 4], 2, None)],
)
def test_a_group_is_judged_by_its_geometric_mean_and_minimum(ratios, mean, met):
    summary = summarise("core", PRODUCTS, product_results(ratios))
    assert (summary["mean"], summary["minimum"], summary["met"]) == (pytest.approx(mean), min(ratios), met)


def test_no_target_is_met_without_every_peer_or_on_a_busy_machine():
    assert summarise("core", PRODUCTS, product_results([2] * 6, disturbed=True))["met"] is None
    assert summarise("core", PRODUCTS, product_results([2] * 6, ["torch"]))["met"] is None


def test_cases_are_picked_by_operator_and_name(capsys):
    assert len(select("core")) == 22
    assert all(len({case.name for case in cases}) == len(cases) for cases in SUITES.values())
    assert main(["bench", "rope", "rms_norm", "--case", "2048*fp16", "--list"]) == 0
    assert capsys.readouterr().out.split() == ["rms_norm-2048x4096-fp16", "rope-1x2048x32x128-fp16"]


@pytest.mark.parametrize("arguments", [["softmax"], ["--case", "7x7"], ["--peer", "jax"], ["--rounds", "0"]])
def test_a_bad_selection_is_named(arguments, capsys):
    assert main(["bench", *arguments]) == 2
    assert arguments[-1] in capsys.readouterr().err


def test_json_holds_the_ratio_to_the_fastest_peer(capsys, short_turns):
    assert main([*ONE_CASE, "--peer", "torch", "--peer", "onnxruntime", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    times = {name: entry["median_us"] for name, entry in case["timings"].items()}
    assert case["ratio"] == min(times["torch"], times["onnxruntime"]) / times[OURS]
    assert (case["limit_us"], case["limited_by"]) == (times[COPY], "copy")


def test_a_missing_peer_is_named_with_how_to_install_it(monkeypatch, capsys, short_turns):
    monkeypatch.setitem(PEERS, "torch", replace(PEERS["torch"], packages=("absent_package",)))
    assert main([*ONE_CASE, "--peer", "torch"]) == 0
    assert "torch is not installed: pip install absent_package" in capsys.readouterr().out


FRAMEWORK_CASE = ["bench", "--suite", "frameworks", "--case", "torch-rms_norm-128x768", "--rounds", "1"]


@pytest.mark.parametrize("operator", sorted({case.operator for case in FRAMEWORK_CASES}))
def test_an_operator_is_timed_directly_in_the_graph_and_as_stock_layers(operator, short_turns):
    nodes = 3 if operator == "rms_norm" else 1
    case = frameworks.OperatorCase("torch", workload(operator, SMALL[operator], "fp32"), nodes)
    result = frameworks.measure(case, rounds=1)
    times = {name: entry["median_us"] for name, entry in result["timings"].items()}
    assert result["faults"] == {}
    assert result["overhead"] == times["in graph"] / times["direct"]
    assert result["ratio"] == times["stock"] / times["in graph"]


@pytest.mark.parametrize("task", [frameworks.INFERENCE, frameworks.TRAINING])
def test_a_model_is_timed_before_and_after_patch(task, monkeypatch, capsys, short_turns):
    monkeypatch.setattr(frameworks, "CASES", [frameworks.ModelCase("tiny", TINY, task, 8)])
    before = ops.stats()["operators"].get("gelu_matmul", {"calls": 0})["calls"]
    assert main(["bench", "patch", "--suite", "frameworks", "--rounds", "1"]) == 0
    assert ops.stats()["operators"]["gelu_matmul"]["calls"] > before
    (row,) = (line for line in capsys.readouterr().out.splitlines() if f"torch-tiny-8tokens-{task}" in line)
    assert row.strip().endswith("×")


@pytest.mark.parametrize(
    ("in_graph_us", "disturbed", "met"), [(114, False, True), (116, False, False), (99, True, None)]
)
def test_the_overhead_is_judged_only_on_a_quiet_machine(in_graph_us, disturbed, met, monkeypatch):
    monkeypatch.setattr(norms, "TARGET_SHAPE", SMALL["rms_norm"])
    monkeypatch.setattr(timing, "_turn", lambda f: Turn(in_graph_us if f.name == "in graph" else 100, disturbed))
    case = frameworks.OperatorCase("torch", workload("rms_norm", SMALL["rms_norm"], "fp32"))
    assert frameworks.measure(case, rounds=1)["met"] is met


def test_a_wrong_result_in_a_graph_fails_the_command(monkeypatch, capsys, short_turns):
    monkeypatch.setattr(in_torch, "contenders", lambda _, arguments, __: {"in graph": arguments["x"].copy})
    assert main(FRAMEWORK_CASE) == 1
    assert "Not timed: torch-rms_norm-128x768-fp32, in graph, error" in capsys.readouterr().out


def test_a_missing_framework_is_named_and_a_peer_refused(monkeypatch, capsys):
    monkeypatch.setattr(frameworks, "find_spec", lambda _: None)
    assert main(FRAMEWORK_CASE) == 0
    assert "torch is not installed: pip install torch" in capsys.readouterr().out
    assert main([*FRAMEWORK_CASE, "--peer", "torch"]) == 2


@pytest.fixture
def small_training_suite(monkeypatch, short_turns):
    model = frameworks.ModelCase("tiny", TINY, frameworks.TRAINING, 8)
    cases = [
        training.OperatorCase(workload("add_layer_norm", (3, 64), "fp32"), training.BOTH_PASSES),
        training.OperatorCase(workload("gated_activation", (3, 64), "fp32"), training.BOTH_PASSES),
        training.OperatorCase(workload("layer_norm", (3, 64), "fp32"), training.SMALL_CALLS),
        training.ModelCase(model, training.MODELS),
        training.ModelCase(model, training.MEMORY),
    ]
    monkeypatch.setattr(training, "CASES", cases)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # Inductor takes seconds a case


def test_the_training_suite_judges_each_group(small_training_suite, monkeypatch, capsys):
    times = {OURS: 100, "patched": 100, "eager": 300, "compiled": 200, "torch": 90, "stock": 120}
    monkeypatch.setattr(timing, "_turn", lambda formulation: Turn(times[formulation.name], False))
    assert main(["bench", "--suite", "training", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(group["minimum"], group["met"]) for group in report["groups"][:3]] == [
        (2, True),
        (0.9, False),
        (1.2, True),
    ]
    kept = report["cases"][-1]["bytes"]
    assert report["groups"][3]["minimum"] == kept["torch"] / kept[OURS] > 1
    assert main(["bench", "--suite", "training"]) == 0
    assert "MiB kept" in capsys.readouterr().out


def test_a_wrong_gradient_fails_the_training_suite(small_training_suite, monkeypatch, capsys):
    right = tbe_ops.torch.gated_activation
    monkeypatch.setattr(tbe_ops.torch, "gated_activation", lambda gate, up, **_: right(gate, 2 * up - up.detach()))
    assert main(["bench", "gated_activation", "--suite", "training", "--rounds", "1"]) == 1
    assert "Not timed: gated_activation-3x64-fp32-backward, tbe-ops, error" in capsys.readouterr().out


@pytest.mark.parametrize(("count", "ranks"), [(5, None), (6, (1, 6)), (9, (2, 8)), (21, (6, 16))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, ranks):
    assert training.median_interval(range(count, 0, -1)) == ranks
