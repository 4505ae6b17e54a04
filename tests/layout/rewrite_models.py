"""Small models, and a comparison in ONNX Runtime that shares no code with the product's."""

import collections
import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from packaging.version import Version

from treefold.layout import optimize

OLD_RUNTIME = Version(onnxruntime.__version__) < Version("1.24")  # all that Python 3.10 gets
VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
COPIES = {"Transpose", "Slice", "Split", "Concat", "Tile", "Expand", "Pad", "Gather"}
COPIES |= {"DepthToSpace", "SpaceToDepth"}
SYMBOLS = [{"n": 2, "s": 5}, {"n": 3, "s": 1}]


def parse(text, opset=18, **constants):
    """A tuple is the shape of random weights; a list holds integers; anything else is itself."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.example" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    if "com.example" not in text:
        del model.opset_import[1]
    random = np.random.default_rng(0)
    for name, given in constants.items():
        value = random.standard_normal(given, np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def random_feeds(model, symbols=SYMBOLS[0]):
    random, feeds = np.random.default_rng(1), {}
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [symbols[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if value.name not in stored:
            feeds[value.name] = np.asarray(random.standard_normal(shape), dtype)
    return feeds


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = float(np.abs(b[np.isfinite(b)]).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * scale)


@dataclass
class Traced:
    outputs: list
    copies: dict  # bytes, by operator
    written: int
    rank: int

    @property
    def copied(self):
        return sum(self.copies.values())


def trace(model, feeds):
    """Runs a model, and measures every tensor that depends on the inputs' elements."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    declared = {value.name for value in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name not in declared]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    results = session(exposed).run(None, feeds)
    values = dict(zip((value.name for value in exposed.graph.output), results, strict=True))
    live, copies, written = set(feeds), collections.Counter(), 0
    for node in model.graph.node:
        if node.op_type != "Shape" and live.intersection(node.input):
            live.update(node.output)
            size = 0 if node.op_type in VIEWS else sum(values[n].nbytes for n in node.output)
            written += size
            if node.op_type in COPIES:
                copies[node.op_type] += size
    rank = max(value.ndim for value in results)
    return Traced(results[: len(model.graph.output)], dict(copies), written, rank)


@dataclass
class Rewritten:
    model: onnx.ModelProto
    report: object
    before: Traced
    after: Traced

    @property
    def ops(self):
        return [node.op_type for node in self.model.graph.node if node.op_type not in VIEWS]


def rewrite(folder, model, **options):
    """Asserts what holds of every rewrite: the same outputs, and no more bytes."""
    onnx.save(model, folder / "in.onnx")
    report = optimize(folder / "in.onnx", folder / "out.onnx", check=False, **options)
    result = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    is_symbolic = any(d.dim_param for v in model.graph.input for d in v.type.tensor_type.shape.dim)
    for symbols in reversed(SYMBOLS[: 1 + is_symbolic]):
        feeds = random_feeds(model, symbols)
        before, after = trace(model, feeds), trace(result, feeds)
        assert_close(after.outputs, before.outputs)
        if not options:
            assert after.copied <= before.copied
            assert after.written <= before.written
    assert report.after.multiply_adds <= report.before.multiply_adds
    return Rewritten(result, report, before, after)


def floats(*shape):
    return 4 * math.prod(shape)
