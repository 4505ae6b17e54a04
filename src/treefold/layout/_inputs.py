"""The user's own inputs, from arrays or from NumPy's .npz files."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ValueInfoProto, helper

from treefold._errors import UserError, summary
from treefold.layout import _protos

Arrays = dict[str, NDArray[Any]]
_Run = Mapping[str, ArrayLike] | str | os.PathLike[str]
Runs = _Run | Sequence[_Run]


def read(runs: Runs, graph: GraphProto, channels_last: Collection[str]) -> list[Arrays]:
    """They are given for the original, and come back as the inputs of `graph`."""
    names = _protos.input_names(graph)
    values = [value for value in graph.input if value.name in names]
    found = []
    for run in [runs] if isinstance(runs, Mapping | str | os.PathLike) else runs:
        arrays = run if isinstance(run, Mapping) else _load(run)
        if set(arrays) != set(names):
            raise UserError(f"the model's inputs are {names}, not {list(arrays)}")
        found.append({v.name: _fit(arrays[v.name], v, v.name in channels_last) for v in values})
    return found


def _load(path: str | os.PathLike[str]) -> Arrays:
    try:
        with open(path, "rb") as file:
            return dict(np.lib.npyio.NpzFile(file))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own
        raise UserError(
            f"{path} is not a file of arrays as numpy.savez(path, NAME=array) writes it: "
            f"{summary(error)}"
        ) from error


def _fit(given: ArrayLike, value: ValueInfoProto, moves_channels: bool) -> NDArray[Any]:
    declared = value.type.tensor_type
    if not declared.elem_type:
        raise UserError(f"the input '{value.name}' is not a tensor, so it cannot be given")
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    try:
        array = np.asarray(given)
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError("its values are complex")
        with np.errstate(over="raise", invalid="raise"):
            fitted = array.astype(dtype, order="C")
        if dtype.kind in "biu" and not np.array_equal(fitted, array):
            raise ValueError("the values would change")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"the input '{value.name}' must be {dtype}: {summary(error)}") from error
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]
    if moves_channels:
        sizes.insert(1, sizes.pop())
    pairs = zip(sizes, array.shape, strict=False)
    fits = len(sizes) == array.ndim and all(size in (None, actual) for size, actual in pairs)
    if declared.HasField("shape") and not fits:
        shown = ", ".join(str(size or "?") for size in sizes)
        raise UserError(f"the input '{value.name}' has the shape [{shown}], not {[*array.shape]}")
    return np.ascontiguousarray(np.moveaxis(fitted, 1, -1)) if moves_channels else fitted
