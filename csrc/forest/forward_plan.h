// The forward pass: each query tile walks the key tiles on its way to the root.
//
// Query tiles lie on one grid and ignore runs. Whatever a tile's later tokens see before the tile,
// its first token sees too, so crossing into a sibling costs masks but never a key tile.
#pragma once

#include <cstdint>
#include <vector>

#include "forest/forest.h"
#include "forest/mask.h"

namespace treefold {

// In tokens.
struct TileShape {
  int32_t queries;
  int32_t keys;
};

// Adjacent key tiles, the first at `begin`, that cover the keys up to `end`. The last may overhang
// into later runs; those it covers need no tile of their own.
struct KeyRange {
  int32_t begin;
  int32_t end;
  int32_t subtree_end;  // queries before this see every key in [begin, end) that precedes them
  int32_t parent;       // the next range towards the root, or kNone
};

struct QueryTile {
  // Holds the diagonal, and ends with the last key that the tile sees. It may be empty, if the
  // parent's overhang covers those keys.
  KeyRange own;
  int32_t begin;
  int32_t end;
  int32_t min_first_key;
  int32_t max_first_key;
};

struct ForwardPlan {
  std::vector<QueryTile> tiles;  // the last tokens first, so that the work ends on light tiles
  std::vector<KeyRange> ranges;

  ForwardPlan(const Forest& forest, const CompactMask& mask, TileShape shape);
};

// Visits a query tile's key tiles from the diagonal to the root. There is always at least one.
//
// No key tile crosses from the context into the tokens with queries: one that starts in the
// context is masked if it overhangs, and the kernel must hide the keys past the context's end.
class KeyWalk {
 public:
  TREEFOLD_HOST_DEVICE KeyWalk(const QueryTile& tile, const KeyRange* ranges, int32_t tile_keys)
      : tile_(tile), ranges_(ranges), tile_keys_(tile_keys) {
    enter(tile.own.begin < tile.own.end ? tile.own : ranges[tile.own.parent]);
  }

  [[nodiscard]] TREEFOLD_HOST_DEVICE int32_t key_begin() const { return key_begin_; }

  // False if every query of the tile sees every key.
  [[nodiscard]] TREEFOLD_HOST_DEVICE bool masked() const {
    const int32_t key_end = key_begin_ + tile_keys_;
    return key_end > range_.end || key_end > tile_.begin || range_.subtree_end < tile_.end ||
           key_begin_ < tile_.max_first_key;
  }

  // Moves to the next key tile; false if there is none.
  TREEFOLD_HOST_DEVICE bool advance() {
    if (key_begin_ <= tile_.min_first_key) return false;
    if (key_begin_ > range_.begin) {
      key_begin_ -= tile_keys_;
      return true;
    }
    if (range_.parent == kNone) return false;
    enter(ranges_[range_.parent]);
    return true;
  }

 private:
  TREEFOLD_HOST_DEVICE void enter(const KeyRange& range) {
    range_ = range;
    key_begin_ = range.begin + (range.end - range.begin - 1) / tile_keys_ * tile_keys_;
  }

  QueryTile tile_;
  const KeyRange* ranges_;
  int32_t tile_keys_;
  KeyRange range_{};
  int32_t key_begin_ = 0;
};

}  // namespace treefold
