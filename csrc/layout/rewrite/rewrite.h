// Rewrites a graph so that its copies move fewer bytes.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "layout/graph.h"

namespace treefold::layout::rewrite {

struct Options {
  int64_t max_rank = std::numeric_limits<int64_t>::max();
  std::set<std::string> avoid;
  std::set<int32_t> keep;  // the origins of nodes that stay, with all that they read and write
  bool exact = false;      // only rewrites that keep every bit
  std::vector<int64_t> symbols;          // their usual values, or 1: only speed depends on these
  uint64_t operation_limit = 2'000'000;  // of isl, for one proof
};

struct Result {
  Graph graph;  // a tensor that is still there has the same index, shape and value
  int64_t proofs = 0;
  std::set<TensorId> unproved;  // what a rewrite would have replaced, had isl proved it
};

// Copies, bytes written and multiply-adds never grow, whatever the symbols stand for, except that
// copies are added to meet `max_rank` and `avoid`. What cannot meet those is left as it is.
Result rewrite(const Graph& graph, const Options& options);

}  // namespace treefold::layout::rewrite
