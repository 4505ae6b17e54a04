#include "recurrence/gpu/plan.h"

#include <algorithm>
#include <utility>

namespace treefold::delta {
namespace {

int32_t chunks_of(const Stretch& stretch) {
  return (stretch.end - stretch.begin + kChunk - 1) / kChunk;
}

// In chunks, on a card with no limit of size.
struct TimedWalk {
  Walk walk;
  int32_t start;
  int32_t left;  // of the longest path on from its start
};

std::vector<Walk> in_order(std::vector<TimedWalk> timed, int32_t forks) {
  std::ranges::stable_sort(timed, {},
                           [](const TimedWalk& one) { return std::pair(one.start, -one.left); });
  std::vector<int32_t> turns(forks);
  std::vector<Walk> walks;
  walks.reserve(timed.size());
  for (auto [walk, start, left] : timed) {
    if (walk.reversed != 0 && walk.from != kNone) walk.turn = turns[walk.from]++;
    walks.push_back(walk);
  }
  return walks;
}

}  // namespace

Plan::Plan(const Stretches& stretches) {
  const std::span<const Stretch> list = stretches.list();
  std::vector<int32_t> below(list.size());
  std::vector<int32_t> children(list.size());
  for (size_t index = list.size(); index-- > 0;) {
    const int32_t parent = list[index].parent;
    if (parent == kNone) continue;
    below[parent] = std::max(below[parent], below[index] + chunks_of(list[index]));
    ++children[parent];
  }

  std::vector<int32_t> slot_at(stretches.forks(), kNone);
  std::vector<TimedWalk> timed;
  for (const Stretch& stretch : list) {
    const bool enters = stretch.from != kNone && slot_at[stretch.from] == kNone;
    if (enters) slot_at[stretch.from] = slots++;
    int32_t slot = stretch.from == kNone ? kNone : slot_at[stretch.from];
    const bool waits = stretch.parent != kNone;
    const int32_t above = waits ? timed[stretch.parent].start + chunks_of(list[stretch.parent]) : 0;
    timed.push_back({{stretch.begin, stretch.end, stretch.from, stretch.to, slots,
                      enters ? slot : kNone, waits ? 1 : 0, 0, 0},
                     above,
                     chunks_of(stretch) + below[timed.size()]});
    for (int32_t begin = stretch.begin; begin < stretch.end; begin += kChunk) {
      const int32_t end = std::min(begin + kChunk, stretch.end);
      const int32_t after = end < stretch.end || stretch.to != kNone ? slots++ : kNone;
      chunks.push_back({begin, end, std::exchange(slot, after), after});
    }
    if (stretch.to != kNone) slot_at[stretch.to] = slot;
  }
  forward = in_order(timed, stretches.forks());

  for (size_t index = 0; index < list.size(); ++index) {
    Walk walk = timed[index].walk;
    walk.reversed = 1;
    walk.awaited = children[index];
    timed.push_back({walk, below[index], timed[index].start + chunks_of(list[index])});
  }
  backward = in_order(std::move(timed), stretches.forks());
}

}  // namespace treefold::delta
