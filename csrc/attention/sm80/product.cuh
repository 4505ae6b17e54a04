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
  read_matrices<kTransposed>(r, &tile.values[top + lane() % 8 + (kAcross ? second : first)]
                                            [left + (kAcross ? first : second)]);
}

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

// d += a b, with `a` in registers, for the columns of `b` from `first`.
template <Half T, int kBlocks, int kColumns, int kDepth, int kWidth>
TREEFOLD_DEVICE void add_product(Fragment<kColumns> (&d)[kBlocks],
                                 const Operand<T, kDepth> (&a)[kBlocks],
                                 const Tile<T, kDepth, kWidth>& b, int first = 0) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t right[4];
      read_block<false, true>(right, b, depth, first + column);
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
