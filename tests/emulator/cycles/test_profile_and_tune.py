"""`tbe-ops profile` and `tbe-ops tune`. The times asserted here are modelled, so they do not depend on the machine."""

import itertools
import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.core.binding import Layout
from tbe_ops.emulator.cycles import budget, model, tuning_file
from tbe_ops.operators.registry import operators, packaged_operators

SMALL = ("gelu_matmul", "--shape", "256,512,512", "--soc", "Ascend910B2")
FLAGSHIP = ("gelu_matmul", "--shape", "32768,4096,4096")


@pytest.fixture
def report(cli):
    def run(*arguments):
        status, output, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


@pytest.mark.slow
def test_the_flagship_meets_its_targets_and_stays_below_the_ceiling(report):
    found = report("profile", *FLAGSHIP, "--soc", "Ascend910B2")
    assert 0.88 <= found["cube_utilisation"] < 1
    assert 1.11 <= found["speedup"] <= 1.13
    assert_between_the_matmul_and_no_overlap(found)


def assert_between_the_matmul_and_no_overlap(found):
    """The most is to hide the stage wholly, and the pair's matmul must itself be near the Cube's peak."""
    assert found["unfused_matmul_us"] < found["modelled_us"] < (found["no_overlap_us"] or math.inf)
    assert found["cube_utilisation"] * found["modelled_us"] / found["unfused_matmul_us"] >= 0.95
    assert found["bottleneck"] in ("cube M", "M")


def test_each_core_hides_gelu_behind_its_own_panels(report):
    found = report("profile", "gelu_matmul", "--shape", "12288,2048,2048", "--soc", "Ascend910B2")
    assert found["speedup"] >= 1.11
    assert found["unfused_matmul_us"] < found["modelled_us"] < found["no_overlap_us"]


@pytest.mark.parametrize(("soc", "speedup"), [("Ascend910B2", 1.1), ("Ascend310P3", 1.08)])
def test_a_wide_gated_block_beats_the_pair(report, soc, speedup):
    found = report("profile", "gated_matmul", "--shape", "2048,11008,4096", "--soc", soc)
    assert found["speedup"] >= speedup
    assert found["unfused_us"] == found["unfused_activation_us"] + found["unfused_matmul_us"]
    assert_between_the_matmul_and_no_overlap(found)


@pytest.mark.parametrize(("soc", "rows"), [("Ascend310P3", 1536), ("Ascend910A", 3072)])
def test_unified_cores_keep_the_cube_busy(report, soc, rows):
    found = report("profile", "gelu_matmul", "--shape", f"{rows},4096,4096", "--soc", soc)
    assert 0.7 <= found["cube_utilisation"] < 1
    assert found["unfused_matmul_us"] < found["modelled_us"]
    assert found["no_overlap_us"] is None


def test_cores_that_share_a_panel_do_not_lose_to_the_pair(report, monkeypatch):
    from tbe_ops.operators.products.profile import ProductCall, fused_and_unfused_us

    fused, unfused = fused_and_unfused_us(ProductCall("gelu_matmul", "Ascend910B2", 512, 4096, 4096))
    assert fused < unfused / 0.9
    monkeypatch.setenv("TBE_OPS_VECTOR_CORES", "1")
    plain = report("profile", "gelu_matmul", "--shape", "512,4096,4096", "--soc", "Ascend910B2")
    assert plain["unfused_us"] == pytest.approx(unfused) and plain["modelled_us"] > fused
    assert "vector 2 V" not in plain["utilisation"]


@pytest.mark.parametrize(("operator", "tensors"), [("gated_activation", 3), ("activation_grad", 6), ("norm_grad", 3)])
def test_a_streaming_kernel_moves_each_byte_once(report, operator, tensors):
    found = report("profile", operator, "--shape", "1024,512", "--dtype", "float32", "--soc", "Ascend310P3")
    assert found["hbm_bytes"] == pytest.approx(tensors * 1024 * 512 * 4, rel=0.02)
    assert 0 < found["bandwidth_utilisation"] < 1


def test_decoding_waits_for_the_weight(report):
    found = report("profile", "gelu_matmul", "--shape", "1,4096,4096", "--soc", "Ascend910B2")
    assert (found["bottleneck"], found["cores"]) == ("HBM", 24)
    assert 2 * 4096**2 <= found["hbm_bytes"] < 1.2 * 2 * 4096**2


