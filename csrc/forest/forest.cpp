#include "forest/forest.h"

#include <stdexcept>
#include <string>

namespace treefold {

Forest::Forest(std::span<const RunShape> shapes, int32_t context) : context_(context) {
  runs_.reserve(shapes.size());
  int32_t total = 0;
  int32_t open = kNone;  // the deepest run whose subtree may still grow
  bool context_ends_a_run = context == 0;
  const auto close_up_to = [&](int32_t ancestor) {
    for (; open != kNone && open != ancestor; open = runs_[open].parent) {
      runs_[open].subtree_end = total;
    }
  };
  for (const auto [parent, length] : shapes) {
    const auto index = static_cast<int32_t>(runs_.size());
    close_up_to(parent);
    if (open != parent || length <= 0) {
      throw std::invalid_argument("forest: run " + std::to_string(index) +
                                  " is empty or not in depth-first order");
    }
    if (length > kMaxTokens - total) {
      throw std::invalid_argument("forest: more than " + std::to_string(kMaxTokens) + " tokens");
    }
    const int32_t position =
        parent == kNone ? 0 : runs_[parent].position + runs_[parent].end - runs_[parent].begin;
    runs_.push_back({parent, total, total + length, 0, position});
    total += length;
    open = index;
    context_ends_a_run |= total == context;
  }
  close_up_to(kNone);
  if (!context_ends_a_run) {
    throw std::invalid_argument("forest: the context does not end where a run does");
  }
}

}  // namespace treefold
