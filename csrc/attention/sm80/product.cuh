// A warp's matrix products in 16 bits, on mma.sync. Each adds to `d`.
#pragma once

#include "attention/sm80/tile.cuh"

namespace treefold::sm80 {

template <class T>
concept Half = sizeof(T) == 2;

// The four 8x8 quarters of a 16x16 block, down first or across first.
template <bool kAcross, bool kTransposed, class Tile>
TREEFOLD_DEVICE void read_block(uint32_t (&r)[4], const Tile& tile, int top, int left) {
  const int first = lane() / 8 % 2 * 8;
  const int second = lane() / 16 * 8;
  const uint32_t address =
      shared_address(&tile.values[top + lane() % 8 + (kAcross ? second : first)]
                                 [left + (kAcross ? first : second)]);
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

// d += a b^T, for the kBlocks times 16 rows of `a` from `row`.
template <Half T, int kBlocks, int kColumns, int kRows, int kDepth>
TREEFOLD_DEVICE void add_row_products(Fragment<kColumns> (&d)[kBlocks],
                                      const Tile<T, kRows, kDepth>& a, int row,
                                      const Tile<T, kColumns, kDepth>& b) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t left[kBlocks][4];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) read_block<false, false>(left[i], a, row + 16 * i, depth);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right[4];
      read_block<true, false>(right, b, column, depth);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) multiply_blocks<T>(d[i], column, left[i], right);
    }
  }
}

// d += a b, with `a` in registers.
template <Half T, int kBlocks, int kColumns, int kDepth>
TREEFOLD_DEVICE void add_product(Fragment<kColumns> (&d)[kBlocks],
                                 const Operand<T, kDepth> (&a)[kBlocks],
                                 const Tile<T, kDepth, kColumns>& b) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right[4];
      read_block<false, true>(right, b, depth, column);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        multiply_blocks<T>(d[i], column, a[i].pairs + depth / 4, right);
      }
    }
  }
}

// d += a^T b, for the 16 columns of `a` from `first`.
template <Half T, int kColumns, int kDepth, int kWidth>
TREEFOLD_DEVICE void add_column_products(Fragment<kColumns>& d, const Tile<T, kDepth, kWidth>& a,
                                         int first, const Tile<T, kDepth, kColumns>& b) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t left[4];
    read_block<true, true>(left, a, depth, first);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right[4];
      read_block<false, true>(right, b, depth, column);
      multiply_blocks<T>(d, column, left, right);
    }
  }
}

}  // namespace treefold::sm80
