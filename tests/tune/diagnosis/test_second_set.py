"""The CUDA kernels of benchmarks/tune_diagnosis, from their machine code for several GPUs."""

import shutil
import subprocess
from pathlib import Path

import pytest

from treefold.tune import diagnosis

SOURCES = Path(__file__).parents[3] / "benchmarks/tune_diagnosis"
LEADING = {
    "uncoalesced": ["particle_energy", "row_sum_by_thread", "channels_last", "strided_transpose"],
    "bank-conflicts": ["tile_column_scan"],
    "atomics": ["squared_error", "class_weights", "histogram_of_four"],
    "float64": ["gelu_with_double_literals"],
    "spills": ["private_buckets"],
    "narrow-loads": ["invert_bytes"],
    "tensor-cores-idle": ["half_product_without_tensor_cores"],
    "no-reuse": ["convolve_from_global", "textbook_product"],
    "special-functions": ["sum_of_waves"],
}
# Half of their loads must come from DRAM, whatever is kept.
NO_TILE_HELPS = """
KERNEL(dot) {
  float sum = 0;
  for (int i = blockIdx.x * 256 + threadIdx.x; i < side; i += gridDim.x * 256) sum += a[i] * b[i];
  out[blockIdx.x * 256 + threadIdx.x] = sum;
}
KERNEL(by_vector) {
  float sum = 0;
  for (int k = 0; k < side; ++k) sum += a[k] * b[k * side + blockIdx.x * 256 + threadIdx.x];
  out[blockIdx.x * 256 + threadIdx.x] = sum;
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_the_planted_cause_leads_and_no_other_kernel_is_accused(tmp_path, architecture):
    texts = [(SOURCES / name).read_text() for name in ("kernels.cu", "textbook.cu")]
    (tmp_path / "all.cu").write_text("\n#undef KERNEL\n".join(texts) + NO_TILE_HELPS)
    subprocess.run(
        ["nvcc", "-cubin", f"-arch=sm_{architecture}", "all.cu"], cwd=tmp_path, check=True
    )
    findings = diagnosis.diagnose(diagnosis.load([tmp_path / "all.cubin"]))["findings"]
    leading = {finding["kernel"]: finding["tool"] for finding in reversed(findings)}
    assert leading == {kernel: tool for tool, kernels in LEADING.items() for kernel in kernels}
