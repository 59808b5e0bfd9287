"""The C++ and the build scripts: files of cpp/ as they are, and files of templates/ filled from the declarations."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tbe_ops._version import __version__
from tbe_ops.core.declarations import DTYPES, Attribute, Declaration, packaged_declarations

ONNX_OPSETS = range(11, 30)

# Each group needs nothing beyond itself, the C++11 library, and the framework in its name.
SHAPE_SOURCES = ("shapes.h", "rules.h")
TENSORFLOW_SOURCES = (*SHAPE_SOURCES, "tensorflow_ops.h")
CANN_SOURCES = (
    *SHAPE_SOURCES,
    *("json.h", "tiling.h", "onnx_attributes.h", "cann_support.h"),
    *("op_proto.cc", "infer_shape.cc", "tiling.cc", "onnx_parsers.cc", "tf_parsers.cc"),
)

_FOLDER = Path(__file__).parent

# An attribute's type in op_info -> in REG_OP, in C++ and in REGISTER_OP.
_ATTRIBUTE_TYPES = {
    "int": {"cann": "Int", "cpp": "int64_t", "tensorflow": "int"},
    "float": {"cann": "Float", "cpp": "float", "tensorflow": "float"},
    "bool": {"cann": "Bool", "cpp": "bool", "tensorflow": "bool"},
    "str": {"cann": "String", "cpp": "std::string", "tensorflow": "string"},
    "listInt": {"cann": "ListInt", "cpp": "std::vector<int64_t>", "tensorflow": "list(int)"},
}


def generate(name: str) -> str:
    """The text of one source file."""
    plain = _FOLDER / "cpp" / name
    if plain.exists():
        return plain.read_text(encoding="utf-8")
    template = _environment().get_template(f"{name}.j2")
    return template.render(
        declarations=list(packaged_declarations().values()),
        dtypes=DTYPES,
        version=__version__,
        opsets=ONNX_OPSETS,
        types=_ATTRIBUTE_TYPES,
    )


def write_sources(folder: Path, names: Iterable[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes(generate(name).encode())


def cpp_literal(value: Any) -> str:
    if isinstance(value, str):
        # Octal escapes have a fixed length, and an escaped ? cannot start a trigraph.
        plain = set(range(32, 127)).difference(b'"\\?')
        return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in value.encode()) + '"'
    if isinstance(value, tuple | list):
        return "{" + ", ".join(map(cpp_literal, value)) + "}"
    return f"{value!r}F" if isinstance(value, float) else str(value).lower()


def _forms(declaration: Declaration) -> list[list[Any]]:
    """With the members of shapes.h's Form."""
    axes_of = {each.name: each.axes_of for each in declaration.attributes}
    return [
        [
            tensor.name,
            form.terms,
            *((axes_of[form.source], form.source) if form.source in axes_of else (form.source, "")),
            form.named_axes,
            form.other_axes,
            [(fact, value if isinstance(value, str) else cpp_literal(value)) for fact, value in form.conditions],
        ]
        for tensor in declaration.tensors
        for form in tensor.forms
    ]


def _cann_dtypes(dtypes: Iterable[str]) -> str:
    names = ({"float32": "float", "bfloat16": "bf16"}.get(dtype, dtype) for dtype in dtypes)
    return ", ".join(f"DT_{name.upper()}" for name in names)


def _tensorflow_type(tensor: str, declaration: Declaration) -> str:
    names = ({"float32": "float", "float16": "half"}.get(dtype, dtype) for dtype in declaration.dtypes_of(tensor))
    return f"T_{tensor}: {{{', '.join(names)}}}"


def _tensorflow_attribute(attribute: Attribute) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(spell, value))}]"
        return str(value).lower() if isinstance(value, bool) else repr(value)

    kind = _ATTRIBUTE_TYPES[attribute.type]["tensorflow"]
    if attribute.type == "str" and attribute.choices:
        kind = f"{{{', '.join(map(spell, attribute.choices))}}}"
    return f"{attribute.name}: {kind}" + ("" if attribute.is_required else f" = {spell(attribute.default)}")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        cpp=cpp_literal,
        forms=_forms,
        cann_dtypes=_cann_dtypes,
        tensorflow_type=_tensorflow_type,
        tensorflow_attribute=_tensorflow_attribute,
    )
    return environment
