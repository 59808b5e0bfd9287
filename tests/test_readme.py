"""The Python blocks of the READMEs and the manual run as they stand, each in a new process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ENCODER = BLOCK.search(README, README.index("\n## A whole encoder\n"))[1]


def run(source, folder):
    script = folder / "example.py"
    script.write_text(source, encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{source}\n{result.stderr}"
    return result.stdout


@pytest.mark.parametrize(
    "page", ["README.md", "README.zh.md", "docs/formats.md", "docs/kernels.md", "docs/frameworks.md"]
)
def test_the_examples_run(page, tmp_path):
    examples = [source for source in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")) if source != ENCODER]
    assert examples
    for source in examples:
        run(source, tmp_path)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_encoder_goes_through_the_pack(tmp_path):
    epilogue = """
import json
import tbe_ops as ops
calls = {name: entry["calls"] for name, entry in ops.stats()["operators"].items() if entry["calls"]}
print(json.dumps([calls, (model(**tokens).last_hidden_state - original).abs().max().item()]))
"""
    calls, difference = json.loads(run(ENCODER + epilogue, tmp_path).splitlines()[-1])
    assert calls == {"layer_norm": 1, "add_layer_norm": 12, "gelu_matmul": 6}
    assert difference <= 2e-5