@pytest.mark.parametrize("soc", ["Ascend910B2", "Ascend310P3"])
def test_rope_runs_near_memory_bandwidth(report, soc):
    assert 0.7 <= report("profile", "rope", "--shape", "1,2048,32,128", "--soc", soc)["bandwidth_utilisation"] < 1


@pytest.mark.parametrize(
    "option",
    [
        ("--w-format", "FRACTAL_NZ"),
        ("--transpose-w",),
        ("--approximate", "none"),
        ("--bias",),
        ("--out-dtype", "float32"),
    ],
)
def test_each_option_reaches_the_kernel(report, option):
    plain = ("profile", "gelu_matmul", "--shape", "256,512,200", "--w-format", "ND")
    assert report(*plain, *option)["utilisation"] != report(*plain)["utilisation"]


@pytest.mark.parametrize(
    "option",
    [("--dtype", "float32"), ("--mode", "interleaved"), ("--layout", "BNSD"), ("--rotary-dim", 32), ("--positions",)],
)
def test_each_rope_option_reaches_the_kernel(report, option):
    plain = ("profile", "rope", "--shape", "2,64,4,64")
    assert report(*plain, *option)["utilisation"] != report(*plain)["utilisation"]


@pytest.mark.parametrize("soc", ["Ascend910B4", "Ascend910A", "Ascend310P3"])
@pytest.mark.parametrize("shape", ["1,1,1", "33,538,70"])
def test_tiny_and_ragged_shapes(report, soc, shape):
    found = report("profile", "gelu_matmul", "--shape", shape, "--soc", soc)
    assert found["launch_us"] < found["modelled_us"]
    assert all(0 <= share < 1 for share in found["utilisation"].values())


def test_json_may_come_before_the_operator(cli, report):
    assert json.loads(cli("profile", "--json", *SMALL)[1]) == report("profile", *SMALL)


def test_a_shape_may_be_written_as_it_is_printed(report):
    assert report("profile", "rope", "--shape", "1×8X2x 16")["shape"] == [1, 8, 2, 16]


@pytest.mark.parametrize(
    ("operator", "shape", "baseline"),
    [("gelu_matmul", "{},64,64", "Unfused pair"), ("rope", "2,{},2,16", "At full memory bandwidth")],
)
def test_a_curve_has_the_profile_of_each_length(cli, report, tmp_path, operator, shape, baseline):
    command = ("profile", operator, "--soc", "310P3", "--shape")
    found = report(*command, shape.format(7), "--lengths", "100, 1,10,1", "--curve", tmp_path / "c.svg")
    assert found["lengths"] == [1, 10, 100]
    assert found["profiles"][1] == report(*command, shape.format(10))

    picture = ElementTree.parse(tmp_path / "c.svg")
    assert {"This kernel", baseline, "100"} <= {element.text for element in picture.iter()}
    dots = picture.findall("{*}g")[-1].findall("{*}circle")
    x, y = np.array([dot.get("transform")[len("translate(") : -1].split() for dot in dots], float).T
    times = np.log([each["modelled_us"] for each in found["profiles"]])
    assert x[1] == pytest.approx(x.mean(), abs=0.1) and y[2] < y[0]
    assert y[1] == pytest.approx(y[0] + (y[2] - y[0]) * (times[1] - times[0]) / (times[2] - times[0]), abs=0.2)

    status, output, _ = cli(*command, shape.format(7), "--lengths", "1,10")
    assert status == 0 and baseline in output and f"{found['profiles'][1]['modelled_us']:.1f} µs" in output


