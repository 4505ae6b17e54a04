"""Tells a fault of the machine from one of the caller's arguments or model."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_AMPERE = (8, 0)
_PREFIX = "CUDA: "  # of every failure in csrc/gpu/; PyTorch's own start otherwise

_REBUILD = (
    "Install treefold again with -C cmake.define.TREEFOLD_SM80_ARCHITECTURES=N, where N is the "
    "card's compute capability without its dot, such as 120."
)
_OLD_DRIVER = (
    "The NVIDIA driver is missing, or too old for the nvcc that built treefold. Update it, or "
    "install treefold again with an nvcc no newer than the CUDA version that nvidia-smi shows."
)
# By words of CUDA's message. The first that fits counts.
_DIAGNOSES = {
    "no kernel image": f"This build has no kernel for the card. {_REBUILD}",
    "PTX": f"The NVIDIA driver cannot compile the kernels for the card. Update it, or: {_REBUILD}",
    "image is invalid": _OLD_DRIVER,
    "driver version is insufficient": _OLD_DRIVER,
    "not supported in the installed CUDA driver": _OLD_DRIVER,
    "driver is older": _OLD_DRIVER,
}


class MachineError(RuntimeError):
    """The card, its driver or this build cannot run a kernel, whatever the model."""


def check_gpu(name: str, device: torch.device) -> None:
    """What can be known before a launch. `name` is that of an argument on `device`."""
    if find_spec("treefold._cuda") is None:
        raise MachineError(
            f"{name}: is on a GPU, but treefold was built for the CPU only. "
            "Put nvcc on PATH and install it again."
        )
    if torch.cuda.get_device_capability(device) < _AMPERE:
        raise MachineError(
            f"{name}: is on a {torch.cuda.get_device_name(device)}, for which treefold has no "
            "kernel. Use an Ampere GPU or a newer one, or the CPU."
        )


def explaining_faults(launch: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a function that runs native kernels, so that CUDA's errors come with their cure."""

    @functools.wraps(launch)
    def explained(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        try:
            return launch(*args, **keywords)
        except RuntimeError as error:
            message = str(error)
            if not message.startswith(_PREFIX):
                raise
            diagnosis = next((f" {x}" for words, x in _DIAGNOSES.items() if words in message), "")
            raise MachineError(
                f"treefold's GPU kernels cannot run ({message}).{diagnosis}"
            ) from None

    return explained
