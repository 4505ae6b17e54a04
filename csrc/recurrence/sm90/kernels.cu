// Compiled once for each key size, so that a build can run in parallel.
#include "recurrence/gpu/launch.cuh"
#include "recurrence/sm90/panels.cuh"

namespace treefold::delta {

template <>
Kernels kernels<Family::kSm90, TREEFOLD_HEAD_SIZE>(DType dtype) {
  return dtype == DType::kFloat16 ? kernels_of<HopperPanels<__half>, TREEFOLD_HEAD_SIZE>()
                                  : kernels_of<HopperPanels<__nv_bfloat16>, TREEFOLD_HEAD_SIZE>();
}

}  // namespace treefold::delta
