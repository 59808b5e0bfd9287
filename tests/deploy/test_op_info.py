import json
from pathlib import Path

import pytest

from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import packaged_declarations
from tbe_ops.core.locations import OP_INFO
from tbe_ops.deploy import generated, op_info

FLOATS = {"float16", "bfloat16", "float32"}


def committed(name):
    (entry,) = json.loads((OP_INFO / f"fused_{name}.json").read_text()).values()
    return entry


def rows(entry, column):
    """CANN reads position k of every tensor's list as one combination."""
    return list(zip(*(keys[column].split(",") for keys in entry.values() if column in keys), strict=True))


def test_the_committed_files_are_fresh():
    files = generated.files()
    stale = [path.name for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
    assert not stale, "run python -m tbe_ops.deploy.generated"
    assert set(OP_INFO.glob("*.json")) <= set(files)


@pytest.mark.parametrize("name", packaged_declarations())
def test_no_combination_is_listed_twice(name):
    combinations = list(zip(rows(committed(name), "dtype"), rows(committed(name), "format"), strict=True))
    assert len(set(combinations)) == len(combinations)


def test_attributes_are_spelled_as_cann_parses_them():
    entries = committed("layer_norm") | committed("gelu_matmul") | committed("rope")
    spelled = {
        name: tuple(entries[f"attr_{name}"][key] for key in ("type", "value", "defaultValue"))
        for name in ("axes", "epsilon", "transpose_w", "mode", "rotary_dim")
    }
    assert spelled == {
        "axes": ("listInt", "all", "[-1]"),
        "epsilon": ("float", "all", "1e-05"),
        "transpose_w": ("bool", "all", "false"),
        "mode": ("str", "half,interleaved", "half"),
        "rotary_dim": ("int", "all", "0"),
    }


def test_side_tensors_have_xs_dtype_or_float32():
    pairs = {(x, side) for x in FLOATS for side in (x, "float32")}
    triples = {(x, first, second) for x, first in pairs for second in (x, "float32")}
    assert set(rows(committed("layer_norm"), "dtype")) == {(x, gamma, beta, x) for x, gamma, beta in triples}
    assert set(rows(committed("gelu_matmul"), "dtype")) == {(x, x, bias, y) for x, bias, y in triples}
    assert set(rows(committed("rope"), "dtype")) == {
        (x, table, table, positions, x) for x, table in pairs for positions in ("int32", "int64")
    }


@pytest.mark.parametrize(
    ("name", "soc", "x_dtypes"),
    [
        ("layer_norm", "910B1", FLOATS),
        ("layer_norm", "310B1", FLOATS),
        ("add_rms_norm", "310P3", {"float16", "float32"}),
        ("rope", "910A", {"float16", "float32"}),
        *(("gelu_matmul", soc, {"float16"}) for soc in ("310P3", "910A", "910B2", "910_9391")),
    ],
)
def test_a_chip_keeps_whole_combinations_of_its_dtypes(name, soc, x_dtypes):
    entry = op_info.chip_entries(find_chip(soc))[packaged_declarations()[name].op_type]
    assert rows(entry, "dtype") == [row for row in rows(committed(name), "dtype") if row[0] in x_dtypes]


def test_310b_lacks_the_product_and_rope():
    assert not {"FusedGeluMatMul", "FusedRope"} & set(op_info.chip_entries(find_chip("310B1")))


@pytest.mark.parametrize("soc", ["910B1", "910_9391"])
def test_gelu_matmul_has_the_one_core_type_of_matmul_v2(soc):
    assert op_info.chip_entries(find_chip(soc))["FusedGeluMatMul"]["coreType"] == {"value": "AiCore"}


def test_no_type_is_built_into_cann():
    """Ours would replace it in every model."""
    builtin = json.loads((Path(__file__).parents[1] / "data" / "builtin_op_types.json").read_bytes())["op_types"]
    assert "RotaryMul" in builtin
    assert not {declaration.op_type for declaration in packaged_declarations().values()} & set(builtin)
