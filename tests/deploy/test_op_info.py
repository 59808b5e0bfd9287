import json

import pytest

from tbe_ops.core.declarations import declarations, read_schema
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.locations import OP_INFO

CHIPS = ("Ascend310B", "Ascend310P", "Ascend910", "Ascend910B", "Ascend910_93")
FLOATS = {"float16", "bfloat16", "float32"}
ROPE = (OP_INFO / "fused_rope.json").read_text()

each_schema = pytest.mark.parametrize("declaration", declarations().values(), ids=lambda declaration: declaration.stem)


def combinations(declaration):
    tensors = declaration.tensors
    return list(zip(*(zip(tensor.dtypes, tensor.formats, strict=True) for tensor in tensors), strict=True))


def dtype_combinations(declaration):
    return {tuple(dtype for dtype, _ in combination) for combination in combinations(declaration)}


def signature(declaration):
    inputs = [tensor.name + "?" * tensor.optional for tensor in declaration.inputs]
    attributes = [f"{attribute.name}={attribute.default!r}" for attribute in declaration.attributes]
    return (
        f"{declaration.op_type}({', '.join(inputs + attributes)}) -> {', '.join(y.name for y in declaration.outputs)}"
    )


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        path = tmp_path / "fused_rope.json"
        path.write_bytes(text.encode())
        return read_schema(path)

    return read_text


def test_the_published_signatures_hold():
    assert set(map(signature, declarations().values())) >= {
        "FusedLayerNorm(x, gamma?, beta?, axes=(-1,), epsilon=1e-05) -> y",
        "FusedRmsNorm(x, gamma?, axes=(-1,), epsilon=1e-06) -> y",
        "FusedAddLayerNorm(x, residual, gamma?, beta?, axes=(-1,), epsilon=1e-05) -> y, sum",
        "FusedAddRmsNorm(x, residual, gamma?, axes=(-1,), epsilon=1e-06) -> y, sum",
        "FusedGeluMatMul(x, w, bias?, approximate='tanh', transpose_w=False, out_dtype='same') -> y",
        "FusedRope(x, cos, sin, positions?, mode='half', layout='BSND', rotary_dim=0) -> y",
    }


def test_attributes_have_their_choices():
    choices = [attribute.choices for attribute in declarations()["fused_rope"].attributes]
    assert choices == [("half", "interleaved"), ("BSND", "BNSD"), None]


@each_schema
def test_no_combination_is_listed_twice(declaration):
    assert len(set(combinations(declaration))) == len(combinations(declaration))


def test_side_tensors_have_xs_dtype_or_float32():
    schemas = declarations()
    pairs = {(x, side) for x in FLOATS for side in (x, "float32")}
    triples = {(x, first, second) for x, first in pairs for second in (x, "float32")}
    assert dtype_combinations(schemas["fused_layer_norm"]) == {(x, gamma, beta, x) for x, gamma, beta in triples}
    assert dtype_combinations(schemas["fused_gelu_matmul"]) == {(x, x, bias, y) for x, bias, y in triples}
    assert dtype_combinations(schemas["fused_rope"]) == {
        (x, table, table, positions, x) for x, table in pairs for positions in ("int32", "int64")
    }


@pytest.mark.parametrize(
    ("stem", "chip", "x_dtypes"),
    [
        ("fused_layer_norm", "Ascend910B", FLOATS),
        ("fused_layer_norm", "Ascend310B", FLOATS),
        ("fused_add_rms_norm", "Ascend310P", {"float16", "float32"}),
        ("fused_rope", "Ascend910", {"float16", "float32"}),
        *(("fused_gelu_matmul", chip, {"float16"}) for chip in CHIPS[1:]),
    ],
)
def test_a_chip_keeps_whole_combinations_of_its_dtypes(stem, chip, x_dtypes):
    declaration = declarations()[stem.removeprefix("fused_")]
    assert combinations(declaration.for_chip(chip)) == [
        row for row in combinations(declaration) if row[0][0] in x_dtypes
    ]


@pytest.mark.parametrize("stem", ["fused_gelu_matmul", "fused_rope"])
def test_310b_has_only_the_norms(stem):
    assert declarations()[stem.removeprefix("fused_")].for_chip("Ascend310B") is None


@pytest.mark.parametrize("family", ["Ascend910B", "Ascend910_93"])
def test_gelu_matmul_has_the_one_core_type_of_matmul_v2(family):
    assert declarations()["fused_gelu_matmul"].for_chip(family).to_cann()["coreType"] == {"value": "AiCore"}


