#include "recurrence/stretches.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace treefold {

Stretches::Stretches(const Forest& forest, std::span<const int32_t> exits)
    : exits_(static_cast<int32_t>(exits.size())) {
  if (std::ranges::adjacent_find(exits, std::greater_equal{}) != exits.end() ||
      (!exits.empty() && (exits.front() < 0 || exits.back() >= forest.queries()))) {
    throw std::invalid_argument("exits: must be tokens of the forest, in ascending order");
  }
  const std::span<const Run> runs = forest.runs();
  const int32_t context = forest.context();
  std::vector<bool> continued(runs.size());
  for (const Run& run : runs) {
    if (run.begin >= context && run.parent != kNone) continued[run.parent] = true;
  }

  std::vector<int32_t> last_stretch(runs.size(), kNone);
  std::vector<int32_t> last_fork(runs.size(), kNone);
  size_t index = 0;
  for (; index < runs.size() && runs[index].begin < context; ++index) {
    if (!continued[index]) continue;
    last_fork[index] = forks_++;
    entries_.push_back(runs[index].end - 1);
  }
  const int32_t first_exit = forks_;
  forks_ += exits_;

  for (int32_t exit = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    int32_t parent = run.parent == kNone ? kNone : last_stretch[run.parent];
    int32_t from = run.parent == kNone ? kNone : last_fork[run.parent];
    for (int32_t begin = run.begin - context; begin < run.end - context;) {
      Stretch stretch{begin, run.end - context, parent, from, kNone};
      if (exit < exits_ && exits[exit] < stretch.end) {
        stretch.end = exits[exit] + 1;
        stretch.to = first_exit + exit++;
      } else if (continued[index]) {
        stretch.to = forks_++;
      }
      parent = last_stretch[index] = static_cast<int32_t>(list_.size());
      from = last_fork[index] = stretch.to;
      begin = stretch.end;
      list_.push_back(stretch);
    }
  }
}

}  // namespace treefold
