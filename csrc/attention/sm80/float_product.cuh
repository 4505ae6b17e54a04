// The products of product.cuh in float32, by plain multiply-adds: exact, and far slower.
#pragma once

#include "attention/sm80/tile.cuh"

namespace treefold::sm80 {

// d += left(row, term) right(term, column), summed in groups to keep the rounding error small.
template <int kDepth, int kColumns, class Left, class Right>
TREEFOLD_DEVICE void add_terms(Fragment<kColumns>& d, Left left, Right right) {
  constexpr int kGroup = 16;
#pragma unroll 1
  for (int first = 0; first < kDepth; first += kGroup) {
    float factors[2][kGroup];
#pragma unroll
    for (int i = 0; i < 2 * kGroup; ++i) factors[i % 2][i / 2] = left(i % 2, first + i / 2);
#pragma unroll
    for (int i = 0; i < d.kSize; ++i) {
      float sum = 0;
#pragma unroll
      for (int term = 0; term < kGroup; ++term) {
        sum = fmaf(factors[d.half_of(i)][term], right(first + term, d.column_of(i)), sum);
      }
      d[i] += sum;
    }
  }
}

template <int kColumns, int kRows, int kDepth>
TREEFOLD_DEVICE void add_row_products(Fragment<kColumns> (&d)[1],
                                      const Tile<float, kRows, kDepth>& a, int row,
                                      const Tile<float, kColumns, kDepth>& b) {
  add_terms<kDepth>(
      d[0], [&](int half, int term) { return a.values[row + fragment_row(half)][term]; },
      [&](int term, int column) { return b.values[column][term]; });
}

template <int kColumns, int kWidth>
TREEFOLD_DEVICE void add_product(Fragment<kColumns> (&d)[1], const Operand<float, 16> (&a)[1],
                                 const Tile<float, 16, kWidth>& b, int first = 0) {
  const auto from_quad = [&](int half, int term) {
    return __shfl_sync(kAllLanes, a[0].values[term / 8 * 4 + 2 * half + term % 2], term % 8 / 2, 4);
  };
  add_terms<16>(d[0], from_quad,
                [&](int term, int column) { return b.values[term][first + column]; });
}

template <int kColumns, int kDepth, int kWidth>
TREEFOLD_DEVICE void add_column_products(Fragment<kColumns>& d,
                                         const Tile<float, kDepth, kWidth>& a, int first,
                                         const Tile<float, kDepth, kColumns>& b) {
  add_terms<kDepth>(
      d, [&](int half, int term) { return a.values[term][first + fragment_row(half)]; },
      [&](int term, int column) { return b.values[term][column]; });
}

}  // namespace treefold::sm80
