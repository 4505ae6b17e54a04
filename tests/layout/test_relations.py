"""Each operator's relations, point by point, against what ONNX Runtime does."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from rewrite_models import OLD_RUNTIME

from treefold import _layout
from treefold.layout import _graph, _model, _shapes

HUGE = 2**63 - 1
SYMBOLS = {"n": 3, "m": 5}


class Case:
    """One node. An input is a shape (a tuple), a constant (a list or an array), or None."""

    def __init__(self, op, *inputs, opset=21, outputs=1, **attributes):
        self.op, self.inputs, self.opset = op, inputs, opset
        self.outputs, self.attributes = outputs, attributes

    def __str__(self):
        shown = [f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else x for x in self.inputs]
        return f"{self.op}-{self.opset}{shown}{self.attributes}".replace(" ", "")[:100]

    def shapes(self):
        given = {slot: x for slot, x in enumerate(self.inputs) if isinstance(x, tuple)}
        return {slot: [SYMBOLS.get(size, size) for size in x] for slot, x in given.items()}

    def model(self):
        names = ["" if x is None else f"x{slot}" for slot, x in enumerate(self.inputs)]
        results = [f"y{slot}" for slot in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op, names, results, **self.attributes)],
            "case",
            [helper.make_tensor_value_info(names[k], 1, self.inputs[k]) for k in self.shapes()],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [
                numpy_helper.from_array(np.asarray(x, getattr(x, "dtype", np.int64)), name)
                for name, x in zip(names, self.inputs, strict=True)
                if isinstance(x, list | np.ndarray)
            ],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def runner(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        return lambda values: session.run(None, {f"x{slot}": x for slot, x in values.items()})

    def relations(self, values, results):
        model = _model.validated(self.model(), Path())
        if not any(size in SYMBOLS for slot in values for size in self.inputs[slot]):
            for output, result in zip(model.proto.graph.output, results, strict=True):
                data_type = helper.np_dtype_to_tensor_dtype(result.dtype)
                output.type.CopyFrom(helper.make_tensor_type_proto(data_type, result.shape))
        graph = _graph.to_graph(model, _shapes.Shapes(model))
        actual = {f"x{slot}": x.shape for slot, x in values.items()}
        actual |= {f"y{slot}": y.shape for slot, y in enumerate(results)}
        parameters = {}
        for tensor in graph.tensors:
            sizes = zip(tensor.shape or [], actual.get(tensor.name, []), strict=False)
            for (factor, symbols), size in sizes:
                parameters["s" + "_".join(map(str, symbols))] = size // max(factor, 1)
        return _layout.relation_points(graph, 0, parameters)


def rolled_windows(side=6, window=3, shift=1):
    image = np.roll(np.arange(side * side).reshape(side, side), (-shift, -shift), (0, 1))
    return image.reshape(side // window, window, -1, window).transpose(0, 2, 1, 3).ravel()


COPIES = [
    Case("Transpose", (2, 3, 4)),
    Case("Transpose", (2, "n", 4, "m"), perm=[1, 3, 0, 2]),
    Case("Identity", ()),
    Case("Reshape", (6, 4), [4, 6]),
    Case("Reshape", (2, 1, 12, 5), [0, 3, -1, 1]),
    Case("Reshape", (1, 1), []),
    Case("Reshape", ("n", "m", 6), [0, 0, 2, 3]),
    Case("Reshape", ("n", 2, 3), [-1, 3]),
    Case("Reshape", (2, 0, 3), [0, 6], allowzero=1),
    Case("Flatten", ("n", 2, 3, 2), axis=-2),
    Case("Squeeze", (1, 3, 1, 2), [-2]),
    Case("Squeeze", (1, 3, 1, 2), opset=11, axes=[0]),
    Case("Unsqueeze", ("n", 2), [0, -1]),
    Case("Slice", (5, 6), [1], [4]),
    Case("Slice", (5, 6), opset=9, starts=[-4, 1], ends=[99, -1], axes=[1, 0]),
    Case("Slice", (5, 7), [HUGE, -99], [-HUGE, 6], [-1, 0], [-2, 3]),
    Case("Slice", (5, 7), [-2], [0], None, [-1]),
    Case("Slice", (5, 7), [3], [3], [1]),
    Case("Slice", ("m", "n"), [-2, -9], [HUGE, HUGE]),
    Case("Slice", ("m", "n"), [9, 1], [-HUGE, -HUGE], [0, 1], [-2, -1]),
    Case("Split", ("n", 7), [2, 0, 5], axis=-1, outputs=3),
    Case("Split", (7, 2), num_outputs=3, outputs=3),
    Case("Split", (2, 5), opset=11, split=[4, 1], axis=1, outputs=2),
    Case("Concat", (2, 3), (2, 0), (2, 1), (2, 2), axis=-1),
    Case("Concat", ("n", 2), (1, 2), ("m", 2), axis=0),
    Case("Tile", (2, 1, 3), [2, 3, 1]),
    Case("Tile", ("n", 2), [1, 3]),
    Case("Expand", (3, 1), [2, 1, 4]),
    Case("Expand", ("n", 1, 2), [1, 4, 1]),
    Case("Pad", (2, 3), [1, 0, 2, 1]),
    Case("Pad", (2, 3), [0, 0, 0, 0]),
    Case("Pad", ("n", 4), [1, -1, 1, 2], ()),
    Case("Pad", (2, 3, 2), [1, 2], (), [-2]),
    Case("Pad", (2, 3), opset=10, pads=[0, 1, 1, 0]),
    *(Case("Pad", (3, 4), [2, 1, 1, 3], mode=mode) for mode in ("edge", "reflect", "wrap")),
    *(Case("Pad", (2, 6), [0, -2, 0, 2], mode=mode) for mode in ("edge", "reflect", "wrap")),
    # An old runtime reads out of bounds where the padding is longer than the axis.
    Case("Pad", (2, 3), [0, 3, 0, 3] if OLD_RUNTIME else [0, 7, 0, 4], mode="wrap"),
    Case("Pad", ("n", 2), [2, 0, 1, 0], mode="edge"),
    Case("DepthToSpace", ("n", 8, 2, 3), blocksize=2),
    Case("DepthToSpace", (1, 18, "n", 2), blocksize=3, mode="CRD"),
    Case("SpaceToDepth", ("n", 3, 4, 6), blocksize=2),
    Case("Gather", (3, 4, 2), np.array(-1), axis=1),
    Case("Gather", ("m", 2), np.array(-2)),
    Case("Gather", ("n", 9), np.array([7, 4, 1], np.int32), axis=-1),
    Case("Gather", (8, 2), [5, 6, 7, 0, 1, 2, 3, -4]),
    Case("Gather", (2, 3), [0, 0, 0, 1, 1, 1, 2, 2, 2], axis=1),
    Case("Gather", (2, 12), np.arange(12).reshape(3, 4).T, axis=1),
    Case("Gather", (9,), np.arange(4)[:, None] * 2 + np.arange(3)),
    Case("Gather", (36, 2), rolled_windows()),
    Case("Gather", (36,), np.argsort(rolled_windows())),
    Case("Gather", (56 * 56,), np.argsort(rolled_windows(56, 7, 3))),
    Case("Gather", (14 * 14,), rolled_windows(14, 7, 3).reshape(4, 49)),
    *(Case("Gather", (6,), np.random.default_rng(k).integers(-6, 6, 14)) for k in range(8)),
]

IMAGE = (1, 4, 5, 4)
COMPUTATIONS = [
    Case("Tanh", (2, "n")),
    Case("Add", (2, 1, 3), (4, 1)),
    Case("Sum", ("n", 1), (), (1, 2)),
    Case("QuantizeLinear", (2, 3), ()),
    Case("QuantizeLinear", (2, 3, 2), (3,), axis=-2),
    Case("QuantizeLinear", (2, 5), (2, 3), axis=1, block_size=2),
    Case("DequantizeLinear", np.ones((2, 3), np.int8), (2,), axis=0),
    Case("ReduceSum", (2, "n", 4), [-1, 0]),
    Case("ReduceMean", (2, 3, 4), opset=13, axes=[1], keepdims=0),
    Case("ReduceMax", (2, 3)),
    Case("ReduceSum", (2, 3), [], noop_with_empty_axes=1),
    Case("ArgMax", (2, 3, 2), axis=-2, keepdims=0),
    Case("Softmax", (2, "n", 2), axis=1),
    Case("Softmax", (2, 3, 2), opset=11),
    Case("LayerNormalization", (2, 3, 2), (3, 2), (3, 2), axis=1),
    Case("RMSNormalization", ("n", 3), (3,), opset=23),
    Case("BatchNormalization", (2, 3, 2), (3,), (3,), (3,), (3,)),
    Case("InstanceNormalization", (2, 2, 3), (2,), (2,)),
    Case("GroupNormalization", (2, 4, 2), (4,), (4,), num_groups=2),
    Case("LpNormalization", (2, 3), axis=0),
    Case("MeanVarianceNormalization", (2, 3, 2), axes=[0, 2]),
    Case("LRN", (1, 5, 1, 2), size=3, alpha=0.5),
    Case("MatMul", ("n", 1, 2, 3), (2, 3, 2)),
    Case("MatMul", (3,), (2, 3, 2)),
    Case("MatMul", (2, "m"), ("m",)),
    Case("MatMul", (3,), (3,)),
    Case("Gemm", (3, 2), (4, 3), (4,), transA=1, transB=1),
    Case("Gemm", ("n", 2), (2, 4), (1, 1)),
    Case("Conv", IMAGE, (4, 2, 2, 3), (4,), group=2, pads=[1, 0, 0, 2], dilations=[2, 1]),
    Case("Conv", ("n", 2, "m"), (1, 2, 2), auto_pad="SAME_UPPER"),
    Case("Conv", IMAGE, (4, 1, 2, 3), group=4, strides=[2, 2], auto_pad="SAME_LOWER"),
    Case("Conv", (1, 2, 6), (1, 2, 3), strides=[2], auto_pad="VALID"),
    Case("ConvTranspose", (1, 4, 3), (4, 3, 3), (6,), group=2, strides=[2], pads=[1, 0]),
    Case("ConvTranspose", (1, 1, 3), (1, 2, 2), strides=[3], dilations=[2], output_padding=[1]),
    Case("ConvTranspose", (1, 1, 3), (1, 1, 3), strides=[2], auto_pad="SAME_UPPER"),
    Case("ConvTranspose", (1, 1, 3), (1, 1, 4), auto_pad="SAME_LOWER"),
    Case("ConvTranspose", (1, 1, 3), (1, 1, 4), strides=[2], output_shape=[5]),
    Case("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    Case("MaxPool", (1, 2, 6), kernel_shape=[2], dilations=[2], pads=[1, 0]),
    Case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 1], auto_pad="SAME_UPPER"),
    Case("GlobalAveragePool", ("n", 2, 2, 3)),
]


@pytest.mark.parametrize("case", COPIES, ids=str)
def test_a_copys_moves_give_each_element_of_its_outputs_once(case):
    values, first = {}, 1
    for slot, shape in case.shapes().items():  # every element has a number of its own
        count = int(np.prod(shape))
        values[slot] = np.arange(first, first + count, dtype=np.float32).reshape(shape)
        first += count
    results = case.runner()(values)
    rebuilt = [np.full(result.shape, np.nan) for result in results]
    for source, slot, points in case.relations(values, results):
        for point in points:
            at, origin = tuple(point[: results[slot].ndim]), tuple(point[results[slot].ndim :])
            assert np.isnan(rebuilt[slot][at])
            assert min(origin, default=0) >= 0
            rebuilt[slot][at] = 0 if source == _graph.ABSENT else values[source][origin]
    for made, result in zip(rebuilt, results, strict=True):
        np.testing.assert_array_equal(made, result)


@pytest.mark.parametrize("case", COMPUTATIONS, ids=str)
def test_an_output_depends_on_just_the_elements_that_its_loads_name(case):
    random = np.random.default_rng(0)
    values = {k: random.uniform(0.5, 1, s).astype("f") for k, s in case.shapes().items()}
    run = case.runner()
    results = run(values)
    stated = {slot: set(map(tuple, points)) for slot, _, points in case.relations(values, results)}
    for slot, value in values.items():
        found = set()
        for element in np.ndindex(value.shape):
            for other in (7, 0.01):
                changed = value.copy()
                changed[element] = other
                moved = ~np.isclose(run(values | {slot: changed})[0], results[0], 0, 1e-5)
                found |= {(*at, *element) for at in np.argwhere(moved).tolist()}
        if (case.op, slot) == ("Conv", 1):  # a weight that meets only padding has no effect
            assert found <= stated[slot]
            assert len(stated[slot]) == results[0].size * value[0].size
        else:
            assert stated[slot] == found, f"input {slot}"


@pytest.mark.parametrize(
    "case",
    [
        Case("Reshape", ("n", "m", 2), [-1, 2]),
        Case("Tile", ("n", 2), [2, 1]),
        Case("Pad", ("m",), [2, 2], mode="wrap"),
        Case("Pad", (2, 3), opset=10, pads=[0, 1, 1, 0], value=1.5),
        Case("Add", ("n", 2), (3, 2)),  # n may be 1 or 3
        Case("CumSum", (2, 3), np.array(1)),
    ],
    ids=str,
)
def test_there_is_no_relation_where_none_would_be_exact(case):
    values = {slot: np.ones(shape, "f") for slot, shape in case.shapes().items()}
    assert case.relations(values, case.runner()(values)) is None


def test_a_gather_by_irregular_indices_may_read_anywhere_along_its_axis():
    case = Case("Gather", (40, 2), np.random.default_rng(0).integers(0, 40, 200))
    values = {0: np.ones((40, 2), "f")}
    (_, _, points), _ = case.relations(values, case.runner()(values))
    assert sorted(points) == [[i, j, k, j] for i in range(200) for j in (0, 1) for k in range(40)]
