"""The cases of `tbe-ops check`, written for CANN's own `msopst` and `atc --singleop`."""

import inspect
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbe_ops.backends.sim.binaries import Descriptor, cann_arguments
from tbe_ops.core import storage
from tbe_ops.core.binding import Binding
from tbe_ops.core.cases import Case
from tbe_ops.core.chips import CHIPS, Chip
from tbe_ops.core.formats import Tensor
from tbe_ops.core.storage import arrange
from tbe_ops.deploy import golden
from tbe_ops.operators.judging import input_layouts, logical, plan, with_defaults
from tbe_ops.operators.registry import Operator

_ATTRIBUTE_TYPES = {"int": "int", "float": "float", "bool": "bool", "str": "string", "listInt": "list_int"}
_ABSENT = {"format": "UNDEFINED", "type": "UNDEFINED", "shape": []}

# msopst's rule: at most this fraction of the elements may be off by more than the first figure, which is absolute for
# small values and relative for large ones. It ignores NaN, so `tbe-ops check` judges the outputs itself.
_ERROR_THRESHOLD = {"float16": [4e-3, 1e-3], "bfloat16": [3e-2, 1e-3], "float32": [1e-4, 1e-4]}


@dataclass(frozen=True)
class ChipCase:
    """A case as one chip gets it. Descriptors are the inputs' (None if absent), then the outputs'."""

    operator: Operator
    case: Case
    binding: Binding
    base_name: str
    is_dynamic: bool
    actual: Sequence[Descriptor | None]
    compiled: Sequence[Descriptor | None]  # with -1 for the sizes that a dynamic binary leaves open

    @property
    def name(self) -> str:
        return f"{self.base_name}_{'dynamic' if self.is_dynamic else 'static'}"

    @property
    def label(self) -> str:
        return self.case.label + (", dynamic" if self.is_dynamic else "")

    @property
    def dtype(self) -> str:
        return logical(self.case.arguments[self.operator.declaration.inputs[0].name]).dtype.name

    def given_inputs(self) -> dict[str, Descriptor]:
        pairs = zip(self.operator.declaration.inputs, self.actual, strict=False)
        return {tensor.name: descriptor for tensor, descriptor in pairs if descriptor}


def chip_cases(chip: Chip, names: Sequence[str] = ()) -> list[ChipCase]:
    """Each case that the chip can run, once with known shapes and once with open ones."""
    found = []
    for operator, case in plan(names, chip, forms=True):
        layouts = input_layouts(operator, case.arguments)
        binding = operator.bind_call(layouts, case.arguments)
        static, dynamic = (
            cann_arguments(operator.declaration, layouts, binding, chip, dynamic=is_dynamic)[
                : len(layouts) + len(binding.outputs)
            ]
            for is_dynamic in (False, True)
        )
        name = f"{operator.name}_{_slug(case.label)}"
        found.append(ChipCase(operator, case, binding, name, False, static, static))
        found.append(ChipCase(operator, case, binding, name, True, static, dynamic))
    return found


def cases_folder(vendor: Path, chip: Chip) -> Path:
    return vendor / "testcases" / chip.short_name.lower()


