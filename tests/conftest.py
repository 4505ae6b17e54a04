from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile("treefold", derandomize=True, deadline=None)
settings.load_profile("treefold")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        torch.cuda.empty_cache()  # for the tests that run beside this process


@pytest.fixture
def compilable_checkpoints():
    """With `kernels` installed, attention sets a global, so no checkpoint compiles whole."""
    with torch._dynamo.config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=find_spec("kernels") is not None
    ):
        yield


@pytest.fixture
def without_spot_check(monkeypatch):
    """For a test that counts a model's calls."""
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "0")


@pytest.fixture
def without_tf32():
    """cuDNN would use it in the convolutions of a float32 reference."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
