// The little of the CUDA runtime that host code needs. Failures throw std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace treefold::gpu {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

#ifdef __CUDACC__
template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Parameters&... parameters) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("q: too many tokens times heads");
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  kernel<<<blocks, threads, shared_bytes, stream>>>(parameters...);
  check(cudaGetLastError());
}
#endif

}  // namespace treefold::gpu
