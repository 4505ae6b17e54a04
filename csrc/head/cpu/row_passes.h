// The passes over one row. They are compiled once for each instruction set, as attention's tile
// arithmetic is, and called through a table.
#pragma once

#include <cstdint>

#include "head/head.h"

namespace treefold::cpu {

struct RowPasses {
  void (*forward)(const head::Chunk& chunk, int64_t row, const head::Scores& scores);
  void (*backward)(const head::Chunk& chunk, int64_t row, const head::Gradients& gradients);
};

extern const RowPasses kBaselinePasses;
extern const RowPasses kAvx2Passes;    // on x86-64
extern const RowPasses kAvx512Passes;  // on x86-64

}  // namespace treefold::cpu
