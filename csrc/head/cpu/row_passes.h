// The passes over one row. They are compiled for each instruction set.
#pragma once

#include <cstdint>

#include "head/head.h"

namespace treefold::cpu {

struct RowPasses {
  void (*forward)(const head::Chunk& chunk, int64_t row, const head::Scores& scores);
  void (*backward)(const head::Chunk& chunk, int64_t row, const head::Gradients& gradients);

  static const RowPasses kBaseline, kAvx2, kAvx512;
};

}  // namespace treefold::cpu
