// Tiles in shared memory, filled by cp.async.
#pragma once

#include "attention/gpu/kernel.h"
#include "gpu/sm80/instructions.cuh"

namespace treefold::sm80 {

// Until the copies of all the block's threads have landed, and all have come this far.
TREEFOLD_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <class T, int kRows, int kColumns>
struct alignas(16) Tile {
  static constexpr int kVector = 16 / sizeof(T);

  T values[kRows][kColumns + kVector];  // padded, so that eight rows lie in different banks

  // Rows of `size` columns from `source(row)`; the rest, and the rows from `count` on, are zeros.
  template <int kThreads, class Source>
  TREEFOLD_DEVICE void load(int count, int size, Source source) {
    constexpr int kRowThreads = 8;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / kRowThreads) {
      const int row = first + threadIdx.x / kRowThreads;
      if (kRows % (kThreads / kRowThreads) != 0 && row >= kRows) break;
      const T* const global = source(row);
#pragma unroll
      for (int base = 0; base < kColumns; base += kRowThreads * kVector) {
        const int column = base + threadIdx.x % kRowThreads * kVector;
        start_copy(&values[row][column], global + column, row < count && column < size);
      }
    }
  }

  // A query tile's rows of bundled heads.
  template <int kThreads>
  TREEFOLD_DEVICE void load_queries(const Tensor& tensor, const Rows& rows, int query, int bundle,
                                    int size) {
    load<kThreads>((rows.queries() - query) * rows.bundle(), size, [&](int row) {
      return row_of<T>(tensor, query + rows.token(row), rows.head(bundle, row));
    });
  }

  // The keys or values from token `begin`, up to the end of the tensor that holds that token.
  template <int kThreads>
  TREEFOLD_DEVICE void load_keys(const Tensor& own, const Tensor& context, const Rows& rows,
                                 int begin, int head, int size) {
    const bool in_context = begin < rows.context;
    const T* const first =
        in_context ? row_of<T>(context, begin, head) : row_of<T>(own, begin - rows.context, head);
    const int64_t stride = in_context ? context.token_stride : own.token_stride;
    load<kThreads>((in_context ? rows.context : rows.tokens) - begin, size,
                   [&](int row) { return first + row * stride; });
  }

  // Writes a warp's 16 rows.
  TREEFOLD_DEVICE void store(const Operand<T, kColumns>& operand, int warp_row) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      using Layout = Fragment<kColumns>;
      T* const pair = &values[warp_row + fragment_row(Layout::half_of(i))][Layout::column_of(i)];
      if constexpr (std::is_same_v<T, float>) {
        *reinterpret_cast<float2*>(pair) = {operand.values[i], operand.values[i + 1]};
      } else {
        *reinterpret_cast<uint32_t*>(pair) = operand.pairs[i / 2];
      }
    }
  }
};

}  // namespace treefold::sm80
