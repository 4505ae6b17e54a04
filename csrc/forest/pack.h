// Finds the prefixes that sequences share, and lays their forest out depth first.
//
// The radix tree here never splits an edge. What a sequence adds to the tree is one *branch*: its
// tokens from the first that no earlier sequence has. Siblings keep their order of appearance, so a
// branch's tokens stay adjacent in the layout, and its runs are the stretches between its forks.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "forest/forest.h"

namespace treefold {

using Sequence = std::span<const int64_t>;

// Where a sequence lies in the forest: through the ancestors of `run`, then through adjacent tokens
// from the first of `run` on.
struct Path {
  int32_t run;  // kNone for an empty sequence
  int32_t length;
};

struct Branch {
  const int64_t* ids;  // of the longest sequence that ends in this branch, from position 0
  int32_t parent;      // the branch that holds position `begin - 1`, or kNone
  int32_t begin;       // positions
  int32_t end;
};

class Packing {
 public:
  // Takes time linear in the tokens. The sequences' ids must outlive the Packing.
  // Throws std::invalid_argument, naming `argument`, at a negative id or too many tokens.
  Packing(std::span<const Sequence> sequences, std::string_view argument);

  [[nodiscard]] int32_t tokens() const { return tokens_; }
  [[nodiscard]] std::span<const RunShape> runs() const { return runs_; }
  [[nodiscard]] std::span<const Path> paths() const { return paths_; }

  // Both have tokens() entries.
  void write_tokens(std::span<int64_t> ids, std::span<int64_t> positions) const;

 private:
  std::vector<Branch> branches_;
  std::vector<int32_t> order_;  // of the branches, depth first
  std::vector<RunShape> runs_;
  std::vector<Path> paths_;
  int32_t tokens_ = 0;
};

// Writes the packed index of each of a sequence's tokens; `index` has `path.length` entries.
void write_index(const Forest& forest, Path path, std::span<int64_t> index);

}  // namespace treefold
