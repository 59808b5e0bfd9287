"""How the fake ATC reads its three kinds of input. Sources are as in fake_atc.py."""

import json

from fake_vendors import Node, Refusal, Tensor, require

# base/common/single_op_parser.cc. Stricter: only those that op info can hold.
DTYPES = {name: name for name in ("float16", "float32", "bfloat16", "int8", "uint8", "int32", "int64", "bool")}
DTYPES |= {"float": "float32", "half": "float16", "fp16": "float16"}
FORMATS = ("ND", "NCHW", "NHWC", "NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "NCDHW", "NDHWC", "NDC1HWC0")
ATTRIBUTES = {
    "bool": ("bool", bool),
    "int": ("int", int),
    "float": ("float", int | float),
    "string": ("str", str),
    "list_int": ("listInt", list),
}


def parse_single_operators(path, vendors):
    """base/common/single_op_parser.cc: one bad entry stops the whole file."""
    try:
        return [_single_operator(entry, vendors) for entry in json.loads(path.read_text())]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"E10032: cannot parse {path.name}: {error!r}") from None


def _single_operator(entry, vendors):
    require(entry.get("op"), "E10026", "the operator's type is empty")
    inputs, outputs = ([_tensor(given) for given in entry.get(key, [])] for key in ("input_desc", "output_desc"))
    require(all(outputs), "E10027", "an output cannot be left out")
    info = vendors.op_info(entry["op"])
    for kind, given in (("input", inputs), ("output", outputs)):
        # VerifyOpInputOutputSizeByIr. Here an optional input must be listed too, as UNDEFINED.
        require(len(given) >= sum(key.startswith(kind) for key in info), "E13014", f"too few {kind}s")
    attributes = {}
    for attribute in entry.get("attr", []):
        require(attribute["name"], "E10029", "an attribute has no name")
        kind, python_type = ATTRIBUTES.get(attribute["type"], (None, ()))
        require(isinstance(attribute["value"], python_type), "E10030", f"{attribute['name']} has no valid value")
        attributes[attribute["name"]] = kind
    return Node(entry["op"], inputs, outputs, attributes)


def _tensor(given):
    shape, ranges = given["shape"], given.get("shape_range", [])
    if -2 in shape:
        require(shape == [-2] and not ranges, "E13014", "an unknown rank is [-2], without ranges")
    else:
        require(len(ranges) == sum(size < 0 for size in shape), "E13014", "shape_range needs one entry for each -1")
        require(all(len(pair) == 2 for pair in ranges), "E13014", "a range has two values")
    dtype, format = given["type"].lower(), given["format"].upper()
    if dtype == "undefined" and format in ("UNDEFINED", "RESERVED"):
        return None
    require(dtype in DTYPES, "E10027", f"{dtype} is no dtype")
    for name in (format, given.get("origin_format", format).upper()):
        require(name in FORMATS, "E10027", f"{name} is no format")
    return Tensor(DTYPES[dtype], format)


def parse_onnx(path, vendors):
    """parser/parser/onnx/onnx_parser.cc. Returns the inputs' shapes, and the nodes that are not standard."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, OSError, onnx.checker.ValidationError) as error:
        raise Refusal(f"E16004: cannot read the model: {error}") from None
    graph, opsets = model.graph, {entry.domain: entry.version for entry in model.opset_import}
    require(graph.node, "E16004", "the model has no graph")
    dtypes = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)
    }
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    weights = {tensor.name for tensor in graph.initializer}
    computed = {"", *weights, *(value.name for value in graph.input), *(y for node in graph.node for y in node.output)}
    kinds = {1: "float", 2: "int|bool", 3: "str", 7: "listInt"}

    def tensor(name):
        return Tensor(onnx.helper.tensor_dtype_to_np_dtype(dtypes[name]).name if dtypes.get(name) else None)

    nodes = []
    for node in graph.node:
        require(computed.issuperset(node.input), "E19999", f"nothing computes an input of {node.name}")
        # ConstructOriType: a node is looked up as domain::version::type.
        require(node.domain or len(opsets) == 1, "E16005", f"the model has {len(opsets)} opset domains")
        require(not node.domain or node.domain in opsets, "E19999", f"the domain {node.domain} has no version")
        domain, version = (node.domain, opsets[node.domain]) if node.domain else next(iter(opsets.items()))
        require(domain in ("", "ai.onnx"), "E19010", f"no parser for {domain}::{version}::{node.op_type}")
        if not onnx.defs.has(node.op_type, version):
            vendors.check_parser(node.op_type, "onnx")
            attributes = {attribute.name: kinds.get(attribute.type, "other") for attribute in node.attribute}
            inputs = [tensor(name) if name else None for name in node.input]
            nodes.append(Node(node.op_type, inputs, list(map(tensor, node.output)), attributes))
    shapes = {
        value.name: [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
        for value in graph.input
        if value.name not in weights
    }
    return shapes, nodes


def parse_graph_def(path, vendors):
    """parser/parser/tensorflow/tensorflow_parser.cc. Importing TensorFlow is slow, so fields are read by number."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    def fields(message, *numbers):
        found = [f.data for f in UnknownFieldSet(Empty.FromString(message)) if f.field_number == numbers[0]]
        return [value for part in found for value in fields(part, *numbers[1:])] if numbers[1:] else found

    def tensors(codes):  # a list of dtypes may be packed, one byte each
        names = {1: "float32", 3: "int32", 9: "int64", 14: "bfloat16", 19: "float16"}
        return [Tensor(names.get(c, "other")) for code in codes for c in (code if isinstance(code, bytes) else [code])]

    try:
        node_defs = {fields(node, 1)[0].decode(): node for node in fields(path.read_bytes(), 1)}
    except (DecodeError, TypeError, IndexError):
        node_defs = {}
    require(node_defs, "E19005", "cannot read the GraphDef")
    kinds = {1: "listInt", 2: "str", 3: "int", 4: "float", 5: "bool"}
    shapes, nodes = {}, []
    for name, node in node_defs.items():
        op_type, sources = fields(node, 2)[0].decode(), [source.decode() for source in fields(node, 3)]
        for source in sources:
            require(source.lstrip("^").partition(":")[0] in node_defs, "E12009", f"no node gives {source}")
        values = {fields(entry, 1)[0].decode(): b"".join(fields(entry, 2)) for entry in fields(node, 5)}
        if op_type == "Placeholder":
            sizes = [sum(fields(dim, 1)) for dim in fields(values.get("shape", b""), 7, 2)]
            shapes[name] = [size if size < 2**63 else -1 for size in sizes]
        elif op_type.startswith("Fused") and not op_type.startswith("FusedBatchNorm"):
            vendors.check_parser(op_type, "tensorflow")
            info = vendors.op_info(op_type)
            inputs, outputs = (
                tensors(
                    code
                    for key, keys in sorted(info.items())
                    if key.startswith(kind)
                    for code in fields(values.get(f"T_{keys['name']}", b""), 6)
                )
                for kind in ("input", "output")
            )
            inputs += tensors(fields(values.get("T_optional", b""), 1, 6))
            count = sum(not source.startswith("^") for source in sources)
            require(count == len(inputs), "E19999", f"{name} has {count} inputs, and types for {len(inputs)}")
            attributes = {
                key: next((kind for number, kind in kinds.items() if fields(value, number)), "other")
                for key, value in values.items()
                if not key.startswith(("T_", "_"))
            }
            nodes.append(Node(op_type, inputs, outputs, attributes))
    return shapes, nodes
