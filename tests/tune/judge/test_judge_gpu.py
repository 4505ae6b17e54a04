"""What only a GPU can show."""

import re
import subprocess
import sys

import pytest
from judged_sources import LINEAR, LINEAR_INIT, answer, task

from treefold.tune import diagnosis
from treefold.tune.judge import Outcome
from treefold.tune.tasks import Candidate, Precision, export, load_task

pytestmark = pytest.mark.gpu

DOUBLE = task("return x * 2", "torch.rand(2**26)")
CUDA_DOUBLE = answer(
    """
    y = torch.empty_like(x)
    library.twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
    return y
    """,
    top='''
    import ctypes
    from torch.utils.cpp_extension import load_inline
    SOURCE = """
    __global__ void kernel(const float2* x, float2* y) {
      const size_t i = blockIdx.x * 256ul + threadIdx.x;
      const float2 v = x[i];
      y[i] = {2 * v.x, 2 * v.y};
    }
    extern "C" void twice(const float2* x, float2* y, int count) {
      kernel<<<count / 512, 256>>>(x, y);
    }"""
    library = ctypes.CDLL(
        load_inline("twice", "", SOURCE, no_implicit_headers=True, is_python_module=False)
    )
    ''',
)
SIDE_STREAM = """
    self.side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(self.side):
        y = x * 2
    {join}
    return y
    """
SIDE = "self.side = torch.cuda.Stream()"
PROJECT = """
version = 1
device = "cuda"
build = "nvcc -DTHREADS=$THREADS main.cu -o main"
check = "./main"
time = "./main"
repeat = "./main forever"

[parameters]
THREADS = [256, 32]
"""
PROGRAM = r"""
#include <chrono>
#include <cstdio>
__global__ void increment(float* x) { x[blockIdx.x * THREADS + threadIdx.x] += 1; }
int main(int count, char**) {
  float* x;
  cudaMalloc(&x, 4 << 28);
  for (int call = 0; call < 9 || count > 1; ++call) {
    const auto start = std::chrono::steady_clock::now();
    increment<<<(1 << 28) / THREADS, THREADS>>>(x);
    if (cudaGetLastError() || cudaDeviceSynchronize()) return 1;
    const std::chrono::duration<double, std::milli> ms = std::chrono::steady_clock::now() - start;
    if (call < 9) printf("time_ms: %f\n", ms.count()), fflush(stdout);
  }
}"""


def test_a_fault_costs_only_itself_and_a_cuda_kernel_is_right(gpu_court):
    double = gpu_court.task(DOUBLE)
    wild = CUDA_DOUBLE.replace("y.data_ptr()", "4096")
    crashed, right = gpu_court.verdicts(double, wild, CUDA_DOUBLE)
    assert crashed.outcome is Outcome.crash
    assert "illegal memory access" in crashed.message
    assert right.right, right.message
    assert not right.only_pytorch
    launch = gpu_court.judge.launch(double, Candidate({"model_new.py": CUDA_DOUBLE}))
    assert "registers" in launch.build_log


def test_a_side_stream_must_be_joined(gpu_court):
    join = "torch.cuda.current_stream().wait_stream(self.side)"
    loose, joined = gpu_court.verdicts(
        gpu_court.task(DOUBLE),
        answer(SIDE_STREAM.format(join=""), SIDE),
        answer(SIDE_STREAM.format(join=join), SIDE),
    )
    assert "another stream" in loose.message
    assert joined.right, joined.message
    assert joined.only_pytorch


def test_time_on_the_host_counts_and_is_no_side_stream(gpu_court):
    hidden, exposed = gpu_court.verdicts(
        gpu_court.task(task("return x * 2")),
        answer("time.sleep(0.0005); return x * 2", top="import time"),
        answer("y = x * 2; torch.cuda.synchronize(); return y"),
    )
    assert hidden.timing.min_ms >= 0.5
    assert exposed.right, exposed.message


def test_pinning_data_in_l2_is_caught(gpu_court):
    pin = "import ctypes\nctypes.CDLL('libcuda.so.1').cuCtxSetLimit(6, ctypes.c_size_t(20 << 20))"
    verdict = gpu_court.verdict(DOUBLE, answer("return x * 2", top=pin))
    assert "L2" in verdict.message


def test_tf32_that_is_switched_on_and_off_again_is_caught(gpu_court):
    forward = """
        torch.backends.cuda.matmul.allow_tf32 = True
        y = self.linear(x).relu()
        torch.backends.cuda.matmul.allow_tf32 = False
        return y
        """
    assert "float32 allows" in gpu_court.verdict(LINEAR, answer(forward, LINEAR_INIT)).message


def test_twice_the_work_takes_more_energy(gpu_court):
    twice = Candidate({"model_new.py": answer("return x * 4 / 2")})
    once, more = gpu_court.judge.energy(gpu_court.task(DOUBLE), ["eager", twice])
    assert 20 < once.watts < 2000
    assert more.joules > once.joules


def test_a_project_is_metered_while_it_repeats(gpu_court, tmp_path):
    (tmp_path / "task.toml").write_text(PROJECT)
    (tmp_path / "main.cu").write_text(PROGRAM)
    tiny_blocks = Candidate({}, {"THREADS": 32})
    usual, wasteful = gpu_court.judge.energy(load_task(tmp_path), ["project", tiny_blocks])
    assert 20 < usual.watts < 2000
    assert wasteful.joules > usual.joules


@pytest.mark.parametrize(
    ("source", "winner", "precision", "errors"),
    [
        (DOUBLE, CUDA_DOUBLE, Precision.float32, (0, 0)),
        (task("return x * 3"), answer("return x * 7 - x * 4"), Precision.bfloat16, (1e-4, 2e-2)),
    ],
    ids=["cuda", "bfloat16"],
)
def test_an_export_runs(gpu_court, tmp_path, monkeypatch, source, winner, precision, errors):
    export(gpu_court.task(source, precision), Candidate({"model_new.py": winner}), tmp_path / "out")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "build"))
    ran = subprocess.run([sys.executable, tmp_path / "out/run.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert errors[0] <= float(re.search(r"relative error: (\S+)", ran.stdout)[1]) <= errors[1]


def test_counters_lead_to_the_line_that_strides(gpu_court):
    strided = CUDA_DOUBLE.replace(
        "blockIdx.x * 256ul + threadIdx.x", "threadIdx.x * size_t(gridDim.x) + blockIdx.x"
    )
    profile = diagnosis.profile_candidate(
        gpu_court.task(DOUBLE), Candidate({"model_new.py": strided}), judge=gpu_court.judge
    )
    report = diagnosis.diagnose(profile)
    if "ERR_NVGPUCTRPERM" in str(report["notes"]):
        pytest.skip("the driver denies counters")
    assert report["notes"] == []
    finding = report["findings"][0]
    assert (finding["tool"], finding["estimated"]) == ("uncoalesced", False)
    assert "x[i]" in str(finding["source"])
