"""Finding the toolkit of each CANN release, and the advice that depends on the release."""

import json
import os

import pytest

from tbe_ops.deploy.diagnosis import explain


@pytest.mark.parametrize(
    ("folder", "version_info", "version", "needs_numpy_1"),
    [
        ("ascend-toolkit/latest", "Version=7.7.0.1.238\nversion_dir=8.1.RC1\n", "8.1.RC1", True),
        ("cann", "Version=8.5.0\nversion_dir=cann\n", "8.5.0", True),
        ("cann", "Version=9.0.0-beta.2\nversion_dir=cann\n", "9.0.0-beta.2", False),
        ("cann", "Version=10.0.0\n", "10.0.0", False),
        ("cann", "version_dir=cann\n", None, True),
    ],
)
def test_each_release_is_found_and_advised(cli, monkeypatch, tmp_path, folder, version_info, version, needs_numpy_1):
    for name in [name for name in os.environ if name.startswith("ASCEND_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "Ascend/ascend-toolkit/latest/opp").mkdir(parents=True)  # an upgrade leaves the old one
    toolkit = tmp_path / "Ascend" / folder
    (toolkit / "opp").mkdir(parents=True, exist_ok=True)
    (toolkit / "opp/version.info").write_text(version_info)

    found = json.loads(cli("doctor", "--json")[1])["cann"]
    assert (found["path"], found["version"]) == (str(toolkit), version)
    assert ("NumPy 1" in cli("doctor")[1]) == needs_numpy_1
    advice = " ".join(explain("EC0010: No module named 'decorator'"))
    assert "installation guide" in advice and ("NumPy 1" in advice) == needs_numpy_1


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("W11003: Operator FusedRmsNorm lacks required tiling implementation.", "not the cause"),
        ('    name = f.readline().split("=")[1]\nIndexError: list index out of range', "config.ini"),
        ("atc: line 17: 4242 Segmentation fault (core dumped)", "tbe-ops install"),
    ],
)
def test_what_a_package_can_cause_is_explained(output, words):
    (advice,) = explain(output)
    assert words in advice
