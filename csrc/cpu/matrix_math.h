// Loads, stores and products, which take most of a CPU kernel's time. They are compiled for each
// instruction set.
#pragma once

#include "cpu/matrix.h"

namespace treefold::cpu {

struct MatrixMath {
  void (*load)(const Matrix& to, const Rows& from);
  void (*store)(const Rows& to, const Matrix& from);

  // c = scale * a b, and c += scale * a b.
  void (*multiply)(const Matrix& c, const Matrix& a, const Matrix& b, float scale);
  void (*multiply_add)(const Matrix& c, const Matrix& a, const Matrix& b, float scale);

  static const MatrixMath kBaseline, kAvx2, kAvx512;
};

}  // namespace treefold::cpu
