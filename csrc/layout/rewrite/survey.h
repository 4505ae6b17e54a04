// Counts what a graph's copies write, and says why each is there.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "layout/graph.h"

namespace treefold::layout::rewrite {

struct Copy {
  NodeId node;
  int64_t bytes;
  std::string blocker;  // only for the largest
};

// Of the nodes that depend on an input's elements, at the given values of the symbols. A tensor of
// unknown shape counts as empty.
struct Survey {
  std::vector<Copy> copies;  // largest first
  int64_t written_bytes = 0;
  int64_t multiply_adds = 0;
};

Survey survey(const Graph& graph, const std::vector<int64_t>& symbols,
              const std::set<TensorId>& unproved, size_t explained);

}  // namespace treefold::layout::rewrite
