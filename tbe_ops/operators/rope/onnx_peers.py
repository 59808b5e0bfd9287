"""RoPE as ONNX Runtime computes it, for the benchmark."""

import numpy as np
from onnx import NodeProto
from onnx.helper import make_node

from tbe_ops.core.workloads import NamedArrays, Workload


def graphs(case: Workload, precision: str) -> dict[str, list[NodeProto]]:
    arguments = ["x", "cos", "sin", "positions"]
    return {"RotaryEmbedding": [make_node("RotaryEmbedding", arguments, ["y"], num_heads=case.shape[2])]}


def adapted(case: Workload, inputs: NamedArrays) -> NamedArrays:
    batch, length, _, _ = case.shape
    x = inputs["x"].reshape(batch, length, -1)  # its name for BSND is [B, S, N * D]
    return {**inputs, "x": x, "positions": np.tile(np.arange(length, dtype=np.int64), (batch, 1))}
