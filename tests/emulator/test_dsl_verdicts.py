"""The stand-in's DSL against the recorded verdicts of CANN 8.1's own Python front end."""

import importlib
import json
from pathlib import Path

import pytest

from tbe_ops.emulator import emulate

VERDICTS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/dsl_verdicts.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("row", VERDICTS, ids=[f"{i}-{row['call']}-{row['soc']}" for i, row in enumerate(VERDICTS)])
def test_verdict(row):
    with emulate(row["soc"]):
        from tbe import tvm
        from tbe.common.context.op_context import OpContext
        from tbe.common.utils.shape_util import shape_to_list

        def revive(arg):
            if isinstance(arg, list):
                return list(map(revive, arg))
            return tvm.placeholder(arg["shape"], arg["dtype"]) if isinstance(arg, dict) else arg

        args = revive(row["args"])
        call = getattr(importlib.import_module(row.get("module", "tbe.dsl")), row["call"])
        with OpContext(row.get("mode", "dynamic")):
            # A note marks a call that CANN lets through by oversight.
            if row["verdict"] == "refused" or "note" in row:
                with pytest.raises(RuntimeError, match="E9000"):
                    call(*args, **row["kwargs"])
            else:
                result = call(*args, **row["kwargs"])
                result = result[0] if row["call"] == "tuple_sum" else result
                assert (shape_to_list(result.shape), result.dtype) == (row["shape"], row["dtype"])
