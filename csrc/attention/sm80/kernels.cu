// Compiled once for each head size, so that a build can run in parallel.
#include "attention/gpu/family.h"
#include "attention/sm80/backward.cuh"
#include "attention/sm80/config.h"
#include "attention/sm80/forward.cuh"

namespace treefold::sm80 {
namespace {

template <class T>
Kernels kernels_of() {
  return {forward_kernel<Config<T, TREEFOLD_HEAD_SIZE>>(),
          backward_kernel<Config<T, TREEFOLD_HEAD_SIZE>>()};
}

}  // namespace

template <>
Kernels kernels<TREEFOLD_HEAD_SIZE>(DType dtype) {
  if (dtype == DType::kFloat32) return kernels_of<float>();
  return dtype == DType::kFloat16 ? kernels_of<__half>() : kernels_of<__nv_bfloat16>();
}

}  // namespace treefold::sm80
