"""`treefold --version`: what was built, and whether this machine can run it."""

import importlib
import platform
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

import treefold
from treefold import _core
from treefold._errors import summary


def report() -> dict[str, Any]:
    cuda = importlib.import_module("treefold._cuda") if find_spec("treefold._cuda") else None
    with warnings.catch_warnings(record=True) as caught:  # how torch says that a driver is too old
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not torch.version.cuda:
        no_gpu = "this torch is built for the CPU only"
    else:
        no_gpu = summary(Warning(caught[0].message)) if caught else "torch finds no driver or card"
    return {
        "version": treefold.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": version("transformers"),
        "cpu_kernels": max(_core.instruction_sets(), key=lambda x: x.value).name.lower(),
        "gpu_kernels": cuda
        and {"cuda": cuda.CUDA_VERSION, "architectures": _targets(cuda.ARCHITECTURES)},
        "layout_fault": _layout_fault(),
        "gpus": [_try_gpu(index) for index in range(count)],
        "no_gpu": None if count else no_gpu,
    }


def as_lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    built = found["gpu_kernels"]
    return [
        ("treefold", found["version"]),
        ("With", "Python {python}, torch {torch}, Transformers {transformers}".format(**found)),
        ("CPU kernels", found["cpu_kernels"]),
        (
            "GPU kernels",
            f"CUDA {built['cuda']}, for {', '.join(built['architectures'])}"
            if built
            else "not built",
        ),
        ("layout", found["layout_fault"] or "built"),
        *(
            (
                f"GPU {n}",
                f"{gpu['name']} ({gpu['capability']}): {gpu['fault'] or 'the kernels run'}",
            )
            for n, gpu in enumerate(found["gpus"])
        ),
        *([("GPU", f"none: {found['no_gpu']}")] if found["no_gpu"] else []),
    ]


def _targets(architectures: str) -> list[str]:
    """From CMake's names to nvcc's: sm_N is machine code, and compute_N is PTX."""
    targets = []
    for number, _, only in (name.partition("-") for name in architectures.split()):
        targets += [f"sm_{number}"] * (only != "virtual") + [f"compute_{number}"] * (only != "real")
    return targets


def _layout_fault() -> str | None:
    if not find_spec("treefold._layout"):
        return "not built"
    try:
        importlib.import_module("treefold._layout")
    except ImportError as error:
        return f"built, but cannot be loaded: {summary(error)}"
    return None


def _try_gpu(index: int) -> dict[str, str | None]:
    """Only a launch shows whether the driver takes this build's code for the card."""
    fault = None
    try:
        _attend(torch.device("cuda", index))
    except RuntimeError as error:
        fault = " ".join(str(error).removeprefix("q: ").split())
    return {
        "name": torch.cuda.get_device_name(index),
        "capability": "{}.{}".format(*torch.cuda.get_device_capability(index)),
        "fault": fault,
    }


def _attend(device: torch.device) -> None:
    forest = treefold.pack([[0, 1], [0, 2]]).forest.to(device)
    for dtype in (torch.bfloat16, torch.float32):  # on Hopper, one for each family of kernels
        x = torch.ones(len(forest), 1, 64, dtype=dtype, device=device)
        if not torch.allclose(treefold.attention(x, x, x, forest), x, atol=0.01):
            raise RuntimeError(f"attention gives a wrong result in {dtype}")
