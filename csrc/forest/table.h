// A forest as flat integers, the form in which it passes through PyTorch:
// [tokens, context, parent0, length0, parent1, length1, ...]
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "forest/forest.h"

namespace treefold {

constexpr size_t table_size(size_t runs) { return 2 + 2 * runs; }

// `table` has table_size(shapes.size()) entries.
void write_table(std::span<const RunShape> shapes, int32_t context, std::span<int32_t> table);

// Throws std::invalid_argument unless `table` describes a forest.
Forest read_table(std::span<const int32_t> table);

}  // namespace treefold
