"""Infers every tensor's type and shape, node by node, keeping track of symbolic sizes."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from treefold._errors import summary
from treefold.layout import _control, _protos, _shape_rules, _sizes, _values
from treefold.layout._control import Typed
from treefold.layout._model import Damaged, Model, element_bytes
from treefold.layout._shape_rules import Partial
from treefold.layout._sizes import Product, Size
from treefold.layout._values import Call, Value

_MAX_OPERAND = 4096  # elements of a constant on which a shape may depend, such as Split's sizes
_WITHOUT_INFERENCE = ("GroupNormalization", "MeanVarianceNormalization")  # both keep the shape


class Shapes:
    """Of one graph or subgraph. Each symbol is the size of an axis of the first tensor that has it.

    Only the model's inputs are as declared. Any other declared size may be left over from the
    example that the model was exported with.
    """

    def __init__(
        self,
        model: Model,
        graph: GraphProto | None = None,
        outer: "Shapes | None" = None,
        given: Mapping[str, Typed] | None = None,
        forced: Mapping[str, Size] | None = None,
    ) -> None:
        """`given` replaces what the graph declares of its inputs, and `forced` some symbols."""
        self.graph = graph = model.proto.graph if graph is None else graph
        self.types: dict[str, TypeProto] = {}
        self.shapes: dict[str, list[Size]] = {}
        self.constants: dict[str, TensorProto] = {}  # stored, or computed from fixed sizes
        self.symbols: dict[str, int] = {}
        self.claimed: dict[str, Size] = {}  # what the file says of a symbol, rightly or not
        self.captured = [] if outer is None else _protos.free_names(graph)
        self.inner: dict[int, list[Shapes]] = {}  # by the index of the node with these subgraphs
        self.doubts: dict[int, str] = {}  # why ONNX's inference refuses a node
        self.is_disputed = False  # whether ONNX infers a size that the runtime does not compute
        self.forced = dict(forced or {})  # what a later node shows a symbol to be
        self._replaced = forced or {}
        self._model = model
        self._prefix: str = "" if outer is None else outer._prefix + "/"  # names may be shadowed
        self._opsets = _protos.opsets(model.proto)
        self._values: dict[str, Value] = {}
        self._spelled: dict[str, Size] = {}
        self._declared = {value.name: value.type for value in (*graph.output, *graph.value_info)}
        self._outputs = {value.name for value in graph.output}

        stored = {tensor.name for tensor in graph.initializer}
        # From version 4 on, an initializer that is also an input is a default, not a constant.
        inputs = [v for v in graph.input if model.proto.ir_version >= 4 or v.name not in stored]
        for value in inputs:
            declared = value.type, _sizes_of(value.type, self._parse)
            self._record(value.name, *(given or {}).get(value.name, declared))
        for name in self.captured:
            self._capture(cast(Shapes, outer), name)
        for tensor in graph.initializer:
            if tensor.name not in self.types:
                self._record_constant(tensor.name, tensor)
        for index, node in enumerate(graph.node):
            self._infer(index, node)

    def typed(self, name: str) -> Typed:
        return _protos.without_shape(self.types.get(name, TypeProto())), self.shapes.get(name)

    def number(self, name: str) -> int | None:
        """The value of a tensor that is known to hold one whole number."""
        value = self._values.get(name)
        is_one = value is not None and value.size == 1 and value.dtype.kind == "i"
        return int(value.item()) if value is not None and is_one else None

    def _capture(self, outer: "Shapes", name: str) -> None:
        self._record(name, *outer.typed(name))
        if name in outer.constants:
            self.constants[name] = outer.constants[name]
        if name in outer._values:
            self._values[name] = outer._values[name]

    def _infer(self, index: int, node: NodeProto) -> None:
        known = node.domain in _protos.OWN_DOMAINS
        if known and node.op_type == "Constant" and len(node.output) == 1:
            tensor = _constant_of(node)
            if tensor is not None and node.output[0] not in self._outputs:
                self._record_constant(node.output[0], tensor)
                return
        if any(_protos.subgraphs(node)):
            self._infer_control(index, node)
            return
        inferred = self._ask_onnx(index, node)
        call = Call(
            node,
            [self.shapes.get(name) for name in node.input],
            [self._values.get(name) for name in node.input],
        )
        for name in filter(None, node.output):
            if name not in inferred:
                self._record_declared(name)
                continue
            own = _shape_rules.output_shape(call) if known else None
            theirs = _sizes_of(inferred[name], self._spelled.get)
            pairs = zip(own or [], theirs or [], strict=False)
            self.is_disputed |= any(isinstance(b, int) and a not in (b, None) for a, b in pairs)
            self._record(name, inferred[name], _merge([s for s in (own, theirs) if s is not None]))
        for pair in _shape_rules.forced_sizes(call) if known else ():
            self._note_equal(*pair)
        if known and len(node.output) == 1 and node.output[0] in inferred:
            self._evaluate(call, node.output[0])

    def _note_equal(self, a: Size, b: Size) -> None:
        """The younger symbol gives way. One that no tensor has yet counts as the oldest."""
        old, young = sorted(
            (a, b),
            key=lambda s: max((self.symbols.get(n, -1) for n in _sizes.parts(s)[1]), default=-1),
        )
        factor, symbols = _sizes.parts(young)
        if factor == len(symbols) == 1 and symbols[0] not in _sizes.parts(old)[1]:
            self.forced.setdefault(symbols[0], old)

    def _infer_control(self, index: int, node: NodeProto) -> None:
        def enter(graph: GraphProto, given: Mapping[str, Typed]) -> Shapes:
            return Shapes(self._model, graph, self, given)

        scopes, results = _control.infer(node, self, enter, self._opsets.get("", 0))
        self.inner[index] = scopes
        self.is_disputed |= any(scope.is_disputed for scope in scopes)
        for slot, name in enumerate(node.output):
            found, sizes = results[slot] if slot < len(results) else (TypeProto(), None)
            if found.WhichOneof("value"):
                self._record(name, found, sizes and [self.own(size) for size in sizes])
            elif name:
                self._record_declared(name)

    def own(self, size: Size | None) -> Size | None:
        """A subgraph's size, if it means something outside."""
        return self._spelled.get(str(size)) if isinstance(size, Product) else size

    def _record_declared(self, name: str) -> None:
        """For a tensor that cannot be inferred. Its type and rank are taken, but no size."""
        declared = self._declared.get(name, TypeProto())
        sizes = _sizes_of(declared, self._parse)
        self._record(name, _protos.without_shape(declared), sizes and [None] * len(sizes))
        for size, claim in zip(self.shapes.get(name, []), sizes or [], strict=False):
            if claim is not None:
                self.claimed[str(size)] = claim

    def _ask_onnx(self, index: int, node: NodeProto) -> Mapping[str, TypeProto]:
        schema = _protos.schema(node, self._opsets)
        reads = _protos.reads(node)
        if schema is None or not all(name in self.types for name in reads):
            return {}
        if node.op_type in _WITHOUT_INFERENCE and reads:
            return dict.fromkeys(node.output, self.types[reads[0]])
        data = {
            name: numpy_helper.from_array(self._values[name], name)
            for name in node.input
            if name in self._values and self._values[name].dtype != object
        }
        if node.op_type == "Pad" and len(node.input) > 3 and node.input[3] in data:
            axes = node.input[3]  # they may be int32, which the inference cannot read
            data[axes] = numpy_helper.from_array(self._values[axes].astype(np.int64), axes)
        types = {name: self.types[name] for name in reads}
        if node.op_type == "STFT" and reads and len(self.shapes.get(reads[0], [])) == 2:
            # Runtimes take a real signal without its last axis, and speech models have it so.
            types[reads[0]] = copy.deepcopy(types[reads[0]])
            types[reads[0]].tensor_type.shape.dim.add(dim_value=1)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema,
                node,
                types,
                data,
                opset_imports=list(self._model.proto.opset_import),
                ir_version=self._model.proto.ir_version,
            )
        except Exception as error:  # C++ exceptions arrive as half a dozen types
            self.doubts[index] = summary(error)
            return {}
        return {name: found for name, found in inferred.items() if found.WhichOneof("value")}

    def _evaluate(self, call: Call, name: str) -> None:
        sizes, dtype = self.shapes.get(name), _plain_dtype(self.types[name].tensor_type.elem_type)
        if sizes is None or dtype is None:
            return
        shape = [size for size in sizes if isinstance(size, int)]
        if len(shape) < len(sizes) or math.prod(shape) > _values.MAX_ELEMENTS:
            return
        value = _values.evaluate(call, shape, dtype)
        if value is not None:
            self._values[name] = value
            if value.dtype != object and name not in self._outputs:
                self.constants[name] = numpy_helper.from_array(value, name)

    def _record_constant(self, name: str, tensor: TensorProto) -> None:
        self.constants[name] = tensor
        self._record(name, helper.make_tensor_type_proto(tensor.data_type, None), list(tensor.dims))
        dtype = _plain_dtype(tensor.data_type)
        if dtype is not None:
            limit = _MAX_OPERAND if dtype == np.int64 else _values.MAX_ELEMENTS
            if math.prod(tensor.dims) <= limit:
                self._values[name] = self._model.bytes_of(tensor).view(dtype).reshape(tensor.dims)

    def _record(self, name: str, found: TypeProto, sizes: Partial | None) -> None:
        if not found.HasField("tensor_type"):
            if found.WhichOneof("value"):
                self.types[name] = found
            return
        if not found.tensor_type.elem_type:
            return
        dims = None
        if sizes is not None:
            shape = [self._settle(s, f"{self._prefix}{name}[{k}]") for k, s in enumerate(sizes)]
            if math.prod(_sizes.parts(size)[0] for size in shape) >= 2**56:
                raise Damaged(f"'{name}' has more elements than any memory holds")
            self.shapes[name] = shape
            self._spelled.update((str(s), s) for s in shape if isinstance(s, Product))
            dims = [str(size) if isinstance(size, Product) else size for size in shape]
        self.types[name] = helper.make_tensor_type_proto(found.tensor_type.elem_type, dims)

    def _settle(self, size: Size | None, place: str) -> Size:
        if size is not None and all(name in self.symbols for name in _sizes.parts(size)[1]):
            return size
        factor, symbols = (0, ()) if size is None else _sizes.parts(size)
        name = symbols[0] if (factor, len(symbols)) == (1, 1) else str(size or place)
        settled = self._replaced.get(name, _sizes.symbol(name))
        symbols = _sizes.parts(settled)[1]
        if len(symbols) > 1 and not all(symbol in self.symbols for symbol in symbols):
            settled = _sizes.symbol(name)
        for symbol in _sizes.parts(settled)[1]:
            self.symbols.setdefault(symbol, len(self.symbols))
        return settled

    def _parse(self, text: str) -> Size | None:
        if not is_name(text):
            return None
        factors = [factor.strip() for factor in text.split("*")]
        if not all(factor.isdecimal() or factor in self.symbols for factor in factors):
            return _sizes.symbol(text)
        return _sizes.multiply(*(int(f) if f.isdecimal() else _sizes.symbol(f) for f in factors))