def test_a_full_chip_name_is_refused():
    with pytest.raises(ArgumentError, match=r"'Ascend910B1'.*Ascend310P"):
        declarations()["fused_rope"].for_chip("Ascend910B1")


def test_the_chip_table_names_only_what_exists():
    inputs = {
        declaration.op_type: {tensor.name for tensor in declaration.inputs} for declaration in declarations().values()
    }
    chips = json.loads((OP_INFO / "chips.json").read_text())
    assert tuple(chips) == CHIPS
    for chip in chips.values():
        assert set(chip) <= {"lacks_operators", "lacks_dtypes", "lacks_tensor_dtypes", "core_types"}
        assert set(chip.get("core_types", ())) <= set(inputs)
        assert set(chip.get("lacks_operators", ())) <= set(inputs)
        assert set(chip.get("lacks_dtypes", ())) <= FLOATS
        for op_type, tensors in chip.get("lacks_tensor_dtypes", {}).items():
            assert set(tensors) <= inputs[op_type]


@each_schema
def test_a_chips_entry_is_valid_op_info(declaration, tmp_path):
    on_chip = declaration.for_chip("Ascend310P")
    path = tmp_path / f"{declaration.stem}.json"
    path.write_text(json.dumps({declaration.op_type: on_chip.to_cann()}))
    assert read_schema(path) == on_chip
    assert "bfloat16" not in on_chip.to_cann()["input0"]["dtype"]


def test_changing_an_entry_leaves_the_schema_alone():
    declaration = declarations()["fused_rope"]
    declaration.to_cann()["input0"]["name"] = "changed"
    assert declaration.to_cann() == json.loads(ROPE)["FusedRope"]


@pytest.mark.parametrize("text", ["\ufeff" + ROPE, ROPE.replace("\n", "\r\n"), ROPE.replace("float32", "float")])
def test_other_spellings_read_the_same(read, text):
    assert read(text) == declarations()["fused_rope"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"FusedRope"', '"RotaryMul"', "RotaryMul is built into CANN"),
        ('"FusedRope"', '"fused rope"', "must be CamelCase"),
        ('"FusedRope"', '"Other": {}, "FusedRope"', "exactly one operator type"),
        ('"FusedRope"', "FusedRope", "cannot read it as JSON"),
        ('"input1"', '"input0"', "'input0' is repeated"),
        ('"input3"', '"input4"', "without gaps"),
        ('"input3"', '"inptu3"', "unknown group 'inptu3'"),
        ('"dynamicShapeSupport"', '"dynamicShapeSuport"', "unknown group 'dynamicShapeSuport'"),
        ('"output0"', '"output1"', "output0 is missing"),
        ('"shape"', '"shapes"', "unknown key input0.shapes"),
        ('"name": "x",', "", "input0.name is missing"),
        ('"name": "sin"', '"name": "cos"', "'cos' is used more than once"),
        ('"name": "sin"', '"name": "sin table"', "not an identifier"),
        ('"true"', '"True"', "use 'true' or 'false'"),
        ('"true"', "true", "values are all strings"),
        ('"required"', '"needed"', "input0.paramType is 'needed'"),
        ('"fused_rope"', '"rope"', "not the file's stem"),
        ('"dtype": "float16,', '"dtype": "half,', "input0.dtype has 'half'"),
        ('"dtype": "float16,', '"dtype": "', "input0.dtype has 9 items, but output0.dtype has 10"),
        ('"format": "ND,', '"format": "NZ,', "input0.format has 'NZ'"),
        ('"unknownshape_format": "ND,', '"unknownshape_format": "', "input0.unknownshape_format has 9 items"),
        ("mode,layout", "layout", "attr_mode is not in attr.list"),
        ("mode,layout", "mode,base,layout", "attr_base is missing"),
        ('"type": "int"', '"type": "list_int"', "attr_rotary_dim.type is 'list_int'"),
        ('"defaultValue": "0"', '"defaultValue": "0.5"', "'0.5', which is not of type int"),
        (', "defaultValue": "0"', "", "must have a defaultValue"),
        ('"defaultValue": "half"', '"defaultValue": "quarter"', "'quarter' is not one of half,interleaved"),
    ],
)
def test_a_fault_is_named_with_its_file(read, old, new, cause):
    with pytest.raises(ArgumentError, match=rf"fused_rope\.json: .*{cause}"):
        read(ROPE.replace(old, new, 1))
