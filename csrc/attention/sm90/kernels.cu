// Compiled once for each head size, so that a build can run in parallel.
#include "attention/gpu/family.h"
#include "attention/sm90/backward.cuh"
#include "attention/sm90/config.h"
#include "attention/sm90/forward.cuh"

namespace treefold::sm90 {
namespace {

template <class T>
Kernels kernels_of() {
  using Usual = Config<T, TREEFOLD_HEAD_SIZE>;
  using Deterministic = Config<T, TREEFOLD_HEAD_SIZE, !Usual::kBackward.staged>;
  return {forward_kernel<Usual>(), backward_kernel<Usual>(), backward_kernel<Deterministic>()};
}

}  // namespace

template <>
Kernels kernels<TREEFOLD_HEAD_SIZE>(DType dtype) {
  return dtype == DType::kFloat16 ? kernels_of<__half>() : kernels_of<__nv_bfloat16>();
}

}  // namespace treefold::sm90
