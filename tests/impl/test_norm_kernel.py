"""The norms' TIK kernel on the simulator, which traps on whatever a chip would get wrong silently."""

import json

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.backends.sim.launch import run_program
from tbe_ops.core.binding import Layout
from tbe_ops.core.cases import DTYPES
from tbe_ops.core.chips import ONE_CHIP_PER_CORE
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.tbe.tik.program import TikProgram
from tbe_ops.operators.judging import input_layouts, judge
from tbe_ops.operators.norms.cases import norm_case
from tbe_ops.operators.registry import operators

NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
WIDTHS = ((1, 17), (17, 130), (130, 520), (520, 5000), (5000, 30000))  # each range takes another way through the kernel

each_chip = pytest.mark.parametrize("chip", ONE_CHIP_PER_CORE, ids=lambda chip: chip.name)


def simulated(name, arguments, soc, dynamic=True):
    operator = operators()[name]
    layouts = input_layouts(operator, arguments)
    built = operator.build(layouts, arguments, soc, dynamic=dynamic)
    assert isinstance(built.program, TikProgram)
    assert (built.flowtable is not None) == dynamic
    results = tuple(np.empty_like(arguments["x"]) for _ in operator.declaration.outputs)
    run_program(
        built, [arguments[each.name] for each in operator.declaration.inputs if each.name in arguments], results
    )
    return results


