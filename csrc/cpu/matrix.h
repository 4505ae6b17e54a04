// Float32 working memory, and the rows of a caller's tensor that are loaded into it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tensor.h"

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

// Always inlined, so that the files compiled for each instruction set may call it.
[[gnu::always_inline]] inline float* row_of(const Matrix& matrix, int32_t row) {
  return matrix.data + row * matrix.row_stride;
}

// Rows of a caller's tensor.
struct Rows {
  void* data;
  int64_t stride;  // in elements
  DType dtype;
};

// Memory for `count` matrices of up to the given size, at first all zero.
class Buffer {
 public:
  Buffer(int32_t rows, int32_t columns, int64_t count = 1);

  [[nodiscard]] Matrix matrix(int32_t rows, int32_t columns, int64_t index = 0);

 private:
  struct alignas(kMaxLanes * sizeof(float)) Line {
    std::array<float, kMaxLanes> values;
  };

  int64_t lines_per_row_;
  int64_t lines_per_matrix_;
  std::vector<Line> lines_;
};

// One head's rows of a tensor, from `row` and `column` on.
Rows rows_of(const Tensor& tensor, DType dtype, int32_t row, int32_t head, int32_t column = 0);

void fill(const Matrix& matrix, float value);
void copy(const Matrix& to, const Matrix& from);
void add(const Matrix& to, const Matrix& from);

}  // namespace treefold::cpu
