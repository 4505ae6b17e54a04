import pytest
import torch


@pytest.fixture
def deterministic():
    """PyTorch then also fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
