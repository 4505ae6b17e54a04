"""A fault of the card, its driver or the build is an error with a cure, in every operator."""

import ctypes.util
import importlib
from importlib.util import find_spec

import pytest
import torch

import treefold
from treefold._operators import dispatch, machine

FOREST = treefold.pack([[1, 2, 3], [1, 2, 4]]).forest


def attend(x):
    return treefold.attention(x, x, x, FOREST)


def scan(x):
    return treefold.delta_rule(x, x, x, -x[..., 0], x[..., 0], FOREST)


def convolve(x):
    return treefold.convolve(x[:, 0], torch.ones(8, 2), FOREST)


def fail_with(monkeypatch, module, name, message):
    """The CPU's back end stands in for the GPU's."""

    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(importlib.import_module(f"treefold.{module}"), name, fail)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("operator", "back_end"),
    [
        (attend, "attention._cpu"),
        (scan, "recurrence._delta_cpu"),
        (convolve, "recurrence._convolution_cpu"),
    ],
)
def test_every_operator_explains(monkeypatch, operator, back_end, direction):
    fail_with(monkeypatch, back_end, direction, "CUDA: no kernel image is available")
    with pytest.raises(machine.MachineError, match="TREEFOLD_SM80_ARCHITECTURES"):
        operator(torch.ones(4, 1, 8, requires_grad=True)).sum().backward()


@pytest.mark.skipif(torch.version.cuda is None, reason="needs PyTorch's CUDA runtime")
@pytest.mark.parametrize(
    ("code", "cure"),
    [
        (35, "too old for the nvcc"),  # cudaErrorInsufficientDriver
        (36, "too old for the nvcc"),  # cudaErrorCallRequiresNewerDriver
        (200, "too old for the nvcc"),  # cudaErrorInvalidKernelImage
        (209, "no kernel for the card"),  # cudaErrorNoKernelImageForDevice
        (221, "cannot compile"),  # cudaErrorJitCompilerNotFound
        (222, "cannot compile"),  # cudaErrorUnsupportedPtxVersion
        (700, r"illegal memory access[a-z ]*\)\.$"),  # for which there is none
    ],
)
def test_cuda_s_own_words_find_the_cure(monkeypatch, code, cure):
    words = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}").cudaGetErrorString
    words.restype = ctypes.c_char_p
    fail_with(monkeypatch, "attention._cpu", "forward", f"CUDA: {words(code).decode()}")
    with pytest.raises(machine.MachineError, match=cure):
        attend(torch.ones(4, 1, 8))


def test_other_errors_pass_unchanged(monkeypatch):
    fail_with(monkeypatch, "attention._cpu", "forward", "no kernel image")
    with pytest.raises(RuntimeError, match=r"^no kernel image$"):
        attend(torch.ones(4, 1, 8))


@pytest.mark.skipif(find_spec("treefold._cuda") is None, reason="needs the GPU kernels")
@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="needs no driver")
def test_a_real_launch_without_a_driver():
    from treefold import _core, _cuda

    pointers = ("logits", "temperature", "first_target", "ids", "distributions", "target_values")
    sizes = {"rows": 1, "vocabulary": 8, "stride": 8, "scale": 1.0, "cap": 0.0}
    chunk = _core.HeadChunk(dtype=_core.DType.FLOAT32, **sizes, **dict.fromkeys(pointers, 0))
    with pytest.raises(machine.MachineError, match="driver is missing, or too old"):
        machine.explaining_faults(_cuda.head_forward)(chunk, _core.HeadScores(0, 0), 0)


@pytest.mark.parametrize(("built", "message"), [(True, "Tesla T4.* Ampere"), (None, "nvcc")])
def test_a_card_or_a_build_without_kernels(monkeypatch, built, message):
    monkeypatch.setattr(machine, "find_spec", lambda _: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    with pytest.raises(machine.MachineError, match=f"^q: .*{message}"):
        dispatch.back_end("treefold.attention._", "q", torch.device("cuda", 7))
