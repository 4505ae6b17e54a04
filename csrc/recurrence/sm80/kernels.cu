// Compiled once for each key size, so that a build can run in parallel.
#include "recurrence/gpu/launch.cuh"
#include "recurrence/sm80/panels.cuh"
#include "recurrence/sm80/unstaged.cuh"

namespace treefold::delta {
namespace {

template <class T>
Kernels ampere_kernels() {
  constexpr bool kFits = sizeof(T) == 2 && TREEFOLD_HEAD_SIZE <= 128;
  return kernels_of<std::conditional_t<kFits, AmperePanels<T>, UnstagedPanels<T>>,
                    TREEFOLD_HEAD_SIZE>();
}

}  // namespace

template <>
Kernels kernels<Family::kSm80, TREEFOLD_HEAD_SIZE>(DType dtype) {
  if (dtype == DType::kFloat32) return ampere_kernels<float>();
  return dtype == DType::kFloat16 ? ampere_kernels<__half>() : ampere_kernels<__nv_bfloat16>();
}

}  // namespace treefold::delta
