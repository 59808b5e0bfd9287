"""Eager mode: a call is one launch through the extension in launch.cc."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import Declaration, packaged_declarations
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.deploy.toolkit import find_toolkit
from tbe_ops.native import cache, host
from tbe_ops.torch.npu import chip
from tbe_ops.torch.tensors import Inputs, Values, dtype_name

_SOURCE = Path(__file__).with_name("launch.cc")
_lock = threading.Lock()


def launch(declaration: Declaration, inputs: Inputs, values: Values, device: torch.device) -> Any:
    """Every size is known, so a norm gets its hand-tiled kernel under its own type."""
    layouts = [None if tensor is None else Layout(dtype_name(tensor.dtype), tuple(tensor.shape)) for tensor in inputs]
    node = chip.node(declaration, layouts, values)
    # Not `empty_like`, which would copy an input's strides and its storage format.
    outputs = [torch.empty(each.shape, dtype=getattr(torch, each.dtype), device=device) for each in node.outputs]
    if any(each.size for each in node.outputs):
        _extension()(declaration.op_type, inputs, outputs, node.attributes)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


@functools.cache
def _extension() -> Callable[..., None]:
    import torch_npu

    key = (_SOURCE.read_bytes(), torch.__version__, torch_npu.__version__)
    with undisturbed(), _lock:
        if not hasattr(torch.ops.tbe_ops_npu, "launch"):  # a racing thread may have loaded it
            build = functools.partial(_build, Path(torch_npu.__file__).parent)
            cache.fetch("torch_npu", key, build, lambda library: torch.ops.load_library(str(library)))
    # With JIT compilation off, as it is on a 910B, CANN makes every size unknown, even those that a kernel needs.
    # This turns it on around our types' launches only, and adds to the types that the user has listed.
    types = ",".join(each.op_type for each in packaged_declarations().values())
    torch.npu.set_option({"NPU_FUZZY_COMPILE_BLACKLIST": types})
    return torch.ops.tbe_ops_npu.launch.default


def _build(torch_npu: Path, library: Path) -> None:
    pytorch = Path(torch.__file__).parent
    third_party = torch_npu / "include/third_party"
    headers = [pytorch / "include", torch_npu / "include", third_party / "acl/inc", third_party / "hccl/inc"]
    folders = [pytorch / "lib", torch_npu / "lib", find_toolkit() / "lib64"]
    options = ["-std=c++20", "-O1", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    options += [f"-isystem{folder}" for folder in headers] + [f"-L{folder}" for folder in folders]
    # The headers' inline code calls ACL. All four are loaded already, so the library needs no path to them.
    host.link_library([_SOURCE, *options, "-lc10", "-ltorch_cpu", "-ltorch_npu", "-lascendcl"], library, "C++")
