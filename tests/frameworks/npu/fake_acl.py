"""The Python half of fake_acl.cc: launches, and PyTorch's own operators, which on a real NPU are CANN's aclnn."""

import ctypes
import functools
import json
import math
import os
import warnings
from dataclasses import replace
from typing import NamedTuple

import fake_npu
import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import torch
from fake_vendors import Refusal, require
from torch.utils._pytree import tree_map_only

from tbe_ops.core.binding import Layout
from tbe_ops.native.apart import call_apart

# acl_base_rt.h
DTYPES = {0: "float32", 1: "float16", 3: "int32", 4: "uint8", 9: "int64", 11: "float64", 12: "bool", 27: "bfloat16"}
FORMATS = {0: "NCHW", 2: "ND", 30: "NCDHW"}
UNDEFINED = -1


class Launch(NamedTuple):
    op_type: str
    layouts: list  # of the inputs and the outputs, as the compiler saw them
    attributes: dict


launches = []  # eager ones, and the nodes of graphs


def launch(text):
    op_type, inputs, outputs, attributes, is_jit_on = json.loads(text)
    try:
        layouts = [_layout(*tensor) for tensor in inputs + outputs]
        arrays = [
            layout and _array(layout, *tensor[-2:]) for layout, tensor in zip(layouts, inputs + outputs, strict=True)
        ]
        if op_type == "Cast":  # CANN's own, for `Tensor.to`
            arrays[1][...] = arrays[0]
            return ""
        if not is_jit_on:  # the fusion engine's fusion_fuzzy_build.cc
            layouts = [each and replace(each, shape=tuple(-1 if n > 1 else n for n in each.shape)) for each in layouts]
        targets = arrays[len(inputs) :]
        results = run_node(op_type, layouts, attributes, arrays[: len(inputs)], [each.shape for each in targets])
    except Refusal as refusal:
        return str(refusal)
    for target, result in zip(targets, results, strict=True):
        target[...] = result
    return ""


def run_node(op_type, layouts, attributes, arrays, shapes):
    launches.append(Launch(op_type, layouts, {name: value for name, (_, value) in attributes.items()}))
    # In another process, as it needs Apache TVM and the stand-in for `tbe`.
    return call_apart(fake_npu.run, os.environ["FAKE_NPU"], op_type, layouts, attributes, arrays, shapes)


def _layout(dtype, ori_format, format, ori_shape, shape, *_):
    if dtype == UNDEFINED and format == UNDEFINED:
        return None
    is_known = dtype in DTYPES and format in FORMATS and (format, shape) == (ori_format, ori_shape)
    require(is_known, "EZ3002", f"the stand-in has no dtype {dtype} in the format {format} from {ori_format}")
    return Layout(DTYPES[dtype], tuple(shape), FORMATS[format], FORMATS[format])


def _array(layout, address, size):
    needed = math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
    require(size >= needed, "E19999", f"a buffer of {size} bytes is too small for {layout}")
    return np.frombuffer((ctypes.c_char * needed).from_address(address), layout.dtype).reshape(layout.shape)


# These stay torch_npu's own, as do all views.
_KEPT = ("empty", "new_empty", "resize", "set_", "_to_copy", "to.", "is_", "record_stream", "_pin", "pin", "_reshape")
_library = torch.library.Library("aten", "IMPL")


def initialise(_):
    """PyTorch's operators run on the CPU, in the NPU's memory."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and not name.startswith(_KEPT) and has_kernel(qualified, "PrivateUse1"):
                packet, _, overload = name.partition(".")
                function = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
                if function and not function.is_view:  # a few of torch_npu's kernels have no schema
                    _library.impl(name, functools.partial(_on_cpu, function), "PrivateUse1")
    return ""


def _matmul_backward(upstream, left, right, wanted):
    """Only torch_npu has a kernel of it."""
    upstream, left, right = upstream.float(), left.float(), right.float()
    return (upstream @ right.mT).sum_to_size(left.shape), (left.mT @ upstream).sum_to_size(right.shape)


def host_view(tensor):
    storage = tensor.untyped_storage()
    if tensor.is_cpu or not tensor.numel():
        return tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def to_npu(tensor):
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="npu")
    host_view(copy).copy_(tensor)
    return copy


def _on_cpu(function, *arguments, **keywords):
    torch.npu.synchronize()
    originals = {}

    def moved(value, may_be_resized=False):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        view = host_view(value).clone() if may_be_resized else host_view(value)
        originals[id(view)] = value, view, may_be_resized
        return view

    def back(result):
        if id(result) not in originals:
            return to_npu(result)
        original, view, is_copy = originals[id(result)]
        if is_copy:
            host_view(original.resize_(view.shape)).copy_(view)
        return original

    outs = {each.name: moved(keywords.pop(each.name), True) for each in function._schema.arguments if each.is_out}
    arguments, keywords = tree_map_only((torch.Tensor, torch.device), moved, (arguments, keywords))
    compute = _matmul_backward if function is torch.ops.aten.matmul_backward.default else function
    return tree_map_only(torch.Tensor, back, compute(*arguments, **keywords, **outs))
