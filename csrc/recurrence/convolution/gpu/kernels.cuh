// The convolution's kernels. A thread is a worker, and a block takes neighbouring channels of one
// entry in a table. They need no shared memory, and are bound by the device's memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "recurrence/convolution/gpu/config.h"
#include "recurrence/convolution/worker.h"

namespace treefold::convolution {

// What one instruction loads or stores. The compiler may copy a struct member by member.
template <int kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <class Number, int kChannels>
struct GpuLanes {
  using Element = Number;
  using Real = Pack<float, kChannels>;
  using Raw = Word<kChannels * sizeof(Element)>;
  static_assert(sizeof(Raw) == kChannels * sizeof(Element));

  int32_t first;

  [[nodiscard]] __device__ Raw fetch(const Element* row) const {
    return *reinterpret_cast<const Raw*>(row + first);
  }

  __device__ static Real widen(Raw raw) {
    Real value;
    if constexpr (std::is_same_v<Element, __nv_bfloat16> && kChannels > 1) {
      uint32_t pairs[kChannels / 2];  // one instruction an element; a cast takes up to two
      memcpy(pairs, &raw, sizeof(raw));
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        value.parts[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff'0000 : pairs[i / 2] << 16);
      }
    } else {
      Element elements[kChannels];
      memcpy(elements, &raw, sizeof(raw));
#pragma unroll
      for (int i = 0; i < kChannels; ++i) value.parts[i] = static_cast<float>(elements[i]);
    }
    return value;
  }

  __device__ void put(Element* row, const Real& value) const {
    Element elements[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) elements[i] = static_cast<Element>(value.parts[i]);
    Raw raw;
    memcpy(&raw, elements, sizeof(raw));
    *reinterpret_cast<Raw*>(row + first) = raw;
  }

  [[nodiscard]] __device__ Real load(const float* row) const {
    Floats words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const Floats*>(row + first)[i];
    Real value;
    memcpy(&value, words, sizeof(value));
    return value;
  }

  __device__ void store(float* row, const Real& value) const {
    Floats words[kWords];
    memcpy(words, &value, sizeof(value));
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Floats*>(row + first)[i] = words[i];
  }

  // No other thread adds here. An atomic only spares this one the wait for a load.
  __device__ void add(float* row, const Real& value) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) atomicAdd(row + first + i, value.parts[i]);
  }

  __device__ static float sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

 private:
  using Floats = Word<sizeof(Real)>;
  static constexpr int kWords = sizeof(Real) / sizeof(Floats);
};

constexpr int32_t blocks_across(int32_t channels, int32_t of_thread) {
  return (channels + kThreads * of_thread - 1) / (kThreads * of_thread);
}

// Calls work(rows, index of the block's entry), unless the thread lies past the last channel.
template <class Element, int kChannels, class Work>
__device__ __forceinline__ void as_worker(const Inputs& inputs, const Tables& tables,
                                          const Work& work) {
  const uint32_t across = blocks_across(inputs.channels, kChannels);
  const auto first =
      static_cast<int32_t>((blockIdx.x % across * kThreads + threadIdx.x) * kChannels);
  if (first >= inputs.channels) return;
  work(Rows<GpuLanes<Element, kChannels>>{{first}, inputs, tables}, blockIdx.x / across);
}

template <template <class, int, int, bool> class Pass, class Element, class Config, bool kSilu,
          class Outputs>
__global__ __launch_bounds__(kThreads,
                             Config::kBlocks) void convolution_kernel(const Inputs inputs,
                                                                      const Tables tables,
                                                                      const Outputs outputs) {
  as_worker<Element, Config::kChannels>(
      inputs, tables, [&]<class Lanes>(const Rows<Lanes>& rows, uint32_t span) {
        Pass<Lanes, Config::kTaps, Config::kBatch, kSilu>(rows, outputs).run(tables.spans[span]);
      });
}

template <class Element>
__global__ void convolution_leaving_kernel(const Inputs inputs, const Tables tables,
                                           const Results results) {
  as_worker<Element, 1>(inputs, tables,
                        [&](const auto& rows, uint32_t row) { rows.copy_leaving(row, results); });
}

template <class Element, int kChannels>
__global__ void convolution_sum_kernel(const Inputs inputs, const Tables tables,
                                       const Gradients gradients) {
  as_worker<Element, kChannels>(inputs, tables,
                                [&](const auto& rows, uint32_t sum) { rows.sum(sum, gradients); });
}

}  // namespace treefold::convolution
