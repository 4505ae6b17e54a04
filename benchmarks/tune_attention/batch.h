// A forest with random inputs on the GPU, and room for attention's results.
#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <vector>

#include "attention/gpu/passes.h"
#include "gpu/runtime.h"

namespace treefold::bench {

using Element = __nv_bfloat16;
inline constexpr Heads kHeads{32, 8, HEAD_SIZE, HEAD_SIZE};

template <class T>
class Array {
 public:
  explicit Array(size_t size) : size_(size) {
    T* data = nullptr;
    gpu::check(cudaMalloc(&data, size * sizeof(T)));
    data_.reset(data);
    gpu::check(cudaMemset(data, 0, size * sizeof(T)));
  }

  explicit Array(const std::vector<T>& values) : Array(values.size()) {
    gpu::check(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
  }

  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return size_; }

  [[nodiscard]] std::vector<T> on_host() const {
    std::vector<T> values(size_);
    gpu::check(cudaMemcpy(values.data(), data(), size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  std::unique_ptr<T, decltype(&cudaFree)> data_{nullptr, cudaFree};
  size_t size_;
};

template <class Tables>
Array<std::byte> upload(const Tables& tables) {
  std::vector<std::byte> bytes(tables.table_bytes());
  tables.write_tables(bytes.data());
  return Array(bytes);
}

// Normal numbers, by the Box-Muller transform of SplitMix64.
static __global__ void fill_normal(Element* values, size_t size, uint64_t seed) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  uint64_t bits = (index + (seed << 40)) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  const float turn = static_cast<float>(bits >> 16 & 0xffffff) * 0x1p-23F;
  if (index < size) values[index] = radius * cospif(turn);
}

struct Batch {
  Forest forest;
  size_t queries = static_cast<size_t>(forest.tokens()) * kHeads.queries;
  size_t keys = static_cast<size_t>(forest.tokens()) * kHeads.keys;
  Array<Element> q{queries * HEAD_SIZE}, k{keys * HEAD_SIZE}, v{k.size()}, out{q.size()};
  Array<Element> d_q{q.size()}, d_k{k.size()}, d_v{k.size()}, d_out{q.size()};
  Array<float> log_sums{queries};

  explicit Batch(const std::vector<RunShape>& runs) : forest(runs) {
    uint64_t seed = 0;
    for (const Array<Element>* input : {&q, &k, &v, &d_out}) {
      fill_normal<<<input->size() / 256 + 1, 256>>>(input->data(), input->size(), ++seed);
    }
  }

  [[nodiscard]] Attention attention() const {
    return {DType::kBFloat16,
            kHeads,
            1 / std::sqrt(float{HEAD_SIZE}),
            0,
            nullptr,
            view(q),
            {view(k), view(v)},
            view(out),
            log_sums.data()};
  }

  [[nodiscard]] Gradients gradients() const {
    return {view(d_out), view(d_q), {view(d_k), view(d_v)}, nullptr};
  }

  [[nodiscard]] Tensor view(const Array<Element>& array) const {
    return {array.data(), static_cast<int64_t>(array.size()) / forest.tokens(), HEAD_SIZE};
  }
};

}  // namespace treefold::bench
