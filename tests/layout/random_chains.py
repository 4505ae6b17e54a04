"""Seeded random graphs of copies and of the operators that they pass through."""

import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper
from rewrite_models import OLD_RUNTIME

BATCH = "n"  # a symbolic size, which stays on an axis of its own


class Chain:
    def __init__(self, seed, length, symbolic=False):
        self.random, self.weights = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([13, 18, 21])
        self.nodes, self.constants, self.shapes, self.unread = [], [], {}, set()
        shape = [
            self.random.choice([1, 2, 3, 4, 4, 6, 8]) for _ in range(self.random.randint(2, 4))
        ]
        self.shapes["x"] = [BATCH, *shape[1:]] if symbolic else shape
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_transpose] * 5 + [self.add_reshape] * 2 + [self.add_binary]
        while len(self.nodes) < length:
            names = [name for name, shape in self.shapes.items() if _count(shape) <= 2000]
            x = names[-1] if self.random.random() < 0.8 else self.random.choice(names)
            self.random.choice(steps)(x, list(self.shapes[x]))

    def model(self):
        outputs = [n for n in self.shapes if n in self.unread or self.random.random() < 0.04]
        inputs, outputs = (
            [
                helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, self.shapes[n])
                for n in names
            ]
            for names in (["x"], outputs)
        )
        graph = helper.make_graph(self.nodes, "chain", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def node(self, op, inputs, *shapes, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [f"t{len(self.nodes)}_{slot}" for slot in range(len(shapes))]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        self.shapes.update(zip(outputs, shapes, strict=True))
        self.unread = (self.unread - set(names)) | set(outputs)
        return outputs[0]

    def constant(self, value):
        if isinstance(value, tuple):
            value = self.weights.standard_normal(value, np.float32)
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def axis(self, shape):
        """A fixed one, or None."""
        return self.random.choice([k for k, size in enumerate(shape) if size != BATCH] or [None])

    def operand(self, shape):
        """The shape of weights that broadcast against `shape`."""
        sizes = [1 if s == BATCH or self.random.random() < 0.4 else s for s in shape]
        return tuple(sizes[self.random.randint(0, len(sizes)) :])

    def add_transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        self.node("Transpose", [x], [shape[k] for k in perm], perm=perm)

    def add_reshape(self, x, shape):
        rest, sizes = _count(shape), []
        for _ in range(self.random.randint(0, 3)):
            sizes.append(self.random.choice([d for d in range(1, 17) if rest % d == 0]))
            rest //= sizes[-1]
        sizes.append(rest)
        if BATCH in shape:
            sizes.insert(self.random.choice([0, 0, 0, 1]), BATCH)
        self.node("Reshape", [x, [-1 if s == BATCH else s for s in sizes]], sizes)

    def add_unit_axis(self, x, shape):
        if 1 in shape and len(shape) > 1:
            axis = shape.index(1)
            self.node("Squeeze", [x, [axis]], shape[:axis] + shape[axis + 1 :])
        elif len(shape) < 5:
            axis = self.random.randint(0, len(shape))
            self.node("Unsqueeze", [x, [axis]], [*shape[:axis], 1, *shape[axis:]])

    def add_flatten(self, x, shape):
        axis = self.random.randint(0, len(shape))
        if BATCH not in shape:
            self.node("Flatten", [x], [_count(shape[:axis]), _count(shape[axis:])], axis=axis)

    def add_slice(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            start = self.random.randint(-shape[axis], shape[axis] - 1)
            step = self.random.choice([1, 1, 1, 2, -1, -2])
            end = self.random.choice([99999 * step, self.random.randint(-3, shape[axis])])
            if count := len(range(shape[axis])[start:end:step]):
                self.node("Slice", [x, [start], [end], [axis], [step]], _with(shape, axis, count))

    def add_split(self, x, shape):
        if (axis := self.axis(shape)) is not None and shape[axis] > 1:
            first = self.random.choice([shape[axis] // 2, self.random.randrange(1, shape[axis])])
            sizes = [first, shape[axis] - first]
            self.node("Split", [x, sizes], *(_with(shape, axis, s) for s in sizes), axis=axis)
            if self.random.random() < 0.4:
                self.node("Concat", self.nodes[-1].output[::-1], shape, axis=axis)

    def add_concat(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            fits = [
                name
                for name, other in self.shapes.items()
                if len(other) == len(shape) and other[axis] != BATCH
                if _with(other, axis, shape[axis]) == shape
            ]
            parts = [x, *self.random.choices(fits, k=self.random.randint(1, 2))]
            self.random.shuffle(parts)
            total = sum(self.shapes[part][axis] for part in parts)
            self.node("Concat", parts, _with(shape, axis, total), axis=axis - len(shape))

    def add_repeat(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            axis = shape.index(1) if 1 in shape else axis
            op = "Expand" if shape[axis] == 1 else "Tile"
            times = _with([1] * len(shape), axis, self.random.randint(2, 3))
            self.node(op, [x, times], _with(shape, axis, shape[axis] * times[axis]))

    def add_pad(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            mode = self.random.choice(["constant", "constant", "edge", "reflect"])
            most = min(2, shape[axis] - 1) if mode == "reflect" else 2
            pads = [0] * 2 * len(shape)
            pads[axis :: len(shape)] = self.random.choices(range(most + 1), k=2)
            value = [np.float32(self.random.choice([0, 1.5]))] * self.random.randint(0, 1)
            self.node(
                "Pad", [x, pads, *value], _with(shape, axis, shape[axis] + sum(pads)), mode=mode
            )

    def add_blocks(self, x, shape):
        if len(shape) == 4 and BATCH not in shape[1:]:
            n, c, h, w = shape
            if c % 4 == 0:
                mode = self.random.choice(["DCR", "CRD"])
                self.node("DepthToSpace", [x], [n, c // 4, 2 * h, 2 * w], blocksize=2, mode=mode)
            elif h % 2 == w % 2 == 0:
                self.node("SpaceToDepth", [x], [n, 4 * c, h // 2, w // 2], blocksize=2)

    def add_gather(self, x, shape):
        if (axis := self.axis(shape)) is not None:
            size = shape[axis]
            indices = self.random.choice(
                [
                    np.roll(np.arange(size), 1),
                    np.arange(2 * size) // 2 - size,
                    np.array(size - 1),
                    self.weights.permutation(size),
                    self.weights.integers(0, size, (2, 2)),
                ]
            )
            if result := [*shape[:axis], *indices.shape, *shape[axis + 1 :]]:
                self.node("Gather", [x, indices], result, axis=axis)

    def add_unary(self, x, shape):
        self.node(self.random.choice(["Relu", "Neg", "Tanh", "Sigmoid", "Identity"]), [x], shape)

    def add_binary(self, x, shape):
        same = [name for name, other in self.shapes.items() if other == shape]
        operands = [x, self.random.choice([self.random.choice(same), self.operand(shape)])]
        self.random.shuffle(operands)
        self.node(self.random.choice(["Add", "Mul", "Sub", "Max"]), operands, shape)

    def add_reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        keeps = len(axes) == len(shape) or self.random.random() < 0.6
        result = [1 if k in axes else s for k, s in enumerate(shape) if keeps or k not in axes]
        if self.opset >= 18:
            mean = self.node("ReduceMean", [x, axes], result, keepdims=keeps)
        else:
            mean = self.node("ReduceMax", [x], result, axes=axes, keepdims=keeps)
        if keeps and self.random.random() < 0.7:
            self.node("Add", [x, mean], shape)

    def add_softmax(self, x, shape):
        self.node("Softmax", [x], shape, axis=self.random.randrange(-len(shape), len(shape)))

    def add_norm(self, x, shape):
        axis = self.random.randrange(len(shape))
        if self.opset >= 17 and BATCH not in shape[axis:]:
            sizes = tuple(shape[axis:])
            if OLD_RUNTIME and math.prod(sizes) == 1:  # it refuses to normalise one element
                return
            self.node("LayerNormalization", [x, sizes, sizes], shape, axis=axis, epsilon=0.1)
        elif len(shape) > 2 and shape[1] != BATCH:
            c = (shape[1],)
            self.node("BatchNormalization", [x, c, c, c, np.ones(c, np.float32)], shape)

    def add_product(self, x, shape):
        if len(shape) >= 2 and shape[-1] != BATCH:
            columns, kind = self.random.choice([1, 4, 6]), self.random.random()
            result = _with(shape, len(shape) - 1, columns)
            if len(shape) == 2 and kind < 0.6:
                weights = (columns, shape[-1])
                self.node("Gemm", [x, weights, (columns,)], result, transB=1, alpha=0.5, beta=2.0)
            elif kind < 0.7:
                self.node("MatMul", [x, (shape[-1], columns)], result)
            elif kind < 0.85:
                self.node("MatMul", [x, (*self.operand(shape[:-2]), shape[-1], columns)], result)
            elif shape[-2] != BATCH:
                perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
                turned = self.node("Transpose", [x], [shape[k] for k in perm], perm=perm)
                self.node("MatMul", [x, turned], _with(shape, len(shape) - 1, shape[-2]))

    def add_window(self, x, shape):
        if len(shape) in (3, 4) and BATCH not in shape[1:]:
            spatial, channels = len(shape) - 2, shape[1]
            pads = [self.random.randint(int(min(shape[2:]) == 1), 1) for _ in range(2 * spatial)]
            sizes = [s + pads[k] + pads[k + spatial] - 1 for k, s in enumerate(shape[2:])]
            kernel, result = [2] * spatial, [shape[0], channels, *sizes]
            op = self.random.choice(["Conv", "Conv", "Depthwise", "MaxPool", "AveragePool"])
            if op == "Conv":
                self.node(op, [x, (4, channels, *kernel), (4,)], _with(result, 1, 4), pads=pads)
            elif op == "Depthwise":
                self.node("Conv", [x, (channels, 1, *kernel)], result, pads=pads, group=channels)
            else:
                self.node(op, [x], result, pads=pads, kernel_shape=kernel)

    def add_quantized(self, x, shape):
        """Only of the input's own values, which no reordered sum can round another way."""
        axis = self.axis(shape)
        exact = {"Transpose", "Reshape", "Slice", "Split", "Concat", "Relu", "Squeeze", "Gather"}
        if axis is not None and all(node.op_type in exact for node in self.nodes):
            sizes = self.random.choice([(), (shape[axis],)])
            scale = self.weights.uniform(0.05, 0.1, sizes).astype(np.float32)
            operands = [self.constant(scale), self.constant(np.zeros(sizes, np.int8))]
            quantized = self.node("QuantizeLinear", [x, *operands], shape, axis=axis)
            self.node("DequantizeLinear", [quantized, *operands], shape, axis=axis)
            del self.shapes[quantized]


def _count(shape):
    return math.prod(size for size in shape if size != BATCH)


def _with(shape, axis, size):
    return [size if k == axis else other for k, other in enumerate(shape)]
