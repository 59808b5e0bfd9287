"""The norms on the cycle model: `profile`, `tune`, and the comparison with the built-ins."""

import json

import pytest

from tbe_ops.operators.norms import gains


def report(cli, *arguments):
    status, out, err = cli(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize(("name", "tensors"), [("layer_norm", 2), ("add_rms_norm", 4)])
def test_every_vector_core_works_and_every_byte_moves_once(cli, name, tensors):
    found = report(cli, "profile", name, "--shape", "960,1024", "--dtype", "bfloat16", "--soc", "910B2")
    assert found["cores"] == 48
    assert found["hbm_bytes"] == pytest.approx(tensors * 960 * 1024 * 2, rel=0.01)


def test_copies_overlap_arithmetic(cli):
    busy = report(cli, "profile", "rms_norm", "--shape", "2048,4096", "--soc", "910B2")["utilisation"]
    assert busy["vector V"] + busy["HBM"] > 1.2  # in turn, they would make less than 1


def test_profile_uses_what_tune_found(cli, tmp_path, monkeypatch):
    call = "add_rms_norm", "--shape", "64,1024", "--soc", "310P3"
    tuned = report(cli, "tune", *call, "-o", tmp_path / "tuning.json")
    assert tuned["modelled_us"] < tuned["default_us"]
    monkeypatch.setenv("TBE_OPS_TUNING", str(tmp_path / "tuning.json"))
    found = report(cli, "profile", *call)
    assert (found["tiles"], found["modelled_us"]) == (tuned["tiles"], tuned["modelled_us"])


def test_a_dtype_that_the_chip_lacks_is_refused(cli):
    status, _, err = cli("profile", "rms_norm", "--shape", "8,8", "--dtype", "bfloat16", "--soc", "310P3")
    assert status == 2 and "float16 or float32" in err


def test_the_comparison_models_the_shape_that_was_measured(cli):
    (row,) = (row for row in gains.long_rows(["LayerNorm"]) if row["shapes"].startswith("1920x1x1152"))
    (one,) = gains.compare([row])
    found = report(cli, "profile", "layer_norm", "--shape", "1920,1152", "--dtype", "bfloat16", "--soc", "910B4-1")
    assert (one.measured_us, one.modelled_us) == (38.3, found["modelled_us"])
