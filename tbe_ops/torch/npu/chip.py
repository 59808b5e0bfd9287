"""This process's NPU, and which calls it serves."""

import functools
import warnings
from collections.abc import Sequence

import torch

from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import CHIPS
from tbe_ops.core.declarations import Declaration, packaged_declarations
from tbe_ops.core.errors import TORCH_CONVERSION, ArgumentError, ToolchainError, in_call_of
from tbe_ops.deploy.install import check_installed
from tbe_ops.deploy.npu_nodes import Node, check_served, node_for
from tbe_ops.deploy.op_info import chip_entries
from tbe_ops.torch.tensors import Values, dtype_name


@functools.cache
def soc() -> str:
    """All the NPUs of a machine are of one kind."""
    return torch.npu.get_device_name()


def node(declaration: Declaration, inputs: Sequence[Layout | None], values: Values) -> Node:
    """The node for a call with these attributes. What the chip or its CANN does not serve is an error."""
    try:
        found = node_for(declaration.op_type, tuple(inputs), values, soc())
    except ArgumentError as error:
        raise in_call_of(declaration.name, error, TORCH_CONVERSION) from None
    _require_package()
    return found


@functools.cache
def serves(name: str, dtypes: tuple[torch.dtype | None, ...]) -> bool:
    """Warns if only the vendor package is missing."""
    try:
        check_served(packaged_declarations()[name], [dtype and dtype_name(dtype) for dtype in dtypes], soc())
        _require_package()
    except ArgumentError:
        return False
    except ToolchainError as error:
        warnings.warn(f"tbe-ops leaves the layers on the NPU to PyTorch, as {error}", RuntimeWarning, stacklevel=1)
        return False
    return True


@functools.cache
def _require_package() -> None:
    """Without the vendor package, CANN would fail in another thread, and only say that it knows no such type."""
    for warning in check_installed(CHIPS[soc()], list(chip_entries(CHIPS[soc()]))):
        warnings.warn(warning, RuntimeWarning, stacklevel=1)
