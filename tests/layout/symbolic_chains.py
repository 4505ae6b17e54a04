"""Seeded random graphs over two symbolic sizes, at any opset from 7 on."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper
from rewrite_models import session

END = 2**63 - 1


class SymbolicChain:
    """Sizes are numbers or names; a size that an operator changes gets a new name."""

    def __init__(self, seed):
        self.random, self.weights = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([7, 9, 11, 12, 13, 14, 17, 18, 21])
        self.nodes, self.constants, self.name = [], [], "x"
        self.shape = ["n", "s", *self.random.choices([1, 1, 2, 4, 6], k=self.random.randint(1, 2))]
        self.random.shuffle(self.shape)
        self.input = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while sum(node.op_type not in ("Shape", "Gather") for node in self.nodes) < 6 + seed % 5:
            step = self.random.choice(steps + [self.add_transpose] * 5)
            step(self.random.randrange(len(self.shape)))

    def model(self, inside=None):
        """The chain may stand `inside` an If or a Loop, which captures all that it reads."""
        output = helper.make_tensor_value_info(self.name, 1, [None] * len(self.shape))
        nodes, constants = self.nodes, self.constants
        if inside:
            body = helper.make_graph(nodes, "body", [], [output])
            output = helper.make_tensor_value_info("y", 1, [None] * len(self.shape))
            given = {"yes": np.True_, "two": np.int64(2), "start": np.float32(0)}
            constants = constants + [numpy_helper.from_array(np.array(given[n]), n) for n in given]
            nodes = [helper.make_node("If", ["yes"], ["y"], then_branch=body, else_branch=body)]
        if inside == "Loop":
            count, go = (helper.make_tensor_value_info(n, t, []) for n, t in (("i", 7), ("go", 9)))
            body.input.extend([count, go, helper.make_tensor_value_info("old", 1, None)])
            body.output.insert(0, go)
            nodes = [helper.make_node("Loop", ["two", "yes", "start"], ["y"], body=body)]
        graph = helper.make_graph(nodes, "chain", [self.input], [output], constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def example_shapes(self):
        """Of the inner tensors, where both symbols are 2."""
        model = self.model()
        names = [node.output[0] for node in self.nodes[:-1]]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        shape = [dim.dim_value or 2 for dim in self.input.type.tensor_type.shape.dim]
        values = session(model).run(names, {"x": np.ones(shape, np.float32)})
        return {n: v.shape for n, v in zip(names, values, strict=True) if v.dtype == np.float32}

    def node(self, op, *operands, since=0, lists=None, **attributes):
        """`lists` are attributes before the opset `since`, and inputs from then on."""
        if self.opset < since:
            attributes |= lists
        else:
            operands += tuple((lists or {}).values())
        names = [self.name]
        for value in operands:
            if isinstance(value, tuple):
                value = self.weights.standard_normal(value, np.float32)
            if not isinstance(value, str):
                name = f"c{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(np.asarray(value), name))
            names.append(value if isinstance(value, str) else name)
        self.name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [self.name], **attributes))

    def resize(self, axis, change):
        size = self.shape[axis]
        self.shape[axis] = self.name if isinstance(size, str) else change(size)

    def add_transpose(self, _):
        perm = self.random.sample(range(len(self.shape)), len(self.shape))
        self.node("Transpose", perm=perm)
        self.shape = [self.shape[k] for k in perm]

    def add_unit_axis(self, axis):
        if self.shape[axis] == 1:
            self.node("Squeeze", since=13, lists={"axes": [axis]})
            del self.shape[axis]
        elif len(self.shape) < 5:
            self.node("Unsqueeze", since=13, lists={"axes": [axis]})
            self.shape.insert(axis, 1)

    def add_reshape(self, _):
        *leading, last = self.shape
        if last in (4, 6) and len(leading) < 4:
            self.node("Reshape", [0] * len(leading) + [2, last // 2])
            self.shape = [*leading, 2, last // 2]

    def add_computed_reshape(self, axis):
        """Joins an axis with the next, in a shape that is computed as exporters do."""
        if axis + 2 > len(self.shape) or len(self.shape) < 3:
            return
        source, sizes = self.name, []
        self.node("Shape")
        shape = self.name
        for k in range(len(self.shape)):
            self.name = shape
            self.node("Gather", [k])
            if k == axis + 1:
                self.node("Mul", sizes.pop())
            sizes.append(self.name)
        self.name = sizes[0]
        self.node("Concat", *sizes[1:], axis=0)
        self.name, operand = source, self.name
        self.node("Reshape", operand)
        joined = self.shape.pop(axis + 1)
        self.shape[axis] = self.name if isinstance(joined, str) else self.shape[axis]
        self.resize(axis, lambda size: size * joined)

    def add_slice(self, axis):
        size, step = self.shape[axis], self.random.randint(1, 1 + (self.opset >= 10))
        start, end = self.random.choice([(0, END), (1, END), (0, 3), (-1, END)])
        if size != 1 and (start == 0 or len(self.nodes) > 3):
            lists = {"starts": [start], "ends": [end], "axes": [axis]}
            self.node("Slice", since=10, lists=lists | ({"steps": [step]} if step > 1 else {}))
            self.resize(axis, lambda size: len(range(size)[start:end:step]))

    def add_concat(self, axis):
        self.node("Concat", self.name, axis=axis)
        self.resize(axis, lambda size: 2 * size)

    def add_repeat(self, axis):
        self.node("Tile", [1 + (k == axis) for k in range(len(self.shape))])
        self.resize(axis, lambda size: 2 * size)

    def add_elementwise(self, axis):
        operand = tuple(1 if isinstance(size, str) else size for size in self.shape[axis:])
        op = self.random.choice(["Add", "Mul", "PRelu", "Max", "Tanh"])
        self.node(op, *{"Max": [self.name], "Tanh": []}.get(op, [operand]))

    def add_softmax(self, axis):
        self.node("Softmax", axis=axis)

    def add_product(self, _):
        if isinstance(self.shape[-1], int):
            self.node("MatMul", (self.shape[-1], 4))
            self.shape[-1] = 4

    def add_padded_convolution(self, _):
        if len(self.shape) == 3 and isinstance(self.shape[1], int):
            self.node("Pad", since=11, lists={"pads": [0, 0, 2, 0, 0, 1]})
            self.node("Conv", (4, self.shape[1], 3))
            self.shape[1] = 4
            self.resize(2, lambda size: size + 1)
