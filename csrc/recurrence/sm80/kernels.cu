// Compiled once for each key size, so that a build can run in parallel.
#include "recurrence/gpu/launch.cuh"
#include "recurrence/sm80/panels.cuh"
#include "recurrence/sm80/unstaged.cuh"

namespace treefold::delta {
namespace {

constexpr int kKeySize = TREEFOLD_HEAD_SIZE;

template <class T>
Kernels ampere_kernels() {
  return kernels_of<AmperePanels<T>, kKeySize,
                    std::conditional_t<kKeySize <= 128, AmperePanels<T>, UnstagedPanels<T>>>();
}

}  // namespace

template <>
Kernels kernels<Family::kSm80, kKeySize>(DType dtype) {
  if (dtype == DType::kFloat32) return kernels_of<UnstagedPanels<float>, kKeySize>();
  return dtype == DType::kFloat16 ? ampere_kernels<__half>() : ampere_kernels<__nv_bfloat16>();
}

}  // namespace treefold::delta