def test_the_timeline_and_the_trace(cli, report, tmp_path):
    picture, trace = tmp_path / "t.svg", tmp_path / "t.json"
    status, output, _ = cli("profile", *SMALL, "--timeline", picture, "--trace", trace)
    assert status == 0 and "not measured on an NPU" in output
    assert {"cube M", "vector V"} <= {element.text for element in ElementTree.parse(picture).iter()}

    slices = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"mmad", "vexp", "fixpipe"} <= {event["name"] for event in slices}
    for before, after in itertools.pairwise(sorted(slices, key=lambda event: event["tid"])):
        assert before["tid"] != after["tid"] or before["ts"] + before["dur"] <= after["ts"] + 1e-9
    found = report("profile", *SMALL)
    end = max(event["ts"] + event["dur"] for event in slices)
    assert end == pytest.approx(found["modelled_us"] - found["launch_us"], abs=0.001)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("profile", "softmax"), "gelu_matmul or gated_matmul"),
        (("tune", "softmax"), "cannot tune 'softmax'; choose "),
        (("tune", "norm_grad", "--shape", "8,8", "--parts", "0"), "parts is 0"),
        (("profile", "norm_grad", "--shape", "8,8", "--parts", str(2**63)), "of 64 bits"),
        (("profile", "gelu_matmul", "--shape", "8,8"), "is not M,K,N"),
        (("profile", "gelu_matmul", "--shape", "0,8,8"), "positive integer"),
        (("profile", "gelu_matmul", "--shape", "99999999999,1,1"), "past the model's limit"),
        (("profile", *SMALL[:3], "--soc", "Ascend310B1"), "not for Ascend310B"),
        (("profile", *SMALL[:3], "--soc", "H100"), "not a known chip"),
        (("profile", *SMALL, "--trace", "absent/t.json"), "no folder absent"),
        (("profile", *SMALL, "--trace", "t", "--timeline", "./t"), "two outputs"),
        (("profile", *SMALL, "--curve", "c.svg"), "needs --lengths"),
        (("profile", *SMALL, "--lengths", "1,2", "--trace", "t"), "do not go with --lengths"),
        (("profile", *SMALL, "--lengths", "1,0"), "each a positive integer"),
        (("profile", *SMALL, "--lengths", "8,8"), "from 2 to 32 different lengths"),
        (("profile", *SMALL, "--lengths", "1,2000000000"), "at M = 2000000000: this shape is past"),
        (("profile", "rope", "--shape", "1,8,2,7"), "must be even"),
        (("profile", "rope", "--shape", "1,8,2,8", "--dtype", "bfloat16", "--soc", "310P3"), "bfloat16"),
    ],
)
def test_bad_input(cli, arguments, message):
    status, _, errors = cli(*arguments)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    "arguments",
    [
        "profile gelu_matmul --shape 1,268435456,1",
        "profile gelu_matmul --shape 268435456,1,1",
        "profile gelu_matmul --shape 1,1,268435456",
        "profile rope --shape 1,268435456,1,2",
        "profile rope --shape 1,1000000000,1,2 --positions",
        "profile rope --shape 65536,65536,65536,2",
        "tune gelu_matmul --shape 1,268435456,1",
    ],
)
def test_too_much_work_is_refused_before_anything_is_timed(cli, monkeypatch, arguments):
    monkeypatch.setattr(budget, "MAX_STEPS", 2**15)
    monkeypatch.setattr(model, "_Core", None)
    status, _, errors = cli(*arguments.split())
    assert status == 2 and "past the model's limit" in errors


def test_tune_leaves_out_the_trials_that_would_pass_the_limit(report, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 2**11)
    tuned = report("tune", *SMALL)
    assert 1 <= tuned["tried"] <= 4
    assert tuned["modelled_us"] <= tuned["default_us"]


def test_a_tuned_tiling_is_saved_beside_others_and_then_built(report, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"version": 1, "tilings": {"another": {"panel_rows": 16}}}))
    case = (*SMALL, "--w-format", "ND")
    tuned = report("tune", *case, "-o", path)
    assert tuned["modelled_us"] < tuned["default_us"] == report("profile", *case)["modelled_us"]
    assert json.loads(path.read_text())["tilings"] == {"another": {"panel_rows": 16}, tuned["key"]: tuned["tiles"]}

    monkeypatch.setenv("TBE_OPS_TUNING", str(path))
    found = report("profile", *case)
    assert (found["tiles"], found["modelled_us"]) == (tuned["tiles"], tuned["modelled_us"])
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, 512)).astype("float16") for rows in (40, 512))
    simulated = ops.gelu_matmul(x, w, backend="sim", soc="Ascend910B2")
    np.testing.assert_allclose(simulated, ops.gelu_matmul(x, w), rtol=2e-3, atol=2e-2)