def check_random_call(chip, seed):
    random = np.random.default_rng([seed, ONE_CHIP_PER_CORE.index(chip)])
    name = random.choice(NORMS)
    dtype = str(
        random.choice([each for each in DTYPES if each != "bfloat16" or "bf162f32" in chip.intrinsics["vconv"]])
    )
    step = random.choice([1, 1, 8, 64])
    width = int(-(-random.integers(*WIDTHS[seed % len(WIDTHS)]) // step) * step)
    rows = int(random.integers(1, min(300, 60000 // width) + 2))
    inputs = [each.name for each in operators()[name].declaration.inputs if not each.optional or random.random() < 0.75]
    arguments = norm_case(inputs, (rows, width), dtype, seed=seed).arguments
    for parameter in sorted({"gamma", "beta"} & set(inputs)):
        arguments[parameter] = arguments[parameter].astype(random.choice([dtype, "float32"]))

    results = simulated(name, arguments, chip.name, dynamic=bool(random.integers(2)))
    assert not judge(operators()[name], arguments, results).faults, (name, dtype, rows, width)


@each_chip
@pytest.mark.parametrize("seed", range(10))
def test_random_calls_are_accurate(chip, seed):
    check_random_call(chip, seed)


@pytest.mark.slow
@each_chip
def test_many_more_random_calls_are_accurate(chip):
    for seed in range(10, 110):
        check_random_call(chip, seed)


@pytest.mark.parametrize("shape", [(700, 24), (230, 128), (41, 777), (7, 4096), (17, 12001)], ids=str)
def test_a_core_goes_through_several_tiles_and_agrees_with_the_cpu(shape):
    arguments = norm_case(["x", "residual", "gamma", "beta"], shape, "float32").arguments
    for actual, expected in zip(
        simulated("add_layer_norm", arguments, "310B1"), ops.add_layer_norm(**arguments), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("soc", ["910B1", "910A"])
@pytest.mark.parametrize("width", [100, 6000, 40000])
@pytest.mark.parametrize("kind", ["large mean", "misleading start", "constant"])
def test_a_hard_mean_is_taken_off(soc, width, kind):
    x = np.random.default_rng(0).normal(0 if kind == "misleading start" else 40000, kind != "constant", (2, width))
    x[:, :64] += 1000 * (kind == "misleading start")  # the first estimate of the mean comes from these
    arguments = {"x": (x + 0.1).astype("float32")}
    results = simulated("layer_norm", arguments, soc)
    if kind == "constant":
        assert abs(results[0]).max() < 1e-6
    else:
        assert not judge(operators()["layer_norm"], arguments, results).faults


@pytest.mark.parametrize(
    ("soc", "name", "shape", "dtype"),
    [
        ("310P3", "add_layer_norm", (2301, 5), "float16"),
        ("310P3", "rms_norm", (1103, 1), "float32"),
        ("310P3", "add_rms_norm", (130, 41), "float32"),
        ("910A", "layer_norm", (37, 111), "float16"),
    ],
)
def test_narrow_ragged_rows_travel_many_at_a_time(soc, name, shape, dtype):
    operator = operators()[name]
    arguments = norm_case([each.name for each in operator.declaration.inputs], shape, dtype).arguments
    assert not judge(operator, arguments, simulated(name, arguments, soc, dynamic=False)).faults
    built = operator.build([Layout(dtype, (2**15, shape[1]))] * len(operator.declaration.outputs), {}, soc)
    trace = Trace(built.program, built.flowtable)
    assert sum(1 for _ in trace.instructions(0)) < 2**15 / trace.block_count


@pytest.mark.parametrize(("soc", "width"), [("910B1", 64), ("910A", 5), ("310P3", 700), ("910A", 20000)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_float32_overflows_as_on_the_cpu(name, soc, width):
    """A row of zeros is 0 / 0, huge squares sum to infinity, and tiny ones to zero. Their neighbour is untouched."""
    signs = np.resize([1, -1, 2, -2, 0.5], width)
    x = (np.array([[0], [1e20], [1e-30], [1]]) * signs).astype("float32")
    on_cpu, result = (getattr(ops, name)(x, epsilon=0.0, backend=backend, soc=soc) for backend in ("cpu", "sim"))
    assert np.isnan(result[0]).all() and not result[1].any() and np.isinf(result[2]).all()
    np.testing.assert_allclose(result, on_cpu, rtol=1e-5)


@each_chip
@pytest.mark.parametrize("shape", [(1000, 3), (50, 1001), (20, 20004)], ids=str)
def test_no_two_cores_write_one_block(chip, shape):
    built = operators()["add_rms_norm"].build([Layout("float16", shape)] * 2, {}, chip.name)
    trace, writers = Trace(built.program, built.flowtable), {}
    for core in range(trace.block_count):
        for instruction in trace.instructions(core):
            for tensor, start, end in instruction.extents(written=True):
                if tensor.scope == "GM":
                    assert all(writers.setdefault((tensor, byte // 32), core) == core for byte in (start, end - 1))
    assert (len(set(writers.values())) > 1) == (chip.ai_cores > 1)


@pytest.mark.parametrize("soc", ["910B1", "310P3"])
@pytest.mark.parametrize("shape", [(40, 5), (40, 1001), (9, 20004)], ids=str)
def test_the_results_may_replace_the_inputs(soc, shape):
    arguments = norm_case(["x", "residual", "gamma"], shape, "float16").arguments
    expected = ops.add_rms_norm(**arguments, backend="sim", soc=soc)
    ops.add_rms_norm(**arguments, out=(arguments["x"], arguments["residual"]), backend="sim", soc=soc)
    np.testing.assert_array_equal((arguments["x"], arguments["residual"]), expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("x", "axis"), [(Layout("float16", (4, 32, 8)), 1), (Layout("float16", (4, 32), "FRACTAL_NZ"), -1)]
)
def test_other_axes_and_formats_stay_with_the_dsl(x, axis, dynamic):
    built = operators()["layer_norm"].build([x], {"axis": axis}, "910B1", dynamic=dynamic)
    assert built.program.variants[0].pattern == "Norm"


def test_a_tuning_file_sets_the_tile(tmp_path, monkeypatch):
    def ub_bytes():
        return operators()["rms_norm"].build([Layout("float16", (64, 256))], {}, "910B1").program.usage["UB"]

    default, path = ub_bytes(), tmp_path / "tuning.json"
    key = "FusedRmsNorm Ascend910B1 width=256 x=float16 gamma=absent beta=absent"
    path.write_text(json.dumps({"version": 1, "tilings": {key: {"rows": 2, "columns": 256}}}))
    monkeypatch.setenv("TBE_OPS_TUNING", str(path))
    assert ub_bytes() < default / 10
