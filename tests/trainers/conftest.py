import pytest
from trl_runs import fresh_accelerate, save_model


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_accelerate():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_each_device(request, monkeypatch, without_tf32):
    monkeypatch.setattr("trl_runs.rank_device", lambda: request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
