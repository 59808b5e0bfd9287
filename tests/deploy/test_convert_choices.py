"""What `tbe-ops convert` has fused, by its own options and by ATC's."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from tbe_ops.deploy import atc
from tbe_ops.operators.products import payoff

FILES = {
    "names": "\ufeffsecond\r\n\r\n other \r\n",
    "types": "OpType::BatchMatMulV2\n",
    "norms": "OpType::LayerNorm\n",
    "custom": "a:b:InputDtype:float,float,OutputDtype:float\n",
    "black": '{"black-list": {"to-add": ["MatMulV2"]}}',
    "grey": '{"white-list": {"to-remove": ["BatchMatMul"]}}',
    "white": '{"white-list": {"to-add": ["Add"]}}',
}


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_bytes(text.encode())


@pytest.fixture
def convert(cli, monkeypatch):
    """Of two products in float32, on a chip. The second is taken to lose from 64 rows."""
    monkeypatch.setattr(payoff, "fused_and_unfused_us", lambda call, _: (3 if call.m >= 64 > call.n else 1, 2))
    nodes = "a = Gelu(x) [first] b = MatMul(a, v) c = Gelu(b) [second] y = MatMul(c, w)"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g (float[B, 64] x) => (float[B, 48] y) {{ {nodes} }}'
    )
    for name, shape in {"v": (64, 256), "w": (256, 48)}.items():
        values = np.random.default_rng(0).standard_normal(shape, "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "m.onnx")
    return lambda *options: cli("convert", "m.onnx", "-o", "m.om", "--soc", "310P3", "--dry-run", "--json", *options)


@pytest.mark.parametrize(
    ("extra", "is_rounded", "exempt"),
    [
        ("", True, []),
        ("--precision_mode=", True, []),
        ("--precision_mode force_fp32", True, []),
        ("--precision_mode_v2=mixed_float16 --modify_mixlist=white", True, []),
        ("--precision_mode=allow_mix_precision --modify_mixlist=black", False, []),
        ("--precision_mode=allow_mix_precision_fp16 --modify grey", False, []),
        ("--precision_mode=force_fp16 --precision_mode=must_keep_origin_dtype", False, []),
        ("-precision-mode-v=origin", False, []),
        ("--precision_mode=allow_fp32_to_bf16", False, []),
        ("--precision_mode_v2=mixed_bfloat16", False, []),
        ("--keep_dtype=types", False, []),
        ("--keep_dtype=norms --customize_dtypes=custom", True, ["a:b"]),
        ("--keep names", True, ["second", "other"]),
    ],
)
def test_when_atc_runs_a_matmul_in_float16(extra, is_rounded, exempt):
    assert atc.matmul_rounding(extra.split()) == (is_rounded, exempt)


@pytest.mark.parametrize("extra", ["--keep_dtype=nowhere", "--precision_mode_v2=mixed_float16 --modify_mixlist=types"])
def test_a_file_of_atcs_that_cannot_be_read_is_named(extra):
    with pytest.raises(ValueError, match=extra.rpartition("=")[2]):
        atc.matmul_rounding(extra.split())


@pytest.mark.parametrize(
    ("options", "products", "said"),
    [
        ("--input-shape x:64,64 --verify", 1, "slower at 64 rows"),
        ("--dynamic-dims 64;16", 1, "slower at 64 rows"),
        ("--input-shape x:-1,64 -- --dynamic_batch_size=16,64,1", 1, "slower at 64 rows"),
        ("--skip gelu_matmul", 0, "--skip"),
        ("--only rope", 0, "--only"),
        ("--input-shape x:64,64 --force", 2, None),
        ("-- --keep_dtype=names", 1, "keep its dtype"),
        ("-- --precision_mode_v2=origin", 0, "a precision mode that rounds"),
    ],
)
def test_the_script_fuses_what_converting_would(cli, convert, options, products, said):
    status, out, err = convert(*options.split())
    plan = json.loads(out)
    assert status == 0 and plan["fused"].get("FusedGeluMatMul", 0) == products, err
    assert said in plan["near_misses"][-1]["reason"] if said else not plan["near_misses"]
    assert (plan["verification"] or {}).get("passed", False) == ("--verify" in options)
    (line,) = (line for line in plan["script"] if line.startswith("tbe-ops"))
    again = json.loads(cli(*shlex.split(line)[1:], "--json")[1])
    assert all(again[key] == plan[key] for key in ("fused", "near_misses", "modelled", "verification"))


def test_a_failed_verification_gives_no_command(convert, monkeypatch):
    monkeypatch.setattr("tbe_ops.fusion.Verification.passed", False)
    status, out, _ = convert("--verify")
    assert status == 1 and "command" not in json.loads(out)


def test_image_sizes_become_ranges():
    shapes = atc.with_gears({"image": ["1", "3", "-1", "-1"]}, ["--dynamic_image_size=96,224;448,128"])
    assert shapes == {"image": ["1", "3", "96~448", "128~224"]}
