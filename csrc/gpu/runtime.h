// The little of the CUDA runtime that host code needs. Failures throw std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace treefold::gpu {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

// The driver's own functions need this in a new thread, such as autograd's.
inline void bind_context() { check(cudaSetDevice(current_device())); }

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

#ifdef __CUDACC__
// Every kCluster neighbouring blocks form a cluster.
template <int kCluster = 1, class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Parameters&... parameters) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("too many tokens times heads for one launch");
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kCluster, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                  stream,       &cluster,      kCluster > 1};
  check(cudaLaunchKernelEx(&config, kernel, parameters...));
}
#endif

}  // namespace treefold::gpu
