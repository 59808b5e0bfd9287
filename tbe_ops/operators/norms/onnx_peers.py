"""Each norm as ONNX Runtime computes it, for the benchmark."""

from onnx import NodeProto
from onnx.helper import make_node

from tbe_ops.core.workloads import Workload
from tbe_ops.operators.norms.benchmark import EPSILON


def graphs(case: Workload, precision: str) -> dict[str, list[NodeProto]]:
    if case.operator.endswith("layer_norm"):
        norm, skip_norm, weights = "LayerNormalization", "SkipLayerNormalization", ["gamma", "beta"]
    else:
        norm, skip_norm, weights = "RMSNormalization", "SkipSimplifiedLayerNormalization", ["gamma"]
    if not case.operator.startswith("add_"):
        return {norm: [make_node(norm, ["x", *weights], ["y"], epsilon=EPSILON)]}
    fused = make_node(
        skip_norm, ["x", "residual", *weights], ["y", "", "", "sum"], domain="com.microsoft", epsilon=EPSILON
    )
    apart = [make_node("Add", ["x", "residual"], ["sum"]), make_node(norm, ["sum", *weights], ["y"], epsilon=EPSILON)]
    return {skip_norm: [fused], f"Add, {norm}": apart}
