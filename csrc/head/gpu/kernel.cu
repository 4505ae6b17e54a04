// A block takes a row, and reads each of its logits once. Both passes are bound by memory.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <stdexcept>

#include "gpu/runtime.h"
#include "head/gpu/kernel.h"
#include "head/row.h"

namespace treefold::gpu {
namespace {

using head::Chunk;

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLoadBytes = 16;
constexpr int kLoadsInFlight = 4;  // of each thread, to hide the memory's latency

struct Math {
  using Real = float;
  __device__ static float splat(float x) { return x; }
  __device__ static float first_lane(float x) { return x; }
  __device__ static float exp2(float x) { return exp2f(x); }
  __device__ static float tanh(float x) { return tanhf(x); }
  __device__ static float log2(float x) { return log2f(x); }
};

using State = head::SoftmaxState<Math>;

// Neighbours in a row, which one instruction loads or stores.
template <class Element, int kCount>
struct alignas(kCount * sizeof(Element)) Group {
  Element elements[kCount];
};

// A group is copied as one of these, for the compiler may copy a struct member by member.
template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class Element, int kCount>
__device__ __forceinline__ void store(Element* to, const Group<Element, kCount>& group) {
  if constexpr (kCount == 1) {
    *to = group.elements[0];
  } else {
    *reinterpret_cast<uint4*>(to) = same_bits<uint4>(group);
  }
}

__device__ head::Thread this_thread() { return {static_cast<int32_t>(threadIdx.x), kThreads}; }

// Calls visit(column, group) for this thread's share of a row. The row may start and end anywhere:
// the elements outside its aligned body come one by one.
template <class Element, class Visit>
__device__ __forceinline__ void for_each_group(const Element* row, int columns,
                                               const Visit& visit) {
  constexpr int kCount = kLoadBytes / sizeof(Element);
  const int thread = this_thread().index;
  const int to_aligned = -reinterpret_cast<uintptr_t>(row) % kLoadBytes / sizeof(Element);
  const int begin = min(to_aligned, columns);
  const int groups = (columns - begin) / kCount;
  const int end = begin + groups * kCount;

  if (thread < begin) visit(thread, Group<Element, 1>{row[thread]});
  const auto* body = reinterpret_cast<const uint4*>(row + begin);
  for (int first = thread; first < groups; first += kLoadsInFlight * kThreads) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int group = first + i * kThreads;
      if (group < groups) loaded[i] = body[group];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int group = first + i * kThreads;
      if (group < groups)
        visit(begin + group * kCount, same_bits<Group<Element, kCount>>(loaded[i]));
    }
  }
  if (thread < columns - end) visit(end + thread, Group<Element, 1>{row[end + thread]});
}

// The merged states of all threads, the same in each.
template <class Row>
__device__ __forceinline__ State merge_block(const Row& row, State state) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const auto swapped = [&](float x) { return __shfl_xor_sync(~0U, x, distance); };
    row.merge(state, {swapped(state.max), swapped(state.sum), swapped(state.moment)});
  }
  __shared__ float3 warps[kWarps];
  if (threadIdx.x % kWarpSize == 0) {
    warps[threadIdx.x / kWarpSize] = {state.max, state.sum, state.moment};
  }
  __syncthreads();
  State all;
  for (const float3 warp : warps) row.merge(all, {warp.x, warp.y, warp.z});
  return all;
}

template <class Element, bool kCapped>
__global__ __launch_bounds__(kThreads) void head_forward_kernel(Chunk chunk, head::Scores scores) {
  const head::Row<Math, kCapped> row(chunk, blockIdx.x);
  const Element* logits = static_cast<const Element*>(chunk.logits) + blockIdx.x * chunk.stride;

  State state;
  for_each_group(logits, chunk.vocabulary, [&]<int kCount>(int, Group<Element, kCount> group) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = row.value(static_cast<float>(group.elements[i]));
    row.add(state, values);
  });
  row.write_scores(merge_block(row, state), scores, this_thread(),
                   [&](int64_t id) { return static_cast<float>(logits[id]); });
}

template <class Element, bool kCapped>
__global__ __launch_bounds__(kThreads) void head_backward_kernel(Chunk chunk,
                                                                 head::Gradients gradients) {
  const typename head::Row<Math, kCapped>::Gradient gradient({chunk, blockIdx.x}, gradients.scores);
  const Element* logits = static_cast<const Element*>(chunk.logits) + blockIdx.x * chunk.stride;
  Element* out = static_cast<Element*>(gradients.logits) + blockIdx.x * chunk.stride;

  for_each_group(logits, chunk.vocabulary, [&](int column, auto group) {
#pragma unroll
    for (Element& x : group.elements) x = static_cast<Element>(gradient.of(static_cast<float>(x)));
    store(out + column, group);
  });
  __syncthreads();  // the targets' gradients replace what other threads have just written
  gradient.write_targets(this_thread(),
                         [&](int64_t id, float x) { out[id] = static_cast<Element>(x); });
}

struct Kernels {
  void (*forward)(Chunk, head::Scores);
  void (*backward)(Chunk, head::Gradients);
};

template <class Element>
Kernels kernels_of(bool capped) {
  if (capped) return {head_forward_kernel<Element, true>, head_backward_kernel<Element, true>};
  return {head_forward_kernel<Element, false>, head_backward_kernel<Element, false>};
}

Kernels find_kernels(const Chunk& chunk) {
  const bool capped = chunk.cap > 0;
  if (chunk.dtype == DType::kBFloat16) return kernels_of<__nv_bfloat16>(capped);
  if (chunk.dtype == DType::kFloat16) return kernels_of<__half>(capped);
  return kernels_of<float>(capped);
}

}  // namespace

void head_forward(const Chunk& chunk, const head::Scores& scores, cudaStream_t stream) {
  launch(find_kernels(chunk).forward, chunk.rows, kThreads, 0, stream, chunk, scores);
}

void head_backward(const Chunk& chunk, const head::Gradients& gradients, cudaStream_t stream) {
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(gradients.logits) - reinterpret_cast<uintptr_t>(chunk.logits);
  if (distance % kLoadBytes != 0) {
    throw std::invalid_argument("logits: are not aligned as their gradient is");
  }
  launch(find_kernels(chunk).backward, chunk.rows, kThreads, 0, stream, chunk, gradients);
}

}  // namespace treefold::gpu
