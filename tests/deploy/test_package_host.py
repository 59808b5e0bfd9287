"""The package's CANN-free C++, compiled with g++ and held equal to the Python."""

import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from unusual import HALVES, POOL

from tbe_ops import ArgumentError
from tbe_ops.core.binding import Layout, infer
from tbe_ops.core.declarations import attributes_from_node, packaged_declarations
from tbe_ops.deploy import sources
from tbe_ops.deploy.sources import SHAPE_SOURCES, cpp_literal, write_sources
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.operators.judging import cases_of, input_layouts
from tbe_ops.operators.registry import operators, packaged_operators

DECLARED = packaged_declarations() | {"halves": HALVES, "pool": POOL}
COMPILER = ["g++", "-std=c++11", "-Wall", "-Wextra", "-Werror"]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Takes pairs of a request and CANN's text. A fault comes back as a string that starts with "fault"."""
    folder = tmp_path_factory.mktemp("host")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "packaged_declarations", lambda: DECLARED)
        write_sources(folder, [*SHAPE_SOURCES, "json.h", "tiling.h", "onnx_attributes.h"])
    rules = ",".join(f"{declaration.op_type}Rule()" for declaration in DECLARED.values())
    checks = "-fsanitize=undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"
    source, program = Path(__file__).with_suffix(".cc"), folder / "host"
    subprocess.run([*COMPILER, *checks, f"-DALL_RULES={rules}", f"-I{folder}", source, "-o", program], check=True)

    def run(*pairs):
        text = "".join(f"{json.dumps(request)}\n{passed}\n" for request, passed in pairs)
        lines = subprocess.run([program], input=text, capture_output=True, text=True, check=True).stdout.splitlines()
        assert len(lines) == len(pairs)
        return [line if line.startswith("fault") else json.loads(line) for line in lines]

    return run


def halves(*shapes):
    return [Layout("float16", shape) for shape in shapes]


@pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910A", "Ascend310P3"])
@pytest.mark.parametrize(
    ("name", "layouts", "options"),
    [
        ("gelu_matmul", halves((2, 3, 256), (256, 1024)), {}),
        ("gelu_matmul", halves((3, 4096), (64, 4096), (64,)), {"transpose_w": True}),
        ("add_rms_norm", halves((2, 3, 1001), (2, 3, 1001), (1001,)), {}),
        ("rope", halves((2, 3, 4, 64), (2, 3, 32), (2, 3, 32)), {}),
        ("rope", [*halves((2, 4, 3, 64), (9, 32), (9, 32)), Layout("int64", (2, 3))], {"layout": "BNSD"}),
    ],
)
def test_tiling_equals_the_python(ask, soc, name, layouts, options):
    info = operators()[name].build(layouts, options, soc).program.compile_info
    sizes, table, workspaces = (info["tiling"][key] for key in ("sizes", "table", "workspaces"))
    with emulate(soc):
        python = load_impl("idioms.program").HostTiling(sizes, table)
    rng = random.Random(0)
    calls = [[[int(2 ** rng.uniform(-0.2, 11)) for _ in each.shape] for each in layouts] for _ in range(40)]
    for first in (limit + step for limit, *_ in table[:-1] for step in (0, 1)):
        calls.append([[first] + [1] * (len(each.shape) - 1) for each in layouts])

    answers = ask(*(({"job": "tile", "shapes": shapes}, json.dumps(info)) for shapes in calls))
    for shapes, answer in zip(calls, answers, strict=True):
        values = python.flowtable(shapes)
        assert answer == [values + [0] * (-len(values) % 4), [values[len(sizes)]], workspaces]


@pytest.mark.parametrize(
    ("changes", "shape", "words"),
    [
        ({}, [2], "axis 1 of input 0"),
        ({}, [2, -1], "axis 1 of input 0"),
        ({}, [2**40, 2**40], "overflow"),
        ({}, [10, 10], "no row for the size 100"),
        ({"table": []}, [1, 1], "empty"),
        ({"table": [[9]]}, [1, 1], "no usable"),
        ({"table": [[9, 0]]}, [1, 1], "no usable"),
        ({"table": [[9.5, 1]]}, [1, 1], "no usable"),
        ({"table": [[2**63, 1]]}, [1, 1], "no usable"),
        ({"sizes": [[[0]]]}, [1, 1], "no usable"),
        ({"sizes": [[[-1, 0]]]}, [1, 1], "needs the size"),
        ({"workspaces": None}, [1, 1], "no usable"),
    ],
)
def test_tiling_refuses(ask, changes, shape, words):
    tiling = {"sizes": [[[0, 0], [0, 1]]], "table": [[9, 1]], "workspaces": [], **changes}
    (answer,) = ask(({"job": "tile", "shapes": [shape]}, json.dumps({"tiling": tiling})))
    assert words in answer


