"""Writing the body of an ONNX function in standard operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnxscript import ir

from tbe_ops.patterns import TensorType

Names = Mapping[str, str]  # the inputs by their declared names; floating ones are in float32
TensorTypes = Mapping[str, TensorType]

_AXES_AS_INPUT = {"ReduceMean": 18, "Unsqueeze": 13}  # since this opset


class Body:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[Any] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An operand that is not a name becomes a float32 or int64 constant."""
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[op_type]:
            inputs += (attributes.pop("axes"),)
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array = np.array(value, "float32" if np.asarray(value).dtype.kind == "f" else "int64")
        return self("Constant", value=onnx.numpy_helper.from_array(array))

    def rename(self, old: str, new: str) -> None:
        for names in (names for node in self.nodes for names in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]

    def cast(self, value: str, before: str, after: str) -> str:
        return value if before == after else self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(after))))
