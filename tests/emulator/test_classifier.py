"""`classify` against the recorded answers of CANN 8.1's own classifiers, on random inputs."""

import json
from pathlib import Path

import pytest

ANSWERS = (Path(__file__).parents[1] / "data/classify.jsonl").read_text().splitlines()


@pytest.mark.parametrize("line", ANSWERS, ids=range(len(ANSWERS)))
def test_the_variant_is_one_of_canns(tbe, line):
    row = json.loads(line)
    (variant,) = tbe.dsl.classify(row["ins"], row["mode"], row["extra_params"])
    assert [item if isinstance(item, list) else item.get("value", item["shape"]) for item in variant] in row["variants"]


@pytest.mark.parametrize(
    ("ins", "mode", "message"),
    [
        ([{"shape": [2, 3]}, {"shape": [3]}], "elewise", "use mode 'broadcast'"),
        ([{"shape": [2, 3]}, {"shape": [2]}], "broadcast", "do not broadcast"),
        ([{"shape": [-1]}], "elewise", "needs a range"),
        ([{"shape": [2]}, {"shape": [1], "value": [0], "rel_pos_to_reduce": "axis"}], "reduce", "keepdims"),
        ([{"shape": [2, 3]}, {"shape": [2, 1]}, [0]], "tuple_reduce", "compile_broadcast_axis"),
        ([{"shape": [2]}], "gather", "does not emulate"),
    ],
)
def test_refusals(tbe, ins, mode, message):
    with pytest.raises(RuntimeError, match=message):
        tbe.dsl.classify(ins, mode)
