#include "forest/forward_plan.h"

#include <algorithm>

namespace treefold {
namespace {

// How far a path's key tiles reach, and the last range among them.
struct Cover {
  int32_t end = 0;
  int32_t range = kNone;
};

}  // namespace

ForwardPlan::ForwardPlan(const Forest& forest, const CompactMask& mask, TileShape shape) {
  std::vector<Cover> covers;
  covers.reserve(forest.runs().size());
  tiles.reserve(forest.queries() / shape.queries + 1);
  int32_t query = forest.context();
  for (const Run& run : forest.runs()) {
    Cover cover = run.parent == kNone ? Cover{} : covers[run.parent];
    const int32_t begin = std::max(cover.end, run.begin);

    for (; query < run.end; query += shape.queries) {
      const int32_t end = std::min(query + shape.queries, forest.tokens());
      const auto [low, high] = mask.first_keys(query, end);
      const int32_t key_end = mask.span_of(end - 1).second;
      tiles.push_back({{begin, key_end, run.subtree_end, cover.range}, query, end, low, high});
    }

    if (begin < run.end) {
      ranges.push_back({begin, run.end, run.subtree_end, cover.range});
      cover.range = static_cast<int32_t>(ranges.size()) - 1;
      cover.end = begin + (run.end - begin + shape.keys - 1) / shape.keys * shape.keys;
      if (begin < forest.context()) cover.end = std::min(cover.end, forest.context());
    }
    covers.push_back(cover);
  }
  std::ranges::reverse(tiles);
}

}  // namespace treefold
