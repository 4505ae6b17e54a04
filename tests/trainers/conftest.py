import pytest
from trl_runs import fresh_accelerate, save_model


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_accelerate():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