def test_compile_info_may_hold_anything_else_but_must_be_whole(ask):
    tiling = {"sizes": [[[0, 0]]], "table": [[9, 2, 7]], "workspaces": [64]}
    text = json.dumps({"other": [{'"tiling"\\': "é]}"}, None, True, -1e-9, {}], "tiling": tiling})
    request = {"job": "tile", "shapes": [[3]]}
    whole, *broken = ask(
        *((request, each) for each in [text, text + "x", "[" * 10**5, *(text[:end] for end in range(len(text)))])
    )
    assert whole == [[3, 2, 7, 0], [2], [64]]
    assert all("no usable" in answer for answer in broken)


def inference(name, shapes, **attributes):
    declaration = DECLARED[name]
    inputs = {each.name: shape for each, shape in zip(declaration.inputs, shapes, strict=False) if shape is not None}
    attributes = attributes_from_node(declaration, attributes)
    return {"job": "infer", "op_type": declaration.op_type, "inputs": inputs, "attributes": attributes}, ""


def as_layouts(declaration, layouts, answer):
    """The C++ names a dtype or an input, and gives each size with its range."""
    dtypes = {each.name: layout.dtype for each, layout in zip(declaration.inputs, layouts, strict=True) if layout}
    return [(dtypes.get(dtype, dtype), tuple(value for value, _, _ in sizes)) for dtype, sizes in answer]


@pytest.mark.parametrize("name", packaged_operators())
def test_inference_equals_the_python_on_the_reference_cases(ask, name):
    operator = packaged_operators()[name]
    for case in cases_of(operator):
        layouts = input_layouts(operator, case.arguments)
        binding = operator.bind_call(layouts, case.arguments)
        (answer,) = ask(inference(name, [layout and layout.shape for layout in layouts], **binding.attributes))
        expected = [(output.dtype, output.shape) for output in binding.outputs]
        assert as_layouts(operator.declaration, layouts, answer) == expected, case.label


def seeded_call(name, rng):
    """Sizes are few, so that they often agree by chance."""

    def sizes(*ranks):
        return tuple(rng.choice([1, 2, 2, 4, -1]) for _ in range(rng.choice(ranks)))

    def maybe(layout):
        return layout if rng.random() < 0.6 else None

    if name == "gelu_matmul":
        x, w, bias = halves(sizes(0, 1, 2, 3), sizes(1, 2, 2, 2, 3), sizes(1, 1, 2))
        return [x, w, maybe(bias)], {"transpose_w": rng.random() < 0.5, "out_dtype": "float32"}
    if name == "rope":
        table = (*sizes(0, 1, 1, 2, 2, 3), 4)
        layouts = halves((*sizes(2, 3, 3, 3), 8), table, table if rng.random() < 0.9 else (*sizes(1, 2), 4))
        return [*layouts, maybe(Layout("int32", sizes(1, 2, 3)))], {"layout": rng.choice(["BSND", "BNSD"])}
    first, second, third = halves(sizes(1, 2, 3), sizes(1, 2, 2), sizes(1))
    if name == "halves":
        return [first, maybe(second)], {"parts": rng.choice([1, 2, 4])}
    if name == "pool":
        return [first, maybe(second)], {"over": rng.choice([(0,), (-1,), (2,), (2, 0)]), "keep": rng.random() < 0.5}
    return [first, second, maybe(third), maybe(third)], {"axes": rng.choice([(0,), (-1,)])}