def write_cases(vendor: Path) -> None:
    """Write `testcases/`: the inputs, the references, and for each family of chips its case files and golden.py."""
    references = vendor / "testcases" / golden.REFERENCES_FOLDER
    references.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(storage.__file__, references / "storage.py")
    for chip in {chip.short_name: chip for chip in CHIPS.values()}.values():
        folder = cases_folder(vendor, chip)
        (folder.parent / "data").mkdir(parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        cases = chip_cases(chip)
        for stem in dict.fromkeys(case.operator.declaration.stem for case in cases):
            own = [case for case in cases if case.operator.declaration.stem == stem]
            write_json(folder / f"{stem}_msopst.json", [_msopst_entry(case) for case in own])
            write_json(folder / f"{stem}_singleop.json", [singleop_entry(case) for case in own])
            shutil.copyfile(
                inspect.getfile(own[0].operator.required_part("reference")), references / f"{own[0].operator.family}.py"
            )
        static = [case for case in cases if not case.is_dynamic]
        write_json(folder / golden.CASES_FILE, {case.base_name: _golden_entry(case) for case in static})
        shutil.copyfile(golden.__file__, folder / "golden.py")
        for case in static:
            for name, descriptor in case.given_inputs().items():
                _stored(case.case.arguments[name], descriptor).tofile(folder.parent / _data_file(case, name))


def write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def singleop_entry(case: ChipCase) -> dict[str, Any]:
    return _entry(case, [_describe(descriptor, "origin") for descriptor in case.compiled])


def _msopst_entry(case: ChipCase) -> dict[str, Any]:
    descriptors = [_describe(descriptor, "ori") for descriptor in case.compiled]
    for descriptor, actual in zip(descriptors, case.actual, strict=True):
        if actual and "shape_range" in descriptor:
            descriptor["typical_shape"] = actual["shape"]
    entry = _entry(case, descriptors)
    for descriptor in entry["input_desc"]:
        if descriptor["name"] in case.given_inputs():
            descriptor["value"] = f"../{_data_file(case, descriptor['name'])}"
    return {
        "case_name": case.name,
        "calc_expect_func_file": f"golden.py:{case.base_name}",
        "error_threshold": _ERROR_THRESHOLD[case.dtype],
        **entry,
    }


def _entry(case: ChipCase, descriptors: Sequence[dict[str, Any]]) -> dict[str, Any]:
    declaration = case.operator.declaration
    tensors = zip(declaration.tensors, descriptors, strict=True)
    named = [{"name": tensor.name, **descriptor} for tensor, descriptor in tensors]
    return {
        "op": declaration.op_type,
        "input_desc": named[: len(declaration.inputs)],
        "output_desc": named[len(declaration.inputs) :],
        "attr": [
            {"name": each.name, "type": _ATTRIBUTE_TYPES[each.type], "value": case.binding.attributes[each.name]}
            for each in declaration.attributes
        ],
    }


def _describe(descriptor: Descriptor | None, origin: str) -> dict[str, Any]:
    """`origin` is how the tool's keys for the logical tensor begin."""
    if descriptor is None:
        return dict(_ABSENT)
    dtype = "float" if descriptor["dtype"] == "float32" else descriptor["dtype"]
    described = {"format": descriptor["format"], "type": dtype, "shape": descriptor["shape"]}
    if descriptor["format"] != descriptor["ori_format"]:
        described |= {f"{origin}_format": descriptor["ori_format"], f"{origin}_shape": descriptor["ori_shape"]}
    if -1 in descriptor["shape"]:
        # ATC takes one range for each -1, and none for a known size.
        sizes = zip(descriptor["shape"], descriptor["range"], strict=True)
        described["shape_range"] = [[least, most or -1] for size, (least, most) in sizes if size == -1]
    return described


def _golden_entry(case: ChipCase) -> dict[str, Any]:
    arguments = with_defaults(case.operator, case.case.arguments)
    return {
        "module": case.operator.family,
        "function": case.operator.name,
        "inputs": {
            name: (logical(arguments[name]).shape, (tuple(given["ori_shape"]), given["format"], given["ori_format"]))
            for name, given in case.given_inputs().items()
        },
        "options": {name: value for name, value in arguments.items() if name not in case.given_inputs()},
        "outputs": [(layout.dtype, layout.format, layout.ori_format) for layout in case.binding.outputs],
    }


def _data_file(case: ChipCase, name: str) -> str:
    return f"data/{case.base_name}_{name}_{case.given_inputs()[name]['format']}.bin"


def _stored(value: Any, descriptor: Descriptor) -> np.ndarray:
    """A plain array, such as gamma, may have to go in the format of x."""
    if isinstance(value, Tensor):
        return value.data
    return arrange(value.reshape(descriptor["ori_shape"]), descriptor["format"], descriptor["ori_format"])


def _slug(label: str) -> str:
    """msopst makes a C++ identifier of a case's name."""
    return "_".join("".join(c if c.isascii() and c.isalnum() else " " for c in label.replace("×", "x")).split())
