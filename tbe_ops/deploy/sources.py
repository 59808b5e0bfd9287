"""The C++ and the build scripts: files of native/ as they are, and files of templates/ filled from op_info/."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tbe_ops._version import __version__
from tbe_ops.core.op_schema import AttributeSchema, TensorSchema
from tbe_ops.deploy.host_rules import load_rules

ONNX_OPSETS = range(11, 24)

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
    native = _FOLDER / "native" / name
    if native.exists():
        return native.read_text(encoding="utf-8")
    template = _environment().get_template(f"{name}.j2")
    return template.render(rules=load_rules(), version=__version__, opsets=ONNX_OPSETS, types=_ATTRIBUTE_TYPES)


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


def _cann_dtypes(tensor: TensorSchema) -> str:
    names = ({"float32": "float", "bfloat16": "bf16"}.get(dtype, dtype) for dtype in dict.fromkeys(tensor.dtypes))
    return ", ".join(f"DT_{name.upper()}" for name in names)


def _tensorflow_type(tensor: TensorSchema) -> str:
    names = ({"float32": "float", "float16": "half"}.get(dtype, dtype) for dtype in dict.fromkeys(tensor.dtypes))
    return f"T_{tensor.name}: {{{', '.join(names)}}}"


def _tensorflow_attribute(attribute: AttributeSchema) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(spell, value))}]"
        return str(value).lower() if isinstance(value, bool) else repr(value)

    kind = _ATTRIBUTE_TYPES[attribute.type]["tensorflow"]
    if attribute.type == "str" and attribute.choices:
        kind = f"{{{', '.join(map(spell, attribute.choices))}}}"
    return f"{attribute.name}: {kind}" + ("" if attribute.default is None else f" = {spell(attribute.default)}")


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
        cann_dtypes=_cann_dtypes,
        tensorflow_type=_tensorflow_type,
        tensorflow_attribute=_tensorflow_attribute,
    )
    return environment
