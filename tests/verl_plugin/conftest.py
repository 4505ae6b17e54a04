import os
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "models"))  # for its tiny models

# Before veRL and Ray are imported, here and in the processes that Ray starts.
os.environ |= {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
    "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
    "VERL_ENGINE_DEVICE": "cuda",  # the key under which veRL registers its FSDP engine
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on the loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: run only by `scripts/test-verl -m thorough`")


def start_ray(folder):
    import ray

    ray.init(
        address="local",
        num_cpus=4,
        num_gpus=0,
        resources={"rank": 2},
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        _temp_dir=folder,
        _system_config={
            "prestart_worker_first_driver": False,
            "enable_metrics_collection": False,
            "worker_niceness": 0,  # or other tests on the machine starve the workers
            "worker_register_timeout_seconds": 300,
        },
    )


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    import ray
    from verl_jobs import Cluster

    # Not under pytest's folder, where the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata servers, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        try:
            start_ray(home)
        except Exception:  # its fixed time limits are short for a first start on a busy machine
            ray.shutdown()
            start_ray(home)
        try:
            yield Cluster(tmp_path_factory.mktemp("model"))
        finally:
            ray.shutdown()
