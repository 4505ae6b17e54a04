"""Builds model_new.py, then compares and times it against the reference: python run.py [cpu|cuda]

In your own code, call `prepare()` before you import `model_new`.
"""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

PRECISION = "float32"
REFERENCE = "reference"
# Far looser than the check that the candidate has passed: this one shows a broken build.
TOLERANCE = 1e-3 if PRECISION == "float32" else 5e-2
DROPPING = (torch.nn.modules.dropout._DropoutNd, torch.nn.MultiheadAttention)


def prepare() -> None:
    """Sets the precision, the GPU to compile for, and the paths of CUTLASS and the driver."""
    from torch.utils.cpp_extension import CUDA_HOME

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = PRECISION != "float32"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}{'a' * (major >= 9)}")
    paths = [("LIBRARY_PATH", Path(CUDA_HOME, "lib64/stubs"))] if CUDA_HOME else []
    package = importlib.util.find_spec("cutlass_library")
    installed = package and package.origin and Path(package.origin).parent / "source"
    if cutlass := os.environ.get("CUTLASS_PATH") or installed:
        paths += [("CPATH", Path(cutlass, part)) for part in ("include", "tools/util/include")]
    for name, path in paths:
        os.environ[name] = os.pathsep.join(filter(None, [os.environ.get(name), str(path)]))


def leaves(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, torch.Tensor | int | float):
        yield torch.as_tensor(value)


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = (actual.to(wide) - expected.to(wide)).masked_fill_(actual == expected, 0)
    return float(difference.norm() / expected.to(wide).nan_to_num(0, 0, 0).norm().clamp(min=1e-30))


def sized(function: Any, sizes: dict[str, Any]) -> Any:
    taken = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return function(**{name: size for name, size in sizes.items() if takes_all or name in taken})


def step(model: torch.nn.Module, inputs: list[Any]) -> list[torch.Tensor]:
    """The outputs and, if the task asks for them, the gradients."""
    outputs = list(leaves(model(*inputs)))
    if not (ends := [x for x in outputs if x.requires_grad]):
        return outputs
    weights = [weight for _, weight in sorted(model.named_parameters(), key=lambda pair: pair[0])]
    sources = [x for x in [*leaves(inputs), *weights] if x.requires_grad]
    upstream = [x.detach() for x in ends]
    return [*outputs, *torch.autograd.grad(ends, sources, upstream, materialize_grads=True)]


def compare(task: Any, sizes: dict[str, Any], device: str) -> bool:
    from torch.utils.benchmark import Timer

    models = []
    for kind in (task.Model, importlib.import_module("model_new").ModelNew):
        with torch.device(device):
            torch.manual_seed(0)
            arguments = sized(task.get_init_inputs, sizes)
            torch.manual_seed(0)
            models.append(kind(*arguments).to(device))
    with torch.device(device):
        inputs = sized(task.get_inputs, sizes)
    if "16" in PRECISION and not any(x.element_size() == 2 for x in leaves(inputs)):
        dtype = getattr(torch, PRECISION)
        inputs = [x.to(dtype) if getattr(x, "dtype", None) == torch.float32 else x for x in inputs]
        models = [model.to(dtype) for model in models]
    if torch.is_grad_enabled() and not any(x.requires_grad for x in leaves(inputs)):
        for x in leaves(inputs):
            x.requires_grad_(x.is_floating_point())
    weights = models[1].state_dict()
    for name, weight in models[0].state_dict().items():
        if name in weights and weights[name].shape == weight.shape:
            weights[name].copy_(weight)

    outputs = []
    for model in models:
        for part in model.modules():
            if isinstance(part, torch.nn.RNNBase):
                part.dropout = 0.0
            elif isinstance(part, DROPPING):
                part.eval()
        torch.manual_seed(0)
        copies = [x.clone() if torch.is_tensor(x) else x for x in inputs]
        outputs.append([x.detach() for x in step(model, copies)])
    errors = [error(actual, expected) for expected, actual in zip(*outputs, strict=True)]
    del outputs
    print("relative error:", ", ".join(f"{value:.1e}" for value in errors))
    for name, model in zip(("reference", "tuned"), models, strict=True):
        names = {"step": step, "model": model, "inputs": inputs}
        timer = Timer("step(model, inputs)", globals=names, num_threads=torch.get_num_threads())
        print(f"{name}: {timer.timeit(10).median * 1e3:.4g} ms")
    return all(value <= TOLERANCE for value in errors)


def main(device: str) -> int:
    os.chdir(Path(__file__).resolve().parent)
    prepare()
    task = importlib.import_module(REFERENCE)
    torch.set_grad_enabled(getattr(task, "GRADIENTS", False))
    status = 0
    for shape in task.get_shapes() if hasattr(task, "get_shapes") else [{}]:
        if sizes := {name: size for name, size in shape.items() if name != "weight"}:
            print(sizes)
        status |= not compare(task, sizes, device)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"))
