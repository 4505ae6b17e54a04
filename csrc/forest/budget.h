// Cuts rows into shares under a budget of folded tokens, repeating as few tokens as it can.
// No row may be longer than the budget.
#pragma once

#include <cstdint>
#include <vector>

#include "forest/sorted_rows.h"

namespace treefold {

// Of all ways to cut `range` between neighbours, the one that repeats least. Takes linear time.
std::vector<RowRange> cut_in_order(const SortedRows& rows, RowRange range, int64_t max_tokens);

// Never repeats more than that, and also joins rows that are not neighbours.
std::vector<Share> fit_budget(const SortedRows& rows, int64_t max_tokens);

}  // namespace treefold
