#include "cpu/matrix_math.h"

#include <array>
#include <cstring>

#include "cpu/vector.h"

namespace treefold::cpu {
namespace {

static_assert(kMaxLanes % kLanes == 0);

template <typename Function>
void with_format(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(Float32{});
    case DType::kBFloat16:
      return function(BFloat16{});
    case DType::kFloat16:
      return function(Float16{});
  }
}

// Calls function(column, count) for each vector of a row. All counts but the last are constants.
template <typename Function>
void for_each_vector(int32_t columns, const Function& function) {
  int32_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) function(column, kLanes);
  if (column < columns) function(column, columns - column);
}

void load_rows(const Matrix& to, const Rows& from) {
  with_format(from.dtype, [=]<typename Format>(Format) {
    for (int32_t row = 0; row < to.rows; ++row) {
      const auto* source = static_cast<typename Format::Element*>(from.data) + row * from.stride;
      for_each_vector(to.columns, [&](int32_t column, int32_t count) {
        typename Format::Elements elements{};
        std::memcpy(&elements, source + column, count * sizeof(*source));
        store(row_of(to, row) + column, Format::widen(elements));
      });
    }
  });
}

void store_rows(const Rows& to, const Matrix& from) {
  with_format(to.dtype, [=]<typename Format>(Format) {
    for (int32_t row = 0; row < from.rows; ++row) {
      auto* target = static_cast<typename Format::Element*>(to.data) + row * to.stride;
      for_each_vector(from.columns, [&](int32_t column, int32_t count) {
        const auto elements = Format::narrow(load(row_of(from, row) + column));
        std::memcpy(target + column, &elements, count * sizeof(*target));
      });
    }
  });
}

// A product is computed in blocks whose sums fill three quarters of the registers.
constexpr int32_t kBlockRows = 6;
constexpr int32_t kBlockVectors = kRegisters * 3 / 4 / kBlockRows;

template <bool kAdd>
struct Product {
  Matrix c;
  Matrix a;
  Matrix b;
  float scale;

  template <int32_t kRows, int32_t kVectors>
  void block(int32_t row, int32_t column) const {
    std::array<std::array<Vector, kVectors>, kRows> sums{};
    const float* left = row_of(a, row);
    const float* right = b.data + column;
    for (int32_t step = 0; step < a.columns; ++step) {
#pragma GCC unroll 8
      for (int32_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
        for (int32_t v = 0; v < kVectors; ++v) {
          sums[r][v] += left[r * a.row_stride] * load(right + int64_t{v} * kLanes);
        }
      }
      left += a.column_stride;
      right += b.row_stride;
    }
    float* const corner = row_of(c, row) + column;
    const int64_t stride = c.row_stride;  // read once: a store might alias it
#pragma GCC unroll 8
    for (int32_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int32_t v = 0; v < kVectors; ++v) {
        float* target = corner + r * stride + int64_t{v} * kLanes;
        store(target, kAdd ? sums[r][v] * scale + load(target) : sums[r][v] * scale);
      }
    }
  }

  // The rows from `row` on: whole blocks, then one lower block for the rest.
  template <int32_t kRows, int32_t kVectors>
  void panel(int32_t row, int32_t column) const {
    for (; row + kRows <= c.rows; row += kRows) block<kRows, kVectors>(row, column);
    if constexpr (kRows > 1) panel<kRows - 1, kVectors>(row, column);
  }

  // The columns from `column` on. A panel of b stays in the first-level cache while a passes by.
  template <int32_t kVectors>
  void panels(int32_t column) const {
    for (; column + (kVectors - 1) * kLanes < c.columns; column += kVectors * kLanes) {
      panel<kBlockRows, kVectors>(0, column);
    }
    if constexpr (kVectors > 1) panels<kVectors / 2>(column);
  }
};

void multiply_add(const Matrix& c, const Matrix& a, const Matrix& b, float scale) {
  Product<true>{c, a, b, scale}.panels<kBlockVectors>(0);
}

// Sums in parts, since rounding errors grow with a running sum, and a softmax magnifies them.
void multiply(const Matrix& c, const Matrix& a, const Matrix& b, float scale) {
  constexpr int32_t kPart = 32;
  for (int32_t begin = 0; begin < a.columns; begin += kPart) {
    const int32_t steps = a.columns - begin < kPart ? a.columns - begin : kPart;
    const Matrix left{a.data + begin * a.column_stride, a.rows, steps, a.row_stride,
                      a.column_stride};
    const Matrix right{row_of(b, begin), steps, b.columns, b.row_stride, 1};
    if (begin == 0) {
      Product<false>{c, left, right, scale}.panels<kBlockVectors>(0);
    } else {
      multiply_add(c, left, right, scale);
    }
  }
}

}  // namespace

const MatrixMath MatrixMath::TREEFOLD_INSTRUCTION_SET = {
    .load = load_rows,
    .store = store_rows,
    .multiply = cpu::multiply,
    .multiply_add = cpu::multiply_add,
};

}  // namespace treefold::cpu
