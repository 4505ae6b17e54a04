"""Reads an ONNX file, and refuses one that is damaged. External weights stay on disk."""

import heapq
import math
import os
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from treefold._errors import UserError, summary
from treefold.layout import _protos


class Damaged(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model is damaged: {cause}")


@dataclass(frozen=True)
class Extent:
    """Where an external tensor's bytes lie."""

    path: Path
    offset: int
    length: int


@dataclass(frozen=True)
class Model:
    proto: ModelProto
    folder: Path  # of the external weights

    def extent(self, tensor: TensorProto) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(os.path.normpath(entries.get("location", "")))
        if location.is_absolute() or ".." in location.parts:
            raise Damaged(f"the weights of '{tensor.name}' lie outside its folder, in {location}")
        path = self.folder / location
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise UserError(
                f"{path}, with the weights of '{tensor.name}', is missing or unreadable"
            )
        size = path.stat().st_size
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", _byte_count(tensor) or size - offset))
        except ValueError as error:
            raise Damaged(f"'{tensor.name}' has no valid place in {path}") from error
        if not 0 <= offset <= offset + length <= size:
            raise Damaged(f"{path} ends before the weights of '{tensor.name}' do")
        return Extent(path, offset, length)

    def bytes_of(self, tensor: TensorProto) -> NDArray[np.uint8]:
        if is_external(tensor):
            extent = self.extent(tensor)
            return np.fromfile(extent.path, np.uint8, extent.length, offset=extent.offset)
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, np.uint8)
        return numpy_helper.to_array(tensor).reshape(-1).view(np.uint8)

    def files(self) -> set[Path]:
        return {self.extent(t).path for t in _protos.all_tensors(self.proto) if is_external(t)}


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def element_bytes(data_type: int) -> int:
    """0 for strings, and for types that pack several elements in a byte."""
    name = TensorProto.DataType.Name(data_type) if data_type in _TYPES else "UNDEFINED"
    if name in ("UNDEFINED", "STRING") or name.endswith(("INT4", "INT2")):
        return 0
    if name.startswith(("FLOAT4", "FLOAT6E")):
        return 0
    return int(helper.tensor_dtype_to_np_dtype(data_type).itemsize)


_TYPES = frozenset(TensorProto.DataType.values())


def format_of(path: Path) -> str:
    return (
        onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        or "protobuf"
    )


def load(path: Path) -> Model:
    """The nodes come back in an order in which they can run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the text format is experimental
            proto = onnx.load(path, format_of(path), load_external_data=False)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except MemoryError:
        raise
    except Exception as error:  # each format's parser has errors of its own
        raise UserError(f"{path} is not an ONNX model, or is damaged: {summary(error)}") from error
    if not (proto.ir_version and proto.opset_import and proto.graph.output):
        raise UserError(f"{path} is not an ONNX model, or is cut short")
    return validated(proto, path.parent)


def validated(proto: ModelProto, folder: Path) -> Model:
    model = Model(proto, folder)
    _check_text(proto.graph)
    for tensor in _protos.all_tensors(proto):
        _check_tensor(model, tensor)
    _sort(proto.graph, is_outermost=True)
    return model


def _byte_count(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * element_bytes(tensor.data_type)


def _check_text(graph: GraphProto) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for scope in _protos.all_graphs(graph):
        values = (*scope.input, *scope.output, *scope.value_info)
        texts = [*_protos.given(scope), *(value.name for value in values)]
        texts += (dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)
        for node in scope.node:
            texts += (node.name, node.op_type, node.domain, *node.input, *node.output)
            texts += (attribute.name for attribute in node.attribute)
        if not all(isinstance(text, str) for text in texts):
            raise Damaged("a name is not text")


def _check_tensor(model: Model, tensor: TensorProto) -> None:
    if min(tensor.dims, default=0) < 0 or not tensor.data_type:
        raise Damaged(f"'{tensor.name}' has no valid type and shape")
    if not element_bytes(tensor.data_type):
        return
    try:
        length = model.extent(tensor).length if is_external(tensor) else model.bytes_of(tensor).size
    except ValueError:
        length = -1
    if length != _byte_count(tensor):
        raise Damaged(f"the data of '{tensor.name}' do not fit its shape {list(tensor.dims)}")


def _sort(graph: GraphProto, is_outermost: bool) -> None:
    """Runtimes accept nodes in any order. One that is already right is kept."""
    for node in graph.node:
        for inner in _protos.subgraphs(node):
            _sort(inner, is_outermost=False)
    given = _protos.given(graph).union(() if is_outermost else _protos.free_names(graph))
    written: set[str] = set()
    for node in graph.node:
        for name in filter(None, node.output):
            if name in given or name in written:
                raise Damaged(f"'{name}' is written twice")
            written.add(name)
    for value in graph.output:
        if value.name not in given and value.name not in written:
            raise Damaged(f"nothing writes the output '{value.name}'")

    readers = defaultdict(list)
    waits = []
    for index, node in enumerate(graph.node):
        needs = set(_protos.reads(node)) - given
        for name in needs:
            if name not in written:
                raise Damaged(f"{_protos.describe(node)} reads '{name}', which nothing writes")
            readers[name].append(index)
        waits.append(len(needs))
    ready = [index for index, count in enumerate(waits) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in (r for name in graph.node[order[-1]].output for r in readers[name]):
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(waits):
        raise Damaged("its nodes form a cycle")
    if order != sorted(order):
        nodes = [graph.node[index] for index in order]
        graph.ClearField("node")
        graph.node.extend(nodes)
