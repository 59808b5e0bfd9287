"""A stand-in for the graph engine, in the place of torchair's compiled modules. All of torchair's Python is real.

It reads the serialised graph. Our nodes must match the package's prototypes, and go to fake_npu.py; of CANN's own,
a few are in fake_ge_operators.py. The compiler is taken to infer just the sizes that PyTorch knew when it traced.
"""

import functools
import os
import sys
from types import ModuleType, SimpleNamespace

compiled = []  # for each graph, the types of its nodes


def install():
    """This runs as Python starts, so it imports nothing."""
    for name in ("_torchair", "_npu_graph_executor", "_npu_utils"):
        sys.modules[f"torchair.core.{name}"] = ModuleType(f"torchair.core.{name}")
    vars(sys.modules["torchair.core._torchair"]).update(
        InitializeGraphEngine=lambda options: _note_traced_sizes(),
        FinalizeGraphEngine=lambda: None,
        GetSocName=lambda: os.environ["FAKE_NPU"],
        TorchDataType=_Anything(),
        TorchNpuGraphBase=Graph,
        check_cann_compat=lambda *_: "",  # asked only of CANN's own types
        get_registered_ir_def=_registered,
        export=_export,
    )


@functools.cache
def _note_traced_sizes():
    """torchair notes them in the graph too, but overwrites a tensor's with those of its views."""
    from torchair.ge._ge_graph import Tensor

    set_meta = Tensor.set_meta

    def set_meta_and_note(self, meta, *others):
        if hasattr(meta, "shape") and "_traced" not in self.desc.attr:
            self.desc.attr["_traced"].list.i.extend(int(str(n)) if str(n).isdecimal() else -1 for n in meta.shape)
        set_meta(self, meta, *others)

    Tensor.set_meta = set_meta_and_note


class _Anything:
    def __getattr__(self, name):
        return name


def _on_npu(function, *arguments):
    import fake_npu

    from tbe_ops.native.apart import call_apart

    return call_apart(getattr(fake_npu, function), os.environ["FAKE_NPU"], *arguments)


def _registered(op_type):
    names = _on_npu("prototype", op_type)
    return "SUCCESS" if names else "ERROR", *([(name, "") for name in part] for part in names or [[]] * 3)


def _export(serialised, options):
    graph = Graph("export")
    Graph.load(graph, serialised)
    Graph.compile(graph)


class Graph:
    def __init__(self, name):
        self._ours = {}

    def load(self, serialised, *_):
        from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

        self._nodes = {node.name: node for node in ModelDef.FromString(serialised).graph[0].op}

    def set_hint_shape(self, *_):
        pass

    def compile(self):
        for node in self._nodes.values():
            if names := _on_npu("prototype", node.type):
                inputs, outputs, attributes = names
                assert [each.name for each in node.input_desc] == inputs, f"{node.name} has other inputs"
                assert [each.name for each in node.output_desc] == outputs, f"{node.name} has other outputs"
                given = {key: _attribute(value) for key, value in node.attr.items() if not key.startswith("_")}
                assert set(given) <= set(attributes), f"{node.name} has other attributes"
                descs = [source and self._nodes[source[0]].output_desc[source[1]] for source in _sources(node)]
                self._ours[node.name] = [desc and _layout(desc) for desc in [*descs, *node.output_desc]], given
                _on_npu("check", node.type, *self._ours[node.name])
        compiled.append([node.type for node in self._nodes.values()])

    def run(self, arguments):
        import torch
        from fake_acl import host_view, to_npu

        torch.npu.synchronize()
        inputs, values = [host_view(tensor) for tensor in arguments[0]], {}

        def outputs(node):
            if node.name not in values:
                given = [source and outputs(self._nodes[source[0]])[source[1]] for source in _sources(node)]
                values[node.name] = self._evaluate(node, given, inputs)
            return values[node.name]

        (last,) = (node for node in self._nodes.values() if node.type == "NetOutput")
        return [to_npu(tensor) for tensor in outputs(last)]

    def _evaluate(self, node, given, inputs):
        from fake_ge_operators import OPERATORS

        if node.name in self._ours:
            return _run_ours(node.type, *self._ours[node.name], given)
        if node.type == "NetOutput":
            return given
        if node.type == "Data":
            return [inputs[node.attr["index"].i]]
        if node.type == "Const":
            return [_constant(node.attr["value"].t)]
        attributes = {key: _attribute(value)[1] for key, value in node.attr.items() if not key.startswith("_")}
        return [OPERATORS[node.type](SimpleNamespace(**attributes), *given)]


def _sources(node):
    """(node, output) for each input, or None for an absent one. The output -1 only orders nodes."""
    pairs = [text and text.rpartition(":")[::2] for text in node.input]
    return [(pair[0], int(pair[1])) if pair else None for pair in pairs if not pair or pair[1] != "-1"]


def _attribute(value):
    field = value.WhichOneof("value")
    if field == "list":
        return "listInt" if value.list.val_type == value.list.VT_LIST_INT else "list", list(value.list.i)
    kind = {"i": "int", "f": "float", "b": "bool", "s": "str"}.get(field, field)
    return kind, value.s.decode() if field == "s" else getattr(value, field)


def _layout(desc):
    from tbe_ops.core.binding import Layout

    shape = tuple(desc.attr["_traced"].list.i if "_traced" in desc.attr else desc.shape.dim)  # or else a constant's
    format = "NCHW" if "format_for_int" in desc.attr and len(shape) == 4 else "ND"
    return Layout(str(_dtype(desc)).removeprefix("torch."), shape, format, format)


def _dtype(desc):
    from torchair.ge._ge_graph import _ge_proto_dtype_to_ge_dtype, ge_type_to_torch_type

    return ge_type_to_torch_type(_ge_proto_dtype_to_ge_dtype(desc.dtype))


def _run_ours(op_type, layouts, attributes, given):
    from fake_acl import run_node

    from tbe_ops.core.binding import Layout
    from tbe_ops.operators.registry import operator_of
    from tbe_ops.torch.tensors import to_array, to_tensor

    arrays = [None if tensor is None else to_array(tensor.detach()).copy() for tensor in given]
    actual = [None if array is None else Layout(array.dtype.name, array.shape) for array in arrays]
    for layout, tensor in zip(layouts, actual, strict=False):
        fits = not layout or all(size in (-1, other) for size, other in zip(layout.shape, tensor.shape, strict=True))
        assert fits and (not layout or layout.dtype == tensor.dtype), f"{op_type} is built for {layout}, not {tensor}"
    outputs, _ = operator_of(op_type).infer(actual, {name: value for name, (_, value) in attributes.items()})
    return list(map(to_tensor, run_node(op_type, layouts, attributes, arrays, [each.shape for each in outputs])))


def _constant(tensor):
    import torch

    dtype, shape = _dtype(tensor.desc), list(tensor.desc.shape.dim)
    flat = torch.frombuffer(bytearray(tensor.data), dtype=dtype) if tensor.data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)
