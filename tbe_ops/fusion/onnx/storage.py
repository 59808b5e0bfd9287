"""Reading and writing ONNX files, without ever holding the weights more than twice."""

import filecmp
import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnxscript import ir

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import keep_permissions, replacing, writing

OPSETS = range(11, 30)  # those for which the vendor package registers a parser

_MOST_DENSE_BYTES = 1 << 30  # of all sparse tensors; a model's file holds 2 GiB
_CHUNK = 1 << 24
_PAGE = 4096  # ONNX recommends aligned offsets, so that runtimes can map the data


def parse(path: Path) -> Any:
    """The ModelProto, with its sparse tensors made dense. External data is checked but stays on disk."""
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise damaged(path, error) from None
    if not proto.opset_import or not proto.graph.output:
        raise damaged(path, "it has no outputs or no opset")
    if proto.training_info:
        raise ArgumentError(f"{path} has training information, which fusing would lose")
    _make_dense(proto, path)
    for tensor in _tensors(proto):
        _check_data(tensor, path)
    return proto


def deserialize(proto: Any) -> ir.Model:
    """ONNX's IR has no maps, such as a classifier's output. Their types are put aside until the model is saved."""
    maps = {}
    for value in _annotations(proto):
        if _holds_map(value.type):
            maps[value.name] = value.type.SerializeToString()
            value.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    model.meta["maps"] = maps
    return model


def restore_maps(proto: Any, model: ir.Model) -> None:
    for value in _annotations(proto):
        if value.name in model.meta["maps"]:
            value.type.ParseFromString(model.meta["maps"][value.name])


def _annotations(proto: Any) -> Iterator[Any]:
    for graph in graphs_in(proto):
        yield from graph.value_info
        yield from (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()


def _holds_map(kind: Any) -> bool:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return field == "map_type"


def damaged(path: Path, cause: str | BaseException) -> ArgumentError:
    while isinstance(cause, BaseException) and cause.__cause__:
        cause = cause.__cause__
    return ArgumentError(f"{path} is damaged or is not an ONNX model: {cause}")


def _check_data(tensor: Any, path: Path) -> None:
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _extent(tensor, path)
        elif tensor.HasField("raw_data") and len(tensor.raw_data) != _byte_count(tensor):
            raise damaged(path, f"the data of tensor {tensor.name!r} does not fit its shape")
        elif tensor.data_type != onnx.TensorProto.STRING and not tensor.HasField("raw_data"):
            onnx.numpy_helper.to_array(tensor)
    except ArgumentError:
        raise
    except (TypeError, ValueError, KeyError) as error:  # of its type, its offset or its count of numbers
        raise damaged(path, f"tensor {tensor.name!r} cannot be read: {error}") from None


def _make_dense(proto: Any, path: Path) -> None:
    """A sparse initializer or constant stands for a dense tensor, and ONNX's IR holds only those."""
    room = _MOST_DENSE_BYTES

    def dense(sparse: Any) -> Any:
        nonlocal room
        for part in (sparse.values, sparse.indices):
            _check_data(part, path)
        values, indices = (ir.serde.deserialize_tensor(p, path.parent).numpy() for p in (sparse.values, sparse.indices))
        if (room := room - math.prod(sparse.dims) * values.itemsize) < 0:
            raise ArgumentError(f"{path}: its sparse tensors take more than the limit of 1 GiB once they are dense")
        try:
            array = np.zeros(tuple(sparse.dims), values.dtype)
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        except (IndexError, ValueError) as error:
            raise damaged(path, f"sparse tensor {sparse.values.name!r} cannot be read: {error}") from None
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for graph in graphs_in(proto):
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(map(dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("sparse_tensor") and node.op_type == "Constant":
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))
                elif attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
                    raise ArgumentError(f"{path}: its {node.op_type} node has a sparse attribute, which would be lost")


class DiscardedError(Exception):
    """Raise it inside `saving` to keep the earlier output."""


@contextmanager
def saving(model: ir.Model, original: Path, output: Path) -> Iterator[Path]:
    """Yield a complete draft, which becomes `output` if the block succeeds. This takes the weights out of `model`."""
    weights = []
    for name, value in list(model.graph.initializers.items()):
        if isinstance(value.const_value, ir.serde.TensorProtoTensor):
            value.const_value.name = name
            weights.append(value.const_value.raw)
            del model.graph.initializers[name]
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:  # protobuf reads names that are not UTF-8, and refuses to write them
        raise damaged(original, error) from error
    restore_maps(proto, model)
    new_data = _copy_external_data(proto, original, output)
    try:
        with replacing(output) as draft:
            _write(proto, weights, draft)
            yield draft
    except BaseException:
        if new_data:
            new_data.unlink()
        raise


def _write(proto: Any, weights: list[Any], path: Path) -> None:
    """One weight at a time: serialising the whole model would copy them all twice more."""
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    prefixes = [_weight_prefix(weight) for weight in weights]
    length = len(graph) + sum(map(len, prefixes)) + sum(len(weight.raw_data) for weight in weights)
    with path.open("wb") as file:
        file.writelines([proto.SerializeToString(), _field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, length), graph])
        for prefix, weight in zip(prefixes, weights, strict=True):
            file.writelines([prefix, weight.raw_data])


