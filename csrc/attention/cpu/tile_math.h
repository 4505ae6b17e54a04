// The arithmetic on tiles, which takes nearly all of the CPU kernel's time. It is compiled once for
// each instruction set; the rest of the kernel is compiled once and calls it through a table.
#pragma once

#include <cstdint>

#include "attention/attention.h"

namespace treefold::cpu {

// Floats in the widest vector. Arithmetic runs along rows, up to a multiple of this many columns.
inline constexpr int32_t kMaxLanes = 16;

// A view of float32 working memory. The columns that pad a row hold values of no meaning, which
// never reach the others.
struct Matrix {
  float* data;
  int32_t rows;
  int32_t columns;
  int64_t row_stride;
  int64_t column_stride = 1;  // only a product's left factor may have another

  [[nodiscard]] float& at(int32_t row, int32_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  [[nodiscard]] Matrix slice(int32_t first_row, int32_t count) const {
    return {&at(first_row, 0), count, columns, row_stride, column_stride};
  }
  [[nodiscard]] Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
};

// Rows of a caller's tensor.
struct Rows {
  void* data;
  int64_t stride;  // in elements
  DType dtype;
};

// The online softmax of a tile of queries, one a column. Logits are in base 2.
struct SoftmaxState {
  float* max;  // the largest logit so far; always finite
  float* sum;  // of 2^(logit - max)
  Matrix out;  // [value size, queries]: the values, summed with those weights
};

// What the backward pass knows of a tile's queries, one a row.
struct QueryStatistics {
  const float* lse;
  const float* delta;  // dO . O
};

struct TileMath {
  void (*load)(const Matrix& to, const Rows& from);
  void (*store)(const Rows& to, const Matrix& from);

  // c = scale * a b, and c += scale * a b.
  void (*multiply)(const Matrix& c, const Matrix& a, const Matrix& b, float scale);
  void (*multiply_add)(const Matrix& c, const Matrix& a, const Matrix& b, float scale);

  // logits = cap * tanh(logits / cap).
  void (*cap)(const Matrix& logits, float cap);

  // Turns logits [keys, queries] into weights, and brings the state to their new maximum.
  void (*advance_softmax)(const SoftmaxState& state, const Matrix& logits);

  // Turns logits [queries, keys] into probabilities, and the probabilities' gradient into that of
  // the logits before capping. `cap` is 0 for none.
  void (*differentiate_softmax)(const Matrix& logits, const Matrix& gradient,
                                const QueryStatistics& statistics, float cap);
};

extern const TileMath kBaselineMath;
extern const TileMath kAvx2Math;    // on x86-64
extern const TileMath kAvx512Math;  // on x86-64

}  // namespace treefold::cpu
