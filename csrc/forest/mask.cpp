#include "forest/mask.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace treefold {

Mask::Mask(const Forest& forest, int32_t window)
    : first_key(forest.tokens() + kMaskPadding, kMaxTokens),
      end(forest.tokens() + kMaskPadding, 0),
      window(window) {
  if (window < 0) throw std::invalid_argument("window: must not be negative");
  std::vector<int32_t> path;  // the token at each position, on the way to the current run
  for (const Run& run : forest.runs()) {
    std::fill(&end[run.begin], &end[run.end], run.subtree_end);
    if (window == kNoWindow) {
      const int32_t root = run.parent == kNone ? run.begin : first_key[run.begin - 1];
      std::fill(&first_key[run.begin], &first_key[run.end], root);
      continue;
    }
    path.resize(run.position + run.end - run.begin);
    std::iota(path.begin() + run.position, path.end(), run.begin);
    for (int32_t token = run.begin; token < run.end; ++token) {
      first_key[token] = path[std::max(run.position + (token - run.begin) - window + 1, 0)];
    }
  }
}

}  // namespace treefold
