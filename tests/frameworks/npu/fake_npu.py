"""CANN's compiler and an NPU, for one node: the vendor package's op info and Python, and then the simulator.

The rules are those of the graph engine's nn_engine/optimizer, by file. Stricter than CANN: no cast is inserted.
"""

import functools
import importlib
import json
import re
import sys
from dataclasses import replace

import numpy as np
from fake_vendors import Node, Tensor, Vendors, require

from tbe_ops.backends.sim.binaries import Launchable, describe
from tbe_ops.backends.sim.launch import run_program
from tbe_ops.core.formats import to_format
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.tbe.tik.program import TikProgram

_vendors = functools.cache(Vendors)
_kernels = {}


def prototype(soc, op_type):
    """The names of the inputs, the outputs and the attributes that the package registers, or None."""
    vendor = _vendors(soc).defining(op_type)
    source = (vendor / "src/op_proto.cc").read_text() if vendor else ""
    found = re.search(rf"REG_OP\({op_type}\)(.*?)OP_END_FACTORY_REG", source, re.DOTALL)
    return found and [re.findall(rf"{kind}\((\w+),", found[1]) for kind in ("INPUT", "OUTPUT", "ATTR")]


def run(soc, op_type, layouts, attributes, arrays, shapes):
    """`layouts` are those of the inputs and the outputs, with -1 where the compiler is not told a size.

    `attributes` has a type and a value by name. `arrays` are the inputs, and `shapes` those of the outputs.
    """
    program, stored = _built(soc, op_type, layouts, attributes)
    inputs = [
        to_format(array, "FRACTAL_NZ").data if layout.format == "FRACTAL_NZ" else array  # a TransData node
        for array, layout in zip(arrays, stored, strict=False)
        if layout
    ]
    results = [
        np.full(shape, np.nan, layout.dtype) for shape, layout in zip(shapes, stored[len(arrays) :], strict=True)
    ]
    if not isinstance(program, TikProgram):
        from tbe_ops.backends.sim.arguments import match  # these import TVM
        from tbe_ops.backends.sim.graphs import run_graph

        run_graph(match(program, inputs, storage_checked=True), results)
        return results
    flowtable = None
    if tiling := program.compile_info.get("tiling"):
        given = iter(inputs)
        with emulate(soc):
            host_tiling = load_impl("idioms.program").HostTiling(tiling["sizes"], tiling["table"])
        flowtable = host_tiling.flowtable([next(given).shape if each else () for each in stored[: len(arrays)]])
    run_program(Launchable(program, flowtable, []), inputs, results)
    return results


def check(soc, op_type, layouts, attributes):
    """Build it, and return the layouts in the formats that the kernel takes."""
    return _built(soc, op_type, layouts, attributes)[1]


def _built(soc, op_type, layouts, attributes):
    key = repr((soc, op_type, layouts, attributes))
    if key not in _kernels:
        _kernels[key] = _build(soc, op_type, layouts, attributes)
    return _kernels[key]


def _build(soc, op_type, layouts, attributes):
    info = _vendors(soc).op_info(op_type)
    groups = [f"{kind}{index}" for kind in ("input", "output") for index in range(8) if f"{kind}{index}" in info]
    count = sum(group.startswith("input") for group in groups)
    require(len(layouts) == len(groups), "EZ3002", f"{op_type} has {len(groups)} tensors, not {len(layouts)}")
    tensors = [layout and Tensor(layout.dtype) for layout in layouts]
    kinds = {name: kind for name, (kind, _) in attributes.items()}
    _vendors(soc).select_kernel(Node(op_type, tensors[:count], tensors[count:], kinds))
    values = [_value(info, name, attributes) for name in info["attr"]["list"].split(",")]

    def arguments(layouts):
        return [*(layout and describe(layout) for layout in layouts), *values]

    with emulate(soc) as emulation:
        from tbe.common import platform
        from tbe.common.context.op_context import OpContext

        if emulation.chip.cube_vector_split and "AiCore" not in info.get("coreType", {}).get("value", ""):
            platform.set_current_compile_soc_info(soc, "VectorCore")
        module = _packaged(_vendors(soc).defining(op_type), info["opFile"]["value"])
        is_supported, reason = module.check_supported(*arguments(layouts))
        require(is_supported, "EZ3003", f"check_supported of {op_type} refuses: {reason}")
        offered = json.loads(module.op_select_format(*arguments(layouts))) if "dynamicFormat" in info else info
        layouts = _stored(layouts, [offered[group] for group in groups], is_heavy="heavyOp" in info)
        with OpContext("dynamic" if any(layout and -1 in layout.shape for layout in layouts) else "static"):
            getattr(module, info["opInterface"]["value"])(*arguments(layouts), "kernel")
    return emulation.kernels["kernel"], layouts


def _value(info, name, attributes):
    """sub_ops_store.cc. Stricter: no default is filled in."""
    require(name in attributes, "EZ3002", f"the attribute {name} is missing")
    value, allowed = attributes[name][1], info[f"attr_{name}"]["value"]
    require(allowed == "all" or value in allowed.split(","), "EZ3002", f"{name} is {value}, and not one of {allowed}")
    return value


def _packaged(vendor, stem):
    if str(folder := vendor / "op_impl/ai_core/tbe") not in sys.path:
        sys.path.append(str(folder))
    return importlib.import_module(f"{vendor.name}_impl.dynamic.{stem}")


def _stored(layouts, groups, is_heavy):
    """op_format_matcher.cc: ND in op info matches any original format, and a heavy operator prefers FRACTAL_NZ."""
    columns = [zip(group["dtype"].split(","), group["format"].split(","), strict=True) for group in groups]
    wanted = ["ND", "FRACTAL_NZ"] if is_heavy else ["ND"]
    fitting = [
        [format for _, format in row]
        for row in zip(*columns, strict=True)
        if all(
            not layout or (dtype == layout.dtype and format in (layout.ori_format, *wanted))
            for layout, (dtype, format) in zip(layouts, row, strict=True)
        )
    ]
    require(fitting, "EZ3002", f"no kernel has these dtypes and formats: {layouts}")
    formats = max(fitting, key=lambda formats: formats.count("FRACTAL_NZ"))
    return [
        layout and (layout if format == "ND" else replace(layout, format=format))
        for layout, format in zip(layouts, formats, strict=True)
    ]