def test_each_variant_has_its_own_tuning_and_that_of_an_older_file_is_the_default_ones(report, tmp_path, monkeypatch):
    key = "FusedGeluMatMul Ascend910B2 K=512 N=512 w=FRACTAL_NZ approximate=tanh"
    older = {"panel_rows": 32, "tile_columns": 64, "step_depth": 32, "uses_ring": True}
    path = tmp_path / "tuning.json"
    for entry, serves in ((key, "2"), (f"{key} vector_cores=1", "1")):
        path.write_text(json.dumps({"version": 1, "tilings": {entry: older}}))
        monkeypatch.setenv("TBE_OPS_TUNING", str(path))
        for count in "12":
            monkeypatch.setenv("TBE_OPS_VECTOR_CORES", count)
            assert (report("profile", *SMALL)["tiles"] == older) == (count == serves)


@pytest.mark.parametrize(
    ("operator", "flags", "shapes", "options"),
    [
        ("gated_activation", "", [(40, 1000)] * 2, {}),
        ("activation_grad", "--no-y", [(40, 1000)] * 3, {"with_y": False}),
        ("norm_grad", "--dsum", [(40, 1000), (40, 1000), (1000,), (40, 1000)], {"parts": 8}),
    ],
)
def test_a_streaming_kernel_is_tuned_and_then_built(report, tmp_path, monkeypatch, operator, flags, shapes, options):
    case, packaged = (operator, "--shape", "40,1000", "--soc", "310P3", *flags.split()), packaged_operators()[operator]
    inputs = [np.random.default_rng(seed).standard_normal(shape).astype("float16") for seed, shape in enumerate(shapes)]

    def buffer_and_result():
        binary = packaged.build([Layout("float16", shape) for shape in shapes], options, "310P3")
        return binary.program.usage["UB"], packaged.function(*inputs, **options, backend="sim", soc="310P3")

    (default_bytes, expected), tuned = buffer_and_result(), report("tune", *case, "-o", tmp_path / "tuning.json")
    assert tuned["modelled_us"] < tuned["default_us"] == report("profile", *case)["modelled_us"]
    monkeypatch.setenv("TBE_OPS_TUNING", str(tmp_path / "tuning.json"))
    found, (tuned_bytes, result) = report("profile", *case), buffer_and_result()
    assert (found["tiles"], found["modelled_us"]) == (tuned["tiles"], tuned["modelled_us"])
    assert tuned_bytes < default_bytes
    np.testing.assert_equal(result, expected)


def test_rope_is_tuned_and_then_built_with_the_result(report, tmp_path, monkeypatch):
    case, table = ("rope", "--shape", "1,32,32,128", "--soc", "310P3"), Layout("float32", (32, 64))

    def built():
        binary = operators()["rope"].build([Layout("float16", (1, 32, 32, 128)), table, table], {}, "310P3")
        return binary.flowtable, binary.program.usage["UB"]

    default, tuned = built(), report("tune", *case, "-o", tmp_path / "tuning.json")
    assert tuned["modelled_us"] < tuned["default_us"] == report("profile", *case)["modelled_us"]
    monkeypatch.setenv("TBE_OPS_TUNING", str(tmp_path / "tuning.json"))
    found = report("profile", *case)
    assert (found["tiles"], found["modelled_us"]) == (tuned["tiles"], tuned["modelled_us"])
    assert built() != default


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tuning_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "调优 1.json"
    path.write_text('{"version": 1,\r\n"tilings": {"另一个": {}}}\r\n', encoding=encoding)
    tuning_file.merge(path, "new", {})
    assert list(json.loads(path.read_text("ascii"))["tilings"]) == ["另一个", "new"]


def test_an_empty_tuning_file_holds_no_tilings(tmp_path):
    (tmp_path / "made by mktemp").touch()
    assert tuning_file.read(tmp_path / "made by mktemp")["tilings"] == {}


@pytest.mark.parametrize("content", ["notes", "[]", '{"version": 2, "tilings": {}}'])
def test_tune_leaves_another_kind_of_file_alone(cli, tmp_path, content):
    path = tmp_path / "mine.json"
    path.write_text(content)
    status, _, errors = cli("tune", *SMALL, "-o", path)
    assert (status, path.read_text()) == (2, content)
    assert "not a tuning file" in errors
