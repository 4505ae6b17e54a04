// The order in which blocks add to dQ.
#pragma once

#include "attention/gpu/kernel.h"
#include "gpu/counts.cuh"

namespace treefold::gpu {

// In a deterministic pass, makes a warp add to dQ in the plan's order. `settle` waits for whatever
// additions a fence does not.
class TurnKeeper {
 public:
  TREEFOLD_DEVICE TurnKeeper(const BackwardArguments& arguments, const KeyTask& task, int warp)
      : arguments_(arguments), warp_(warp), next_turn_(uniform(task.first_turn)) {}

  [[nodiscard]] TREEFOLD_DEVICE bool active() const { return arguments_.turns != nullptr; }

  // Passes on the last turn first, so that no warp waits while it holds one. The count is read
  // ahead of that, so that one trip to memory and one fence serve both.
  template <class Settle>
  TREEFOLD_DEVICE void take(int32_t tile, int32_t index, Settle settle) {
    if (!active()) return;
    if (tile < turn_.tile_begin) {
      const Turn next = arguments_.turns[next_turn_++];
      turn_ = {uniform(next.tile_begin), uniform(next.remaining)};
    }
    const int32_t count = read_count(counter(index));
    pass(settle);
    if (__any_sync(kAllLanes, count < -turn_.remaining))
      wait_for_count(counter(index), -turn_.remaining);
    held_ = index;
  }

  template <class Settle>
  TREEFOLD_DEVICE void pass(Settle settle) const {
    if (!active()) return;
    settle();
    fence_counts();
    if (held_ != kNone) raise_count(counter(held_));
  }

 private:
  [[nodiscard]] TREEFOLD_DEVICE int32_t* counter(int64_t index) const {
    return arguments_.turns_taken + index * kCountersPerTile + warp_;
  }

  const BackwardArguments& arguments_;
  int warp_;
  int32_t next_turn_;
  Turn turn_{INT32_MAX, 0};
  int32_t held_ = kNone;
};

}  // namespace treefold::gpu
