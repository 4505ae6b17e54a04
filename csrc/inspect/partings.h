// Finds where sequences part and then go on alike, so that the forest holds the same tokens twice.
//
//     other   The time is 15:00. You are an agent for ...
//     own     The time is 9:41. You are an agent for ...
//                         ^^^^ ^^^^^^^^^^^^^^^^^^^^^^^^^^
//                         gap  alike
//
// Blocks of the earlier branches go into a hash table, in which each branch looks itself up. That
// takes linear time, and may miss the best match of a block that very many branches have.
#pragma once

#include <cstdint>
#include <vector>

#include "inspect/prefix_tree.h"

namespace treefold::inspect {

// The positions at which one side differs. It may be empty.
struct Gap {
  int32_t branch;  // holds the last of the tokens that go on alike
  int32_t begin;
  int32_t end;

  [[nodiscard]] int32_t size() const { return end - begin; }
};

struct Parting {
  Gap own;
  Gap other;      // in an earlier branch
  int32_t alike;  // tokens after each gap
};

// A parting, and the small ones that follow it between the same two sides.
using Partings = std::vector<Parting>;

// For each branch in turn, up to two accounts of it: the longest match after a gap that is short on
// one side, and the longest match of all. Each has at least `least_alike` tokens, which must be 2
// or more.
std::vector<Partings> find_partings(const PrefixTree& tree, int32_t least_alike);

}  // namespace treefold::inspect
