"""A bad value in the environment is named, by `doctor` and by whatever needs it."""

import json
import re

import pytest

from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.native import cache, host

COMPILERS = ["'gcc", "no-such-compiler", "/", "true", "false", "cc --no-such-flag", "./not-a-program"]
OTHERS = [
    ("TBE_OPS_CACHE", "~no-such-user/cache"),
    ("TBE_OPS_CACHE", "not-a-program"),
    ("TBE_OPS_CACHE", "x" * 300),
    ("TBE_OPS_THREADS", "many"),
    ("TBE_OPS_THREADS", "9" * 5000),
    ("TBE_OPS_TUNING", "absent.json"),
    ("TBE_OPS_TUNING", "not-a-program"),
    ("TBE_OPS_TUNING", "."),
]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "not-a-program").write_text("text")
    (tmp_path / "not-a-program").chmod(0o700)


@pytest.mark.parametrize(("variable", "language"), [("CC", "C"), ("CXX", "C++")])
@pytest.mark.parametrize("value", COMPILERS)
def test_a_bad_compiler_is_named(monkeypatch, variable, language, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ToolchainError, match=re.escape(f"{variable} is {value!r}")):
        host.check_compiler(language)


def test_a_cache_in_nobodys_home_is_named(monkeypatch):
    monkeypatch.setenv("TBE_OPS_CACHE", "~no-such-user/cache")
    with pytest.raises(ArgumentError, match=r"~no-such-user.*TBE_OPS_CACHE"):
        cache.directory()


@pytest.mark.parametrize(
    ("variable", "value"),
    [*((variable, value) for variable in ("CC", "CXX") for value in COMPILERS), *OTHERS],
    ids=lambda text: text[:20],
)
def test_doctor_names_it_and_still_reports_the_rest(cli, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    status, printed, _ = cli("doctor", "--json")
    report = json.loads(printed)
    (problem,) = report["problems"]
    assert status == 1 and variable in problem and report["libraries"]["numpy"]
