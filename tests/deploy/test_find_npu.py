import os

import pytest

from tbe_ops.core.chips import CHIPS
from tbe_ops.deploy.npu_check import find_npu

NPU_SMI = """#!/bin/sh
case "$*" in
  info) printf '| NPU   Name | Health |\\n| 4     {shown} | OK |\\n| 0     8 | 0000:C1:00.0 |\\n' ;;
  "info -t board -i 4 -c 0") printf '  NPU ID   : 4\\n  NPU Name   : 9392\\n  Chip Name  : Ascend910\\n' ;;
esac
"""


@pytest.mark.parametrize(
    ("shown", "chip"),
    [
        *((model, f"Ascend{model}") for model in ("910B2C", "910B4-1", "910B", "910PremiumA", "310P1", "310B4")),
        ("Ascend910", "Ascend910_9392"),
    ],
)
def test_the_drivers_name_leads_to_a_chip(tmp_path, monkeypatch, shown, chip):
    tool = tmp_path / "npu-smi"
    tool.write_text(NPU_SMI.format(shown=shown))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert CHIPS[find_npu()].name == chip
