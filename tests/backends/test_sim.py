"""backend="sim": the kernels that CANN would compile, on every chip, against the CPU backend. Any trap fails a test."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.backends.sim.binaries import cann_arguments, describe
from tbe_ops.backends.sim.launch import run_program
from tbe_ops.core import accuracy
from tbe_ops.core.binding import Layout
from tbe_ops.core.cases import normal, stored
from tbe_ops.core.chips import CHIPS
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.operators import judging as check
from tbe_ops.operators.registry import operators, packaged_operators
from tbe_ops.operators.rope.cases import rope_case

# Each number of cores that a kernel may be tiled for, and each family.
TIK_CHIPS = [f"Ascend{model}" for model in ("910B1", "910_9362", "910ProB", "910B4", "910A", "310P3", "310P1")]
DESIGNS = ["Ascend910B1", "Ascend910A", "Ascend310P3"]

each_chip = pytest.mark.parametrize("soc", TIK_CHIPS)
each_design = pytest.mark.parametrize("soc", DESIGNS)


def seeds(always, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= always)) for seed in range(in_all)]


def assert_matches_cpu(name, soc, arguments):
    operator = packaged_operators()[name]
    simulated, on_cpu = (operator.function(**arguments, backend=backend, soc=soc) for backend in ("sim", "cpu"))
    assert check.judge(operator, arguments, simulated).faults == ()
    product_dtype = "float16" if name.endswith("_matmul") else None
    for actual, expected in zip(check.as_tuple(simulated), check.as_tuple(on_cpu), strict=True):
        expected = check.logical(expected).astype("float64")
        assert accuracy.measure(check.logical(actual), expected, product_dtype=product_dtype).faults == ()


def product(m, k, n, *, format="ND", transpose_w=False, bias="float16", seed=0, **options):
    rng = np.random.default_rng(seed)
    return {
        "x": normal(rng, (m, k), "float16", deviation=2),
        "w": stored(normal(rng, (n, k) if transpose_w else (k, n), "float16", deviation=k**-0.5), format),
        "bias": bias and normal(rng, (n,), bias),
        "transpose_w": transpose_w,
        **options,
    }


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


@each_chip
@pytest.mark.parametrize("seed", seeds(2, 6))
def test_a_random_product(soc, seed):
    rng = np.random.default_rng([seed, TIK_CHIPS.index(soc)])
    m, k, n = (int(2 ** rng.uniform(0, 9.6)) for _ in range(3))
    k, n = (pick(rng, size, -(-size // 16) * 16) for size in (k, n))
    options = {
        "format": pick(rng, "ND", "FRACTAL_NZ"),
        "transpose_w": pick(rng, False, True),
        "bias": pick(rng, None, "float16", "float32"),
        "approximate": pick(rng, "tanh", "none", "sigmoid"),
        "out_dtype": pick(rng, None, "float32"),
    }
    assert_matches_cpu("gelu_matmul", soc, product(m, k, n, seed=seed, **options))


def gated_product(m, k, n, seed=0, **options):
    arguments = product(m, k, n, seed=seed, **options)
    return {"gate": arguments.pop("x"), "up": normal(np.random.default_rng(seed), (m, k), "float16"), **arguments}


@each_chip
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_a_random_gated_product(soc, seed):
    rng = np.random.default_rng([seed, TIK_CHIPS.index(soc), 1])
    m, k, n = (int(2 ** rng.uniform(0, 9.6)) for _ in range(3))
    options = {"bias": pick(rng, None, "float16"), "activation": pick(rng, "silu", "gelu", "gelu_tanh")}
    assert_matches_cpu("gated_matmul", soc, gated_product(m, k, n, seed, **options))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_the_tails_of_a_gate_stay_finite_beside_a_large_factor(activation):
    gate, up = np.array([[-65504, -200, -70, 65504], [65504, 65504, -65504, 0.5]], "float16")[:, None]
    y = ops.gated_matmul(gate, up, np.eye(4, dtype="float16"), activation=activation, backend="sim", soc="310P3")
    np.testing.assert_array_equal(y, [[0, 0, 0, 32752]])


@pytest.mark.parametrize("vector_cores", ["1", "2"])
@pytest.mark.parametrize("m", [1, 200])
def test_each_variant_for_split_cores(m, vector_cores, monkeypatch):
    monkeypatch.setenv("TBE_OPS_VECTOR_CORES", vector_cores)
    assert_matches_cpu("gelu_matmul", "Ascend910B1", product(m, 1040, 400, format="FRACTAL_NZ", bias=None))
    layouts = [Layout("float16", (m, 1040)), Layout("float16", (1040, 400), "FRACTAL_NZ")]
    built = operators()["gelu_matmul"].build(layouts, {}, "910B1")
    names = {each.form.call.name for each in Trace(built.program, built.flowtable).instructions(0)}
    assert built.program.has_subblocks == ("block_barrier_all" in names) == (vector_cores == "2")


@pytest.mark.parametrize(("m", "row_parts", "sharers"), [(520, 2, 3), (16, 2, 3), (520, 2, 1)])
def test_cores_that_share_a_ring_meet_equally_often_whatever_their_panels(m, row_parts, sharers):
    """The first cores have one panel more than the last. The host would divide only a far larger product so."""
    arguments = gated_product(m, 800, 96, bias=None)
    inputs = [arguments[name] for name in ("gate", "up", "w")]
    built = operators()["gated_matmul"].build([Layout("float16", each.shape) for each in inputs], {}, "910B1")
    result = np.empty((m, 96), "float16")
    run_program(replace(built, flowtable=[m, 3 * row_parts, row_parts, 3, sharers]), inputs, [result])
    assert check.judge(operators()["gated_matmul"], arguments, result).faults == ()


def test_the_cases_for_a_real_chip_reach_what_only_it_can_confirm():
    def launches(soc):
        for operator, case in check.plan(["gated_matmul"], CHIPS[soc]):
            if operator.name == "gated_matmul":
                layouts = check.input_layouts(operator, case.arguments)
                with ops.emulate(soc):
                    tiling = load_impl("products.tiling")
                    x_shape, columns = layouts[0].shape, layouts[-1].shape[0]
                    problem = tiling.Problem(x_shape, columns, is_gated=True, vector_cores=tiling.vector_core_count())
                    tiles = tiling.default_tiles(problem)
                    rows, _, row_parts, _, sharers = tiling.host_tiling(problem, tiles).flowtable([x_shape])
                    segments = tiling.segment_count(problem, tiles)
                yield rows / row_parts / tiles.panel_rows, sharers, segments

    panels, sharers, _ = np.max(list(launches("Ascend910B1")), axis=0)
    assert panels > 2 and sharers > 1  # a ring has two slots
    assert max(segments for *_, segments in launches("Ascend310P3")) > 2  # only a middle segment adds atomically


def test_an_unknown_variant_is_refused(monkeypatch):
    monkeypatch.setenv("TBE_OPS_VECTOR_CORES", "both")
    with pytest.raises(ops.ArgumentError, match="TBE_OPS_VECTOR_CORES is 'both'"):
        ops.gelu_matmul(**product(1, 16, 16), backend="sim")


@pytest.mark.parametrize(
    ("soc", "m", "k", "n", "format"),
    [
        pytest.param(soc, *case, marks=[pytest.mark.slow] * (soc.removeprefix("Ascend") not in always))
        for *case, always in [
            (1, 1, 1, "ND", ["910B1", "910A", "310P3"]),
            (33, 17, 3, "ND", ["910B1", "910A", "310P3"]),
            (3, 11008, 40, "ND", ["910A"]),
            (2, 53248, 16, "FRACTAL_NZ", ["910B1"]),
            (5, 48, 9000, "FRACTAL_NZ", ["910B1", "310P3"]),
        ]
        for soc in DESIGNS
    ],
)
def test_extreme_sizes_of_a_product(soc, m, k, n, format):
    assert_matches_cpu("gelu_matmul", soc, product(m, k, n, format=format))


def test_tiles_leave_in_pieces_between_segments_of_an_odd_number_of_chunks():
    """One core has three tiles of three fractals, and segments of 11 chunks and of 10 and a rest."""
    arguments = gated_product(40, 5400, 520, format="FRACTAL_NZ")
    inputs = [arguments["gate"], arguments["up"], arguments["w"].data, arguments["bias"]]
    operator, result = operators()["gated_matmul"], np.empty((40, 520), "float16")
    built = operator.build(check.input_layouts(operator, arguments), {}, "310P3")
    run_program(replace(built, flowtable=[40, 1, 1, 1, 1]), inputs, [result])
    assert check.judge(operator, arguments, result).faults == ()


@pytest.mark.parametrize(("soc", "m"), [("Ascend910B4", 5200), ("Ascend310P3", 2100)])
def test_several_panels_and_tiles_on_each_core(soc, m):
    assert_matches_cpu("gelu_matmul", soc, product(m, 48, 272, format="FRACTAL_NZ"))


@pytest.mark.slow
@pytest.mark.parametrize(("soc", "shape"), [("Ascend910B4", (7700, 40, 4500)), ("Ascend310P3", (40, 9000, 1100))])
def test_several_batches_of_tiles_and_segments_of_k(soc, shape):
    assert_matches_cpu("gelu_matmul", soc, product(*shape, format="FRACTAL_NZ"))


def test_a_weight_wider_than_a_transfers_stride():
    assert_matches_cpu("gelu_matmul", "Ascend910B1", product(1, 5, 66000))


@each_design
@pytest.mark.parametrize("approximate", ["tanh", "none", "sigmoid"])
def test_gelu_of_every_float16_is_within_one_step(soc, approximate):
    x = np.arange(2**16, dtype="uint16").view("float16")
    x = np.where(np.isfinite(x), x, 0).reshape(-1, 16)
    identity = np.eye(16, dtype="float16")
    simulated, exact = (
        ops.gelu_matmul(x, identity, approximate=approximate, backend=b, soc=soc) for b in ("sim", "cpu")
    )
    step = np.maximum(np.abs(exact.astype("float64")) * 2**-10, 2**-24)
    assert (np.abs(simulated.astype("float64") - exact) <= step).all()


@each_chip
@pytest.mark.parametrize("seed", seeds(3, 8))
def test_a_random_rope(soc, seed):
    rng = np.random.default_rng([seed, TIK_CHIPS.index(soc)])
    head = pick(rng, 2, 6, 22, 64, 80, 96, 128, 256, 33)
    dtype = pick(rng, "float16", "float32", *["bfloat16"] * soc.startswith("Ascend910B"))
    case = rope_case(
        (pick(rng, 1, 3), int(2 ** rng.uniform(0, 6.5)), int(2 ** rng.uniform(0, 4)), head),
        dtype,
        pick(rng, "half", "interleaved"),
        pick(rng, "BSND", "BNSD"),
        rotary_dim=pick(rng, head // 2 * 2, 2 * int(rng.integers(1, head // 2 + 1))),
        rows=pick(rng, "in order", "per batch", "positions [S]", "positions [B, S]"),
        per_element=pick(rng, False, True),
        table_dtype=pick(rng, dtype, "float32"),
        seed=seed,
    )
    if case.arguments["positions"] is not None:
        case.arguments["positions"] = case.arguments["positions"].astype(pick(rng, "int32", "int64"))
    assert_matches_cpu("rope", soc, case.arguments)


@pytest.mark.parametrize(("layout", "shape"), [("BSND", (2, 27, 130, 128)), ("BNSD", (2, 150, 24, 128))])
@pytest.mark.parametrize(("mode", "rotary_dim"), [("half", 128), ("half", 20), ("interleaved", 128)])
def test_many_full_tiles_of_rope(layout, shape, mode, rotary_dim):
    case = rope_case(shape, "float16", mode, layout, rotary_dim=rotary_dim, rows="per batch")
    assert_matches_cpu("rope", "Ascend310P3", case.arguments)


@each_design
@pytest.mark.parametrize("head", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("mode", ["half", "interleaved"])
def test_common_heads_move_no_single_elements(soc, head, mode):
    table = Layout("float32", (64, head // 2))
    built = operators()["rope"].build([Layout("float16", (1, 64, 4, head)), table, table], {"mode": mode}, soc)
    names = {instruction.form.call.name for instruction in Trace(built.program, built.flowtable).instructions(0)}
    assert "vmul" in names
    assert "scalar_store" not in names


@each_design
@pytest.mark.parametrize("name", ["gelu_matmul", "rope"])
def test_known_shapes_build_without_a_flowtable(soc, name):
    arguments = (
        product(70, 300, 50)
        if name == "gelu_matmul"
        else rope_case((2, 9, 3, 64), "float16", rows="positions [S]").arguments
    )
    operator = operators()[name]
    inputs = [arguments[tensor.name] for tensor in operator.declaration.inputs]
    built = operators()[name].build(
        [Layout(array.dtype.name, array.shape) for array in inputs], arguments, soc, dynamic=False
    )
    assert built.flowtable is None
    assert not built.program.flowtable
    expected = operator.function(**arguments, backend="sim", soc=soc)
    result = np.empty_like(expected)
    run_program(built, inputs, [result])
    np.testing.assert_array_equal(result, expected)


@each_design
@pytest.mark.parametrize("name", ["gelu_matmul", "rope"])
def test_known_shapes_take_a_flowtable_in_dynamic_mode(soc, name):
    """As under `opc --op_mode=dynamic`. The host tiling refuses a dynamic binary without "tiling"."""
    arguments = (
        product(70, 300, 50)
        if name == "gelu_matmul"
        else rope_case((2, 9, 3, 64), "float16", rows="positions [S]").arguments
    )
    operator = operators()[name]
    stem, inputs = operator.declaration.stem, [arguments[tensor.name] for tensor in operator.declaration.inputs]
    layouts = [Layout(array.dtype.name, array.shape) for array in inputs]
    known = cann_arguments(
        operator.declaration,
        layouts,
        operator.bind_call(layouts + [None] * (len(operator.declaration.inputs) - len(layouts)), arguments),
        CHIPS[soc],
        dynamic=False,
    )
    with emulate(soc) as emulation, OpContext("dynamic") as context:
        getattr(load_impl(stem), stem)(*known, stem)
        tiling = context.get_compile_info()["tiling"]
        host_tiling = load_impl("idioms.program").HostTiling(tiling["sizes"], tiling["table"])
    flowtable = host_tiling.flowtable([array.shape for array in inputs])
    built = replace(
        operators()[name].build(layouts, arguments, soc), program=emulation.kernels[stem], flowtable=flowtable
    )
    expected = operator.function(**arguments, backend="sim", soc=soc)
    result = np.empty_like(expected)
    run_program(built, inputs, [result])
    np.testing.assert_array_equal(result, expected)


def test_one_binary_serves_every_length_and_few_rows_use_every_core():
    weight = Layout("float16", (4096, 4096), "FRACTAL_NZ")
    built = [
        operators()["gelu_matmul"].build([Layout("float16", (m, 4096)), weight], {}, "910B2")
        for m in (1, 32, 512, 2**33)
    ]
    assert all(each.program is built[0].program for each in built)
    assert [each.flowtable[:2] for each in built] == [[1, 24], [32, 24], [512, 24], [2**33, 24]]


@pytest.mark.parametrize(("soc", "has_ring"), [("Ascend910A", False), ("Ascend310P3", False), ("Ascend910B4", True)])
def test_the_panel_stays_on_the_core_or_in_l2(soc, has_ring):
    built = operators()["gelu_matmul"].build([Layout("float16", (1, 4096)), Layout("float16", (4096, 4096))], {}, soc)
    workspace = sum(built.program.compile_info["tiling"]["workspaces"])
    rings = sum(each.size for each in built.program.workspaces if each.name.startswith("ring"))
    assert 0 < rings < CHIPS[soc].l2_size / 2 if has_ring else workspace == 0
    assert workspace < CHIPS[soc].l2_size * 2 / 3
    if has_ring:  # a long product goes over its rings, its relay and the weight again and again
        (relay,) = (each.size for each in built.program.workspaces if each.name.startswith("relay"))
        assert rings + relay + 2 * 4096 * 4096 <= CHIPS[soc].l2_size


@each_design
def test_every_kind_of_tiling_gives_the_same_result(soc, tmp_path, monkeypatch):
    arguments = product(150, 330, 200, format="FRACTAL_NZ", transpose_w=True)
    with emulate(soc):
        tiling = load_impl("products.tiling")
        problem = tiling.Problem((-1, 330), 200, transpose_w=True, vector_cores=tiling.vector_core_count())
        key, fitting = problem.key, tiling.candidates(problem)
    for index, tiles in enumerate([*fitting[:: len(fitting) // 4 | 1], fitting[-1]]):
        path = tmp_path / f"{index}.json"
        path.write_text(json.dumps({"version": 1, "tilings": {key: tiles._asdict()}}))
        monkeypatch.setenv("TBE_OPS_TUNING", str(path))
        assert_matches_cpu("gelu_matmul", soc, arguments)

    path.write_text(json.dumps({"version": 1, "tilings": {key: {**tiles._asdict(), "panel_rows": 4096}}}))
    with pytest.raises(ops.ArgumentError, match="does not fit"):
        ops.gelu_matmul(**arguments, backend="sim", soc=soc)


@pytest.mark.parametrize("seed", range(3))
def test_any_tiling_of_rope_gives_the_same_result(seed, tmp_path, monkeypatch):
    mode, rotated, layout = [("half", 64, "BSND"), ("half", 20, "BNSD"), ("interleaved", 64, "BSND")][seed]
    arguments = rope_case((2, 37, 9, 64), "float16", mode, layout, rotary_dim=rotated, table_dtype="float32").arguments
    expected = ops.rope(**arguments, backend="sim", soc="310P3")
    with emulate("310P3"):
        tiling = load_impl("rope.tiling")
        shapes = (arguments["x"].shape, arguments["cos"].shape, None)
        problem = tiling.Problem(*shapes, "float16", "float32", None, mode, layout, rotated, is_dynamic=True)
        key, fitting = problem.key, tiling.candidates(problem)
    for index, tiles in enumerate([fitting[0], fitting[len(fitting) // 2], fitting[-1]]):
        path = tmp_path / f"{index}.json"
        path.write_text(json.dumps({"version": 1, "tilings": {key: tiles._asdict()}}))
        monkeypatch.setenv("TBE_OPS_TUNING", str(path))
        np.testing.assert_array_equal(ops.rope(**arguments, backend="sim", soc="310P3"), expected)

    path.write_text(json.dumps({"version": 1, "tilings": {key: {**tiles._asdict(), "rows": 4096}}}))
    with pytest.raises(ops.ArgumentError, match="does not fit"):
        ops.rope(**arguments, backend="sim", soc="310P3")


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("first", "soc"), list(enumerate([*DESIGNS, "Ascend310B1"])))
def test_the_norms_pass_their_check(first, soc, step):
    for operator, case in check.plan(["layer_norm", "add_rms_norm"], CHIPS[soc])[first % step :: step]:
        assert_matches_cpu(operator.name, soc, case.arguments)


@pytest.mark.parametrize(("shape", "axis"), [((5, 1), 1), ((1, 7), 1), ((7,), 0), ((3, 5, 1), 1), ((2, 3, 4), (0, 2))])
def test_degenerate_norms(shape, axis):
    x = normal(np.random.default_rng(0), shape, "float32")
    assert_matches_cpu("layer_norm", "Ascend910B1", {"x": x, "axis": axis})


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda **on: ops.gelu_matmul(*[np.ones((2, 2), "bfloat16")] * 2, **on, soc="910B1"), "it must be float16"),
        (
            lambda **on: ops.gelu_matmul(*[np.ones((2, 2), "float16")] * 2, **on, soc="310B1"),
            "no kernel for Ascend310B1",
        ),
        (lambda **on: ops.layer_norm(np.ones(4, "bfloat16"), **on, soc="910A"), "on Ascend910A, x is bfloat16"),
        (lambda **on: ops.rope(np.ones((1, 1, 1, 2048), "float16"), *ops.rope_tables(1, 2048), **on), "up to 1024"),
    ],
)
def test_what_a_chip_lacks_is_named(call, reason):
    with pytest.raises(ops.ArgumentError, match=reason):
        call(backend="sim")


def test_an_empty_batch_and_working_in_place():
    assert ops.gelu_matmul(np.ones((0, 8), "float16"), np.ones((8, 3), "float16"), backend="sim").shape == (0, 3)
    arguments = rope_case((1, 5, 2, 64), "float16").arguments
    expected = ops.rope(**arguments, backend="sim")
    assert ops.rope(**arguments, backend="sim", out=arguments["x"]) is arguments["x"]
    np.testing.assert_array_equal(arguments["x"], expected)


@pytest.mark.parametrize("label", ["ND", "NCHW", "NHWC"])
@pytest.mark.parametrize(("y_dtype", "out_dtype"), [("float16", "float32"), ("float32", "same")])
def test_a_product_is_supported_as_cann_describes_it_before_choosing_formats(label, y_dtype, out_dtype):
    x, w = ({**describe(Layout("float16", (32, 32))), "format": label, "ori_format": label} for _ in range(2))
    with emulate():
        check_supported = load_impl("fused_gelu_matmul").check_supported
        assert check_supported(x, w, None, {**x, "dtype": y_dtype}, "tanh", False, out_dtype) == (True, "")


@pytest.mark.parametrize(("stored_as", "is_supported"), [("NDHWC", True), ("NCDHW", False)])
def test_a_norm_takes_a_volume_unless_it_is_transposed(stored_as, is_supported):
    x = {**describe(Layout("float16", (2, 2, 2, 2, 2))), "format": stored_as, "ori_format": "NDHWC"}
    with emulate():
        assert load_impl("fused_rms_norm").check_supported(x, None, x)[0] == is_supported
