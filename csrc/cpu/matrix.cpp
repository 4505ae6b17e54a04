#include "cpu/matrix.h"

#include <algorithm>
#include <cstddef>

namespace treefold::cpu {

// An odd number of cache lines a row spreads each column over all the cache's sets.
Buffer::Buffer(int32_t rows, int32_t columns, int64_t count)
    : lines_per_row_(((columns + kMaxLanes - 1) / kMaxLanes) | 1),
      lines_per_matrix_(rows * lines_per_row_),
      lines_(count * lines_per_matrix_) {}

Matrix Buffer::matrix(int32_t rows, int32_t columns, int64_t index) {
  auto* data = reinterpret_cast<float*>(&lines_[index * lines_per_matrix_]);
  return {data, rows, columns, lines_per_row_ * kMaxLanes};
}

Rows rows_of(const Tensor& tensor, DType dtype, int32_t row, int32_t head, int32_t column) {
  const int64_t element_bytes = dtype == DType::kFloat32 ? 4 : 2;
  const int64_t offset = row * tensor.token_stride + head * tensor.head_stride + column;
  return {static_cast<std::byte*>(tensor.data) + offset * element_bytes, tensor.token_stride,
          dtype};
}

void fill(const Matrix& matrix, float value) {
  for (int32_t row = 0; row < matrix.rows; ++row) {
    std::fill_n(&matrix.at(row, 0), matrix.columns, value);
  }
}

void copy(const Matrix& to, const Matrix& from) {
  for (int32_t row = 0; row < to.rows; ++row) {
    for (int32_t column = 0; column < to.columns; ++column) {
      to.at(row, column) = from.at(row, column);
    }
  }
}

void add(const Matrix& to, const Matrix& from) {
  for (int32_t row = 0; row < to.rows; ++row) {
    for (int32_t column = 0; column < to.columns; ++column) {
      to.at(row, column) += from.at(row, column);
    }
  }
}

}  // namespace treefold::cpu
