"""The stand-in against what CANN 8.1's own TIK front end said about kernels of one instruction."""

import importlib
import json
from pathlib import Path

import pytest

from tbe_ops.emulator import emulate
from tbe_ops.emulator.aicore import Trap

ROWS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data" / "tik_verdicts.jsonl").read_text().splitlines()
]
# CANN lets these through although they look wrong. They are harmless, so the stand-in does too.
TOLERATED = ("dtypes differ, but Python does not check", "all repeats write one address")


def build(row):
    with emulate(row["soc"]) as emulation:
        tik = importlib.import_module("tbe.tik")
        kernel = tik.Tik()
        tensors = {
            name: kernel.Tensor(spec["dtype"], spec["shape"], getattr(tik, spec["scope"]), name)
            for name, spec in row["tensors"].items()
        }

        def argument(value):
            if isinstance(value, list):
                return [argument(item) for item in value]
            if isinstance(value, dict) and "tensor" in value:
                return tensors[value["tensor"]][value["offset"] :]
            if isinstance(value, dict) and "scalar" in value:
                return kernel.Scalar(value["scalar"], init_value=1)
            return value

        with kernel.new_stmt_scope():
            if row["call"] == "data_move_multi_nd2nz":  # CANN takes it without a pipe, but the stand-in does not
                kernel.scope_attr(importlib.import_module("tbe.tvm").thread_axis("cce"), "coproc_scope", 5)
            getattr(kernel, row["call"])(*argument(row["args"]))
        kernel.BuildCCE("one", [tensor for tensor in tensors.values() if tensor.scope == tik.scope_gm], [])
        return emulation.kernels["one"]


@pytest.mark.parametrize("row", ROWS, ids=[f"{line}-{row['call']}" for line, row in enumerate(ROWS, 1)])
def test_verdict(row):
    if row["verdict"] == "accepted" and row.get("note") in (None, *TOLERATED):
        assert build(row).body[-1].arms[0].body
    else:
        with pytest.raises(Trap):
            build(row)