@pytest.mark.parametrize("name", ["gelu_matmul", "rope", "add_layer_norm", "halves", "pool"])
def test_inference_gives_and_refuses_the_shapes_that_the_python_does(ask, name):
    rng, declaration = random.Random(1), DECLARED[name]
    calls = [seeded_call(name, rng) for _ in range(2000)]
    answers = ask(*(inference(name, [each and each.shape for each in layouts], **given) for layouts, given in calls))
    refused = 0
    for (layouts, given), answer in zip(calls, answers, strict=True):
        try:
            outputs, _ = infer(declaration, layouts, attributes_from_node(declaration, given))
        except ArgumentError:
            refused += 1
            assert str(answer).startswith("fault"), (layouts, given)
        else:
            assert as_layouts(declaration, layouts, answer) == [(y.dtype, y.shape) for y in outputs], (layouts, given)
    assert 100 < refused < 1900


@pytest.mark.parametrize("name", packaged_operators())
def test_exactly_the_kernels_with_a_flowtable_have_host_tiling(name):
    operator = packaged_operators()[name]
    arguments = cases_of(operator)[0].arguments
    built = operator.build(input_layouts(operator, arguments), arguments, "Ascend910B1")
    form = next((each for each in DECLARED.values() if name in each.form_of), operator.declaration)
    assert form.has_tiling == (built.flowtable is not None)


def test_a_short_rope_table_is_refused_with_the_sizes(ask):
    (answer,) = ask(inference("rope", [[2, 128, 4, 64], [64, 32], [64, 32]]))
    assert answer.startswith("fault: cos has shape [64, 32]; it must be [>=S, width] with S = 128, or ")


def test_unknown_sizes_keep_their_ranges_and_refuse_nothing(ask):
    unknown = [-1, 1, -1]
    assert ask(
        inference("gelu_matmul", [[[2, 8], -1, -1], [32, 48]]),
        inference("gelu_matmul", [[4, 32], [32, -1], [48]]),
        inference("gelu_matmul", [[4, 32], "any rank"]),
        inference("gelu_matmul", ["any rank", [32, 48]]),
        inference("rope", [[-1, [1, 512], 4, 64], [1, 16, 32], [-1, -1, 32]]),
        inference("add_rms_norm", ["any rank", [2, 3]]),
    ) == [
        [["x", [[-1, 2, 8], unknown, [48] * 3]]],
        [["x", [[4] * 3, [48] * 3]]],
        [["x", [[4] * 3, unknown]]],
        [["x", None]],
        [["x", [unknown, [16] * 3, [4] * 3, [64] * 3]]],
        [["x", None]] * 2,
    ]


@pytest.mark.parametrize(
    ("kind", "item", "expected"),
    [
        ("float", {"type": 1, "f": "1e-12"}, pytest.approx(np.float32(1e-12), rel=1e-8, abs=0)),
        ("float", {"type": 1, "f": 0.25}, 0.25),
        ("float", {"type": 1}, 0),
        ("int", {"type": 2, "i": 64}, 64),
        ("bool", {"type": 2, "i": 1}, 1),
        ("bool", {"type": 2}, 0),
        ("str", {"type": 3, "s": "BNSD"}, "BNSD"),
        ("listInt", {"type": 7, "ints": [-2, -1]}, [-2, -1]),
        ("int", {"name": "another", "type": 2, "i": 1}, None),
        ("float", {"type": 1, "f": "1e-5x"}, "fault: the attribute it must be a float"),
        ("listInt", {"type": 2, "i": -1}, "fault: the attribute it must be a list of ints"),
    ],
)
def test_onnx_attributes(ask, kind, item, expected):
    text = json.dumps({"attribute": [{"name": "first", "type": 3, "s": "it"}, {"name": "it", **item}]})
    assert ask(({"job": kind, "name": "it"}, text)) == [expected]


def test_a_node_may_have_no_attributes_but_not_damaged_ones(ask):
    request = {"job": "int", "name": "it"}
    assert ask((request, ""), (request, '{"attribute": [')) == [None, "fault: the node's attributes are not JSON"]


def test_strings_stay_text_in_cpp(tmp_path):
    text = '"); abort(); // \\ ??/ \n\t7 é %s'
    (tmp_path / "a.cc").write_text(f'#include <cstdio>\nint main() {{ std::printf("%s", {cpp_literal(text)}); }}')
    subprocess.run([*COMPILER, "a.cc"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == text
