"""The activations and their products as ONNX Runtime computes them, for the benchmark."""

from onnx import NodeProto
from onnx.helper import make_node

from tbe_ops.core.workloads import Workload


def graphs(case: Workload, precision: str) -> dict[str, list[NodeProto]]:
    if precision == "bf16":
        return {}  # FastGelu, QuickGelu and Gemm have no bf16 kernels
    if case.operator != "gelu_matmul":
        return _gated(case)
    gelu = make_node("Gelu", ["x"], ["activated"], approximate="tanh")
    fast_gelu = make_node("FastGelu", ["x"], ["activated"], domain="com.microsoft")
    gemm = make_node("Gemm", ["activated", "w", "bias"], ["y"], transB=int(case.transpose_w))
    return {"Gelu, Gemm": [gelu, gemm], "FastGelu, Gemm": [fast_gelu, gemm]}


def _gated(case: Workload) -> dict[str, list[NodeProto]]:
    """QuickGelu with an alpha of 1 is SiLU. The optimiser makes that very node of Sigmoid and Mul."""
    nodes = [
        make_node("QuickGelu", ["gate"], ["activated"], domain="com.microsoft", alpha=1.0),
        make_node("Mul", ["activated", "up"], ["gated" if case.is_product else "y"]),
    ]
    if not case.is_product:
        return {"QuickGelu, Mul": nodes}
    return {"QuickGelu, Mul, Gemm": [*nodes, make_node("Gemm", ["gated", "w"], ["y"], transB=int(case.transpose_w))]}
