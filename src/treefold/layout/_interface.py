"""Changes that the user asks for in a model's inputs and outputs."""

from collections.abc import Collection, Mapping, Sequence

from onnx import GraphProto, ValueInfoProto, helper

from treefold._errors import UserError
from treefold.layout import _protos
from treefold.layout._shapes import is_name

Sizes = Mapping[str, int | Sequence[int]]  # a symbol's size, or an input's shape


def fix_sizes(graph: GraphProto, sizes: Sizes) -> None:
    fed = set(_protos.input_names(graph))
    inputs = {value.name: value for value in graph.input if value.name in fed}
    names = {d.dim_param for v in inputs.values() for d in v.type.tensor_type.shape.dim}
    symbols = sorted(filter(is_name, names))
    fixed: dict[str, int] = {}
    for name, given in sizes.items():
        numbers = list(given) if isinstance(given, Sequence) else [given]
        if not all(isinstance(number, int) and 0 < number < 2**40 for number in numbers):
            raise UserError(f"the sizes of '{name}' must be whole numbers from 1 up")
        if name in symbols and len(numbers) == 1:
            found = [(name, numbers[0])]
        elif name in inputs:
            found = _fix_input(inputs[name], numbers)
        else:
            raise UserError(
                f"'{name}' is neither an input ({', '.join(inputs)}) nor, with one size, "
                f"a symbol ({', '.join(symbols) or 'there are none'})"
            )
        for symbol, size in found:
            if fixed.setdefault(symbol, size) != size:
                raise UserError(f"'{symbol}' cannot be both {fixed[symbol]} and {size}")
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in fixed:
                dim.dim_value = fixed[dim.dim_param]


def _fix_input(value: ValueInfoProto, shape: list[int]) -> list[tuple[str, int]]:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise UserError(f"the input '{value.name}' is not a tensor")
    if not tensor.HasField("shape"):
        tensor.shape.SetInParent()
        for _ in shape:
            tensor.shape.dim.add()
    dims = tensor.shape.dim
    pairs = list(zip(dims, shape, strict=False))
    if len(dims) != len(shape) or any(0 < dim.dim_value != size for dim, size in pairs):
        declared = ",".join(str(dim.dim_param or dim.dim_value or "?") for dim in dims)
        raise UserError(f"the input '{value.name}' has the shape [{declared}], not {shape}")
    symbols = [(dim.dim_param, size) for dim, size in pairs if is_name(dim.dim_param)]
    for dim, size in pairs:
        dim.dim_value = size
    return symbols


def put_channels_last(graph: GraphProto, wanted: Collection[str]) -> set[str]:
    """Moves axis 1 of these inputs and outputs to the end, by Transposes just inside the graph.

    Returns their names.
    """
    fed = set(_protos.input_names(graph))
    inputs = [value for value in graph.input if value.name in fed]
    ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in (*graph.output, *inputs)}
    chosen = set(wanted)
    if "all" in chosen and "all" not in ranks:
        images = {name for name, rank in ranks.items() if rank == 4}
        if not images:
            raise UserError(
                "no input or output has rank 4; name those that are to have channels last"
            )
        chosen = chosen - {"all"} | images
    names = _protos.Names(graph)
    for name in sorted(chosen):
        if name not in ranks:
            raise UserError(f"'{name}' is not one of the inputs and outputs: {', '.join(ranks)}")
        rank = ranks[name]
        if rank < 3:
            raise UserError(f"'{name}' needs a declared shape of rank 3 or more for channels last")
        inner = names.fresh(f"{name}_channels_first")
        _rename(graph, name, inner)
        if name in fed:
            perm = [0, rank - 1, *range(1, rank - 1)]
            graph.node.insert(0, helper.make_node("Transpose", [name], [inner], perm=perm))
        else:
            perm = [0, *range(2, rank), 1]
            graph.node.append(helper.make_node("Transpose", [inner], [name], perm=perm))
        for value in (*graph.input, *graph.output):
            if value.name == name and (dims := value.type.tensor_type.shape.dim):
                dims.append(dims.pop(1))
    return chosen


def _rename(graph: GraphProto, old: str, new: str, outermost: bool = True) -> None:
    if not outermost and old in _protos.given(graph):
        return
    for value in (*graph.value_info, *graph.initializer, *(() if outermost else graph.output)):
        if value.name == old:
            value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for inner in _protos.subgraphs(node):
            _rename(inner, old, new, outermost=False)
