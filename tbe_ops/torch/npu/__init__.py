"""The operators on torch_npu's tensors: eagerly, and in torchair's graphs. Untested on a real NPU.

The modules here are imported when the first such tensor comes, so that they cost nothing on a CPU.
"""

import sys
from typing import Any

import torch

from tbe_ops.core.declarations import Declaration, Sizes
from tbe_ops.torch.tensors import Inputs, Values


def serves(name: str, dtypes: tuple[torch.dtype | None, ...]) -> bool:
    """Whether the operator of this name runs on this machine's NPU, on inputs of these dtypes."""
    from tbe_ops.torch.npu import chip

    return chip.serves(name, dtypes) and not torch.npu.is_current_stream_capturing()  # an NPUGraph takes only aclnn


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
serves._dynamo_marked_constant = True  # type: ignore[attr-defined]


def launch(declaration: Declaration, inputs: Inputs, values: Values, device: torch.device) -> Any:
    from tbe_ops.torch.npu import eager

    return eager.launch(declaration, inputs, values, device)


def prepare_graph(declaration: Declaration, inputs: Inputs, sizes: Sizes, device: torch.device) -> None:
    """For the fake kernel. The tracer calls that, and torchair does again just before it looks for a converter.

    So we never load torchair, which takes seconds and sets signal handlers. It can export a model on the CPU too.
    """
    has_torchair = "torchair.ge" in sys.modules  # `torchair` itself is torch_npu's placeholder until it is used
    if has_torchair or device.type == "npu":
        from tbe_ops.torch.npu import graph

        graph.fix_sizes(declaration, inputs, sizes)
        if has_torchair:
            graph.register_converter(declaration)