def infer(model: Model) -> Shapes:
    """Starts again if a node shows that an earlier size is one already known, or a multiple."""
    shapes = Shapes(model)
    return Shapes(model, forced=shapes.forced) if shapes.forced else shapes


def is_name(dim_param: str) -> bool:
    """Some converters write the same placeholder for sizes that have nothing in common."""
    return dim_param not in ("", "?", "None", "-1")


def _sizes_of(found: TypeProto, named: Callable[[str], Size | None]) -> Partial | None:
    if not found.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else named(dim.dim_param)
        for dim in found.tensor_type.shape.dim
    ]


def _merge(guesses: list[Partial]) -> Partial | None:
    """For each axis, the first guess that knows its size."""
    if not guesses:
        return None
    agreeing = [sizes for sizes in guesses if len(sizes) == len(guesses[0])]
    return [next((s for s in axis if s is not None), None) for axis in zip(*agreeing, strict=True)]


def _plain_dtype(data_type: int) -> np.dtype[Any] | None:
    """The types on which NumPy computes as every runtime does."""
    plain = (TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
    return helper.tensor_dtype_to_np_dtype(data_type) if data_type in plain else None


def _constant_of(node: NodeProto) -> TensorProto | None:
    for attribute in node.attribute:
        if attribute.name == "value" and element_bytes(attribute.t.data_type):
            return cast(TensorProto, attribute.t)
        if attribute.name in ("value_int", "value_ints", "value_float", "value_floats"):
            dtype = np.int64 if "int" in attribute.name else np.float32
            return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
    return None
