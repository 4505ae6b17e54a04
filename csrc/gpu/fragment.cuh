// A warp's 16 rows of a matrix product, in registers. mma.sync and wgmma lay these out alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "tensor.h"

#define TREEFOLD_DEVICE __device__ __forceinline__

namespace treefold::gpu {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpRows = 16;
inline constexpr unsigned kAllLanes = 0xffffffff;

TREEFOLD_DEVICE int lane() { return threadIdx.x % kWarpThreads; }

// The shuffle tells the compiler that all lanes agree, which frees it to use uniform registers.
TREEFOLD_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
TREEFOLD_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpThreads); }

// All of the block's dynamic shared memory, aligned as swizzled tiles need.
extern __shared__ __align__(1024) uint8_t shared_bytes[];

template <class Layout>
TREEFOLD_DEVICE Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(shared_bytes);
}

TREEFOLD_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A thread holds two rows, and two adjacent columns out of every eight. The four threads of a
// quad share their rows.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  static TREEFOLD_DEVICE constexpr int half_of(int index) { return index / 2 % 2; }
  static TREEFOLD_DEVICE constexpr int column_offset(int index) {
    return index / 4 * 8 + index % 2;
  }
  static TREEFOLD_DEVICE int column_of(int index) { return lane() % 4 * 2 + column_offset(index); }

  TREEFOLD_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = 0;
  }

  TREEFOLD_DEVICE float& operator[](int index) { return values[index]; }
  TREEFOLD_DEVICE float operator[](int index) const { return values[index]; }

  // Four registers at a time: the order in which float32 sums lie in memory, lane by lane.
  TREEFOLD_DEVICE float4 quad(int index) const {
    return {values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]};
  }
  TREEFOLD_DEVICE void set_quad(int index, float4 other) {
    values[4 * index] = other.x;
    values[4 * index + 1] = other.y;
    values[4 * index + 2] = other.z;
    values[4 * index + 3] = other.w;
  }
  TREEFOLD_DEVICE void add_quad(int index, float4 other) {
    values[4 * index] += other.x;
    values[4 * index + 1] += other.y;
    values[4 * index + 2] += other.z;
    values[4 * index + 3] += other.w;
  }

  TREEFOLD_DEVICE void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= factors[half_of(i)];
  }
};

// The row, out of the warp's 16, of the thread's first or second half.
TREEFOLD_DEVICE int fragment_row(int half) { return lane() / 4 + 8 * half; }

template <class T>
TREEFOLD_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A Fragment in 16 bits. Every four registers are the left operand of one step of a product.
template <class T, int kColumns>
struct Operand {
  uint32_t pairs[kColumns / 4];

  TREEFOLD_DEVICE void round_from(const Fragment<kColumns>& fragment) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = round_pair<T>(fragment[2 * i], fragment[2 * i + 1]);
    }
  }

  // By a Fragment's index.
  TREEFOLD_DEVICE float operator[](int index) const {
    const uint32_t pair = pairs[index / 2];
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(index % 2 == 0 ? pair : pair >> 16));
    } else {
      return __uint_as_float(index % 2 == 0 ? pair << 16 : pair & 0xffff0000);
    }
  }
};

template <int kColumns>
struct Operand<float, kColumns> {
  Fragment<kColumns> values;

  TREEFOLD_DEVICE void round_from(const Fragment<kColumns>& fragment) { values = fragment; }
};

template <class T>
TREEFOLD_DEVICE T* row_of(const Tensor& tensor, int token, int head) {
  return static_cast<T*>(tensor.data) + token * tensor.token_stride + head * tensor.head_stride;
}

// Writes the first `columns` of one of the thread's rows, times `factor`. The whole warp calls
// this; a row that must not be written passes 0 columns.
template <class T, int kColumns>
TREEFOLD_DEVICE void store_row(const Fragment<kColumns>& fragment, int half, float factor, T* row,
                               int columns) {
  const auto value = [&](int block, int i) { return fragment[4 * block + 2 * half + i] * factor; };
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const int column = 8 * block + lane() % 4 * 2;
      if (column < columns) {
        *reinterpret_cast<float2*>(row + column) = {value(block, 0), value(block, 1)};
      }
    }
  } else {
    // Neighbours swap a pair, so that a quad writes whole 32-byte sectors.
    const bool odd = lane() % 2;
    const int offset = odd * 8 + (lane() & 2) * 2;
#pragma unroll
    for (int block = 0; block < kColumns / 8; block += 2) {
      const uint32_t left = round_pair<T>(value(block, 0), value(block, 1));
      const uint32_t right = round_pair<T>(value(block + 1, 0), value(block + 1, 1));
      const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      // Predicated by hand: the compiler would branch around every store.
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(
              row + offset + 8 * block),
          "r"(odd ? swapped : left), "r"(odd ? right : swapped), "r"(8 * block),
          "r"(columns - offset));
    }
  }
}

}  // namespace treefold::gpu
