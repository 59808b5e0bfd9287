"""GELU+MatMul as ONNX Runtime computes it, for the benchmark."""

from onnx import NodeProto
from onnx.helper import make_node

from tbe_ops.core.workloads import Workload


def graphs(case: Workload, precision: str) -> dict[str, list[NodeProto]]:
    if precision == "bf16":
        return {}  # FastGelu and Gemm have no bf16 kernels
    gelu = make_node("Gelu", ["x"], ["activated"], approximate="tanh")
    fast_gelu = make_node("FastGelu", ["x"], ["activated"], domain="com.microsoft")
    gemm = make_node("Gemm", ["activated", "w", "bias"], ["y"], transB=int(case.transpose_w))
    return {"Gelu, Gemm": [gelu, gemm], "FastGelu, Gemm": [fast_gelu, gemm]}
