import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_identical, call

import tbe_ops as ops
from tbe_ops.core.cases import normal
from tbe_ops.operators.judging import as_tuple
from tbe_ops.operators.norms.cases import norm_case
from tbe_ops.operators.products.cases import product_case
from tbe_ops.operators.registry import operators
from tbe_ops.operators.rope.cases import rope_case

X = normal(np.random.default_rng(0), (3, 8), "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    Path("y.npy").write_bytes(b"earlier output")


def saved(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


def assert_refused(cli, line, *words):
    before = sorted(Path().iterdir())
    status, out, _ = cli("run", *line.split(), "--json")
    message = json.loads(out)["error"]
    assert status == 2
    assert [word for word in words if word not in message] == [], message
    assert Path("y.npy").read_bytes() == b"earlier output" and sorted(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("layer_norm x gamma beta", norm_case(["x", "gamma", "beta"], (2, 3, 8), "float16").arguments),
        ("layer_norm x none beta", norm_case(["x", "beta"], (2, 3, 8), "float16").arguments),
        (
            "rms-norm x gamma --axis -2,-1 --epsilon 0.5",
            norm_case(["x", "gamma"], (2, 3, 8), "float16", (1, 2)).arguments | {"epsilon": 0.5},
        ),
        (
            "gelu_matmul x w bias --approximate none --transpose-w --out-dtype float32",
            product_case((4, 8, 6), "float16", "none", transpose_w=True, out_dtype="float32").arguments,
        ),
        (
            "rope x cos sin --mode interleaved --layout BNSD --rotary-dim 64 --positions positions",
            rope_case(
                (2, 3, 5, 128), "float16", "interleaved", "BNSD", rotary_dim=64, rows="positions [B, S]"
            ).arguments,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_and_options_reach_the_operator(cli, line, arguments):
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            Path(name).write_bytes(saved(value))
    assert cli("run", *line.split(), "-o", "y.npy")[0] == 0
    assert_identical(np.load("y.npy"), call(line.split()[0].replace("-", "_"), arguments))


@pytest.mark.parametrize("name", operators())
def test_every_operator_has_help(cli, name):
    assert name in cli("run", "--help")[1]
    status, out, _ = cli("run", name, "--help")
    assert status == 0 and "--output" in out


@pytest.mark.parametrize("paths", [["y.npy"], ["y.npy", "the sum 和"]])
def test_a_second_output_is_written_if_named(cli, paths):
    status, out, _ = cli("run", "--json", "add_rms_norm", "x.npy", "x.npy", *(f"--output={path}" for path in paths))
    assert status == 0
    assert [(each["path"], each["shape"]) for each in json.loads(out)["outputs"]] == [(path, [3, 8]) for path in paths]
    assert_identical(tuple(map(np.load, paths)), as_tuple(ops.add_rms_norm(X, X))[: len(paths)])


@pytest.mark.parametrize(
    "array", [X.astype(">f4"), np.asfortranarray(X), X[:0]], ids=["big-endian", "Fortran", "empty"]
)
def test_any_layout_of_a_file_is_read(cli, array):
    np.save("x.npy", array)
    assert cli("run", "rms_norm", "x.npy", "-o", "x.npy")[0] == 0
    assert_identical(np.load("x.npy"), ops.rms_norm(X[: len(array)]))


def test_bfloat16_by_cast_or_as_numpy_saves_it(cli):
    np.save("bf16.npy", X.astype("bfloat16"))
    for source in (["bf16.npy"], ["x.npy", "--cast", "bfloat16"]):
        assert cli("run", "rms_norm", *source, "-o", "y.npy")[0] == 0
        assert_identical(np.load("y.npy").view("bfloat16"), ops.rms_norm(X.astype("bfloat16")))


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8"])
def test_other_dtypes_are_refused_with_advice_that_works(cli, dtype):
    np.save("other.npy", np.array([[3, 4]], dtype))
    assert_refused(cli, "rms_norm other.npy -o y.npy", "other.npy", dtype, "astype('float32')", "--cast float32")
    assert cli("run", "rms_norm", "other.npy", "-o", "y.npy", "--cast", "float32")[0] == 0
    assert_identical(np.load("y.npy"), ops.rms_norm(np.float32([[3, 4]])))


def test_a_cast_that_overflows_is_refused(cli):
    np.save("large.npy", X * 1e6)
    assert_refused(cli, "rms_norm large.npy -o y.npy --cast float16", "large.npy", "too large for float16")


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"", "empty"),
        (b"1,2,3\n", "not a .npy"),
        (saved(X)[:7], "truncated"),
        (saved(X)[:40], "truncated"),
        (saved(X)[:-1], "truncated"),
        (saved(X).replace(b"(3, 8), }" + b" " * 12, b"(3000000000000, 8), }"), "truncated"),
        (saved(X).replace(b"(3, 8)", b"(3, 8("), "damaged"),
        (saved(np.array([{}, None])), "pickled"),
        (pickle.dumps(X), "pickled"),
        (saved(X, np.savez), "archive"),
        (saved(np.array(["text"])), "U4"),
        (saved(X.astype("complex64")), "real numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_refused_by_name(cli, content, word):
    Path("bad.npy").write_bytes(content)
    assert_refused(cli, "rms_norm x.npy bad.npy -o y.npy", "bad.npy", word)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("softmax x.npy -o y.npy", ["softmax", "layer_norm"]),
        ("rms_norm missing.npy -o y.npy", ["missing.npy"]),
        ("rms_norm . -o y.npy", ["not a regular file"]),
        ("rms_norm none -o y.npy", ["cannot skip x"]),
        ("rms_norm x.npy", ["--output"]),
        ("add_rms_norm x.npy -o y.npy", ["RESIDUAL"]),
        ("rms_norm x.npy none x.npy -o y.npy", ["extra argument"]),
        ("rms_norm x.npy x.npy -o y.npy", ["gamma", "(3, 8)"]),
        ("rms_norm x.npy -o y.npy --axis last", ["axis", "last"]),
        ("rms_norm x.npy -o y.npy --epsilon tiny", ["--epsilon", "tiny"]),
        ("gelu_matmul x.npy x.npy -o y.npy --approximate erf", ["erf", "tanh"]),
        ("rms_norm x.npy -o y.npy -o z.npy", ["only y"]),
        ("rms_norm x.npy -o .", ["not a regular file"]),
        ("add_rms_norm x.npy x.npy -o y.npy -o ./y.npy", ["two outputs"]),
        ("add_rms_norm x.npy x.npy -o y.npy -o missing/sum.npy", ["missing/sum.npy"]),
    ],
)
def test_bad_command_lines_are_refused(cli, line, words):
    assert_refused(cli, line, *words)


def test_a_failed_write_leaves_every_earlier_file(cli, monkeypatch):
    written = []

    def fill_the_disk(file, array, **_):
        written.append(file.write(b"part"))
        if len(written) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", fill_the_disk)
    status, _, err = cli("run", "add_rms_norm", "x.npy", "x.npy", "-o", "y.npy", "-o", "sum.npy")
    assert status == 1 and "sum.npy: No space left" in err
    assert Path("y.npy").read_bytes() == b"earlier output"
    assert sorted(path.name for path in Path().iterdir()) == ["x.npy", "y.npy"]
