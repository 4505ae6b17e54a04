// What the projects that tune treefold's own kernels share: arrays, forests and a timing loop.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "forest/forest.h"
#include "gpu/runtime.h"

namespace treefold::bench {

using Element = __nv_bfloat16;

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

struct Groups {
  int32_t prompts;
  int32_t prompt_tokens;
  int32_t responses;
  int32_t response_tokens;
};

inline std::vector<RunShape> runs_of(const std::string& shape) {
  const std::map<std::string, Groups> shapes{{"n16-p8k", {1, 8192, 16, 2048}},
                                             {"n28-p4k", {1, 4096, 28, 2048}},
                                             {"n16-p32k", {1, 32768, 16, 2048}},
                                             {"small-groups", {16, 230, 8, 365}}};
  const Groups groups = shapes.at(shape);
  std::vector<RunShape> runs;
  for (int32_t prompt = 0; prompt < groups.prompts; ++prompt) {
    const auto parent = static_cast<int32_t>(runs.size());
    runs.push_back({kNone, groups.prompt_tokens});
    runs.insert(runs.end(), groups.responses, {parent, groups.response_tokens});
  }
  return runs;
}

template <class Run>
void print_times(Run run) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  gpu::check(cudaEventCreate(&start));
  gpu::check(cudaEventCreate(&stop));
  // The clock falls when the card meets its power limit, so the first calls do not count.
  constexpr float kWarmingMs = 200;
  constexpr float kTimedMs = 300;
  for (float spent = 0, ms = 0; spent < kWarmingMs + kTimedMs; spent += ms) {
    gpu::check(cudaEventRecord(start));
    run();
    gpu::check(cudaEventRecord(stop));
    gpu::check(cudaEventSynchronize(stop));
    gpu::check(cudaEventElapsedTime(&ms, start, stop));
    if (spent > kWarmingMs) std::printf("time_ms: %.4f\n", ms);
  }
}

}  // namespace treefold::bench