def _weight_prefix(weight: Any) -> bytes:
    """An initializer's encoding, up to where its raw data starts."""
    fields = {field.name: value for field, value in weight.ListFields()}
    data = fields.pop("raw_data", b"")
    rest = onnx.TensorProto(**fields).SerializeToString()
    if weight.HasField("raw_data"):
        rest += _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, len(data))
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(rest) + len(data)) + rest


def _field_header(number: int, length: int) -> bytes:
    """Protobuf's tag and varint length for a nested message."""
    header = [number << 3 | 2]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def _copy_external_data(proto: Any, original: Path, output: Path) -> Path | None:
    """Point the model at one data file beside `output`, and return that if it is new. No file is overwritten."""
    tensors = [tensor for tensor in _tensors(proto) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    if not tensors:
        return None
    draft = output.with_name(f".{os.urandom(6).hex()}.data")
    digest, extents = hashlib.sha256(), []
    try:
        with writing(output, draft), draft.open("wb") as copy:
            keep_permissions(output, draft)  # a private model's weights are private too
            for tensor in tensors:
                path, offset, length = _extent(tensor, original)
                if path == output.resolve():
                    raise ArgumentError(f"{output} holds the weights of {original}; name another output")
                copy.write(bytes(-copy.tell() % _PAGE))
                extents.append((copy.tell(), length))
                with path.open("rb") as file:
                    file.seek(offset)
                    for done in range(0, length, _CHUNK):
                        chunk = file.read(min(_CHUNK, length - done))
                        digest.update(chunk)
                        copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
        for suffix in ("data", f"{digest.hexdigest()[:12]}.data", draft.name[1:]):
            data = output.with_name(f"{output.name}.{suffix}")
            if is_new := not os.path.lexists(data):
                draft.replace(data)
            if is_new or (data.is_file() and not data.is_symlink() and filecmp.cmp(draft, data, shallow=False)):
                break
    finally:
        draft.unlink(missing_ok=True)
    for tensor, (offset, length) in zip(tensors, extents, strict=True):
        del tensor.external_data[:]
        for key, value in (("location", data.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    return data if is_new else None


def _extent(tensor: Any, model: Path) -> tuple[Path, int, int]:
    """The file, offset and length of an external tensor."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = entries.get("location", ""), model.parent.resolve()
    path = (folder / location).resolve()
    if Path(location).is_absolute() or not path.is_relative_to(folder):
        raise ArgumentError(
            f"{model}: its external data {location!r} is outside the model's folder; "
            "copy the model and its data, not links to them, into one folder"
        )
    if not path.is_file():
        raise ArgumentError(f"{model}: its external data file {location!r} is missing")
    offset, length = int(entries.get("offset", 0)), _byte_count(tensor)
    if int(entries.get("length", length)) != length or not 0 <= offset <= path.stat().st_size - length:
        raise ArgumentError(f"{model}: its external data file {location!r} does not hold all of {tensor.name!r}")
    return path, offset, length


def _byte_count(tensor: Any) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def graphs_in(proto: Any) -> Iterator[Any]:
    """Every graph and function in a model or a function, at any depth."""
    pending = [proto.graph, *proto.functions] if isinstance(proto, onnx.ModelProto) else [proto]
    while pending:
        yield (graph := pending.pop())
        for attribute in _attributes(graph):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _attributes(graph: Any) -> Iterator[Any]:
    yield from getattr(graph, "attribute_proto", ())  # a function's defaults
    yield from (attribute for node in graph.node for attribute in node.attribute)


def _tensors(model: Any) -> Iterator[Any]:
    for graph in graphs_in(model):
        yield from getattr(graph, "initializer", ())
        for attribute in _attributes(graph):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
