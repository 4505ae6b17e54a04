// cp.async, ldmatrix and mma.sync, which Ampere and every later card have.
#pragma once

#include "gpu/fragment.cuh"

namespace treefold::sm80 {

using namespace gpu;

// The most that a block gets on the L40S, RTX and other cards with the least.
inline constexpr int kSharedBytes = 99 * 1024;

// Starts copying 16 bytes, or writing zeros without reading anything.
TREEFOLD_DEVICE void start_copy(void* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(exists ? 16 : 0)
               : "memory");
}

// Four 8x8 matrices of 16 bits. Lanes 0 to 7 point to the rows of the first, and so on.
template <bool kTransposed>
TREEFOLD_DEVICE void read_matrices(uint32_t* r, const void* row) {
  const uint32_t address = shared_address(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  }
}

#define TREEFOLD_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// The 16 columns of `d` from `column` += a b, over 16 terms.
template <class T, int kColumns>
TREEFOLD_DEVICE void multiply_blocks(Fragment<kColumns>& sums, int column, const uint32_t* a,
                                     const uint32_t* b) {
#pragma unroll
  for (int half = 0; half < 2; ++half, b += 2) {
    float* const d = sums.values + column / 2 + 4 * half;
    if constexpr (std::is_same_v<T, __half>) {
      TREEFOLD_MMA("f16");
    } else {
      TREEFOLD_MMA("bf16");
    }
  }
}

#undef TREEFOLD_MMA

TREEFOLD_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// d += a b for a 16x8 block over 8 terms. kExact makes it nearly as exact as float32: each value is
// split into two of tf32's, and the sum is rounded outside the tensor cores, which would truncate.
template <bool kExact>
TREEFOLD_DEVICE void add_float_block(float* d, const float (&a)[4], const float (&b)[2]) {
  const auto part = [](float value, bool low) {
    return round_to_tf32(low ? value - __uint_as_float(round_to_tf32(value)) : value);
  };
  float fresh[4] = {};
  float* const sums = kExact ? fresh : d;
#pragma unroll
  for (int pass = kExact ? 0 : 2; pass < 3; ++pass) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(part(a[0], pass == 0)), "r"(part(a[1], pass == 0)), "r"(part(a[2], pass == 0)),
          "r"(part(a[3], pass == 0)), "r"(part(b[0], pass == 1)), "r"(part(b[1], pass == 1)));
  }
#pragma unroll
  for (int i = 0; i < (kExact ? 4 : 0); ++i) d[i] += fresh[i];
}

// `a` times the square matrix `b(term, column)`. mma.sync wants terms t and t + 4 of eight from a
// thread. It gets 2t and 2t + 1, which is what a fragment holds, on both sides.
template <bool kExact, int kSize, class Right>
TREEFOLD_DEVICE Fragment<kSize> float_product(const Fragment<kSize>& a, Right b) {
  Fragment<kSize> d;
  d.clear();
#pragma unroll
  for (int depth = 0; depth < kSize; depth += 8) {
    const float* const four = a.values + depth / 2;
    const int term = depth + lane() % 4 * 2;
#pragma unroll
    for (int column = 0; column < kSize; column += 8) {
      const int own = column + lane() / 4;
      add_float_block<kExact>(d.values + column / 2, {four[0], four[2], four[1], four[3]},
                              {b(term, own), b(term + 1, own)});
    }
  }
  return d;
}

}  // namespace treefold::sm80
