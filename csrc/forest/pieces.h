// Cuts a forest into pieces of bounded size, each one call of a model, with every token in one.
//
// A run is *heavy* if its subtree exceeds the budget. Heavy runs form the *held* pieces, whose keys
// and values are kept while the pieces below them run. What hangs from them is whole subtrees,
// which fill the other pieces. The context of a piece is one path through the pieces above it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "forest/forest.h"

namespace treefold {

// A heavy run up to this long, such as a first word that many responses happen to share, is not
// worth a call of its own.
inline constexpr int32_t kShortRun = 128;

struct Piece {
  int32_t depth = 0;             // its parent is the latest piece that is one less deep
  int32_t context = 0;           // tokens
  std::vector<RunShape> shapes;  // of its context, then of its own tokens
  std::vector<int32_t> tokens;   // the index of each in the whole forest
  std::vector<int32_t> path;     // its context is its parent's, then these of its parent's tokens
  std::vector<int32_t> rows;     // that end in it, ascending
};

// The pieces depth first, larger subtrees first. Row r ends at `last_tokens[r]`, or is empty
// (kNone) and in no piece. Takes O(tokens + rows + runs log runs).
// `whole` holds the begin and the end of stretches that are never cut, such as images, ascending.
// Each lies in one run. One that is longer than `max_tokens` makes a piece of its own length.
// Throws std::invalid_argument if more than `max_tokens` tokens belong to one row alone.
std::vector<Piece> cut_into_pieces(const Forest& forest, std::span<const int32_t> last_tokens,
                                   int32_t max_tokens, std::span<const int32_t> whole = {});

// One list of depths for ranks that must make the same calls. A rank runs its next piece at the
// next step of that depth, and a filler at every other step; it never loses a parent that way.
std::vector<int32_t> merge_depths(std::span<const std::vector<int32_t>> ranks);

}  // namespace treefold
