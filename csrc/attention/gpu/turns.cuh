// How blocks wait for each other, through counters in global memory. Whole warps call all of this.
//
// Blocks start in the order of their indices, and only ever wait for lower or running ones.
#pragma once

#include "attention/gpu/fragment.cuh"
#include "attention/gpu/kernel.h"

namespace treefold::gpu {

TREEFOLD_DEVICE int32_t read_count(const int32_t* counter) {
  int32_t count;
  asm volatile("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Acquires for the counts read before it, and releases for those raised after it.
TREEFOLD_DEVICE void fence_counts() {
  __syncwarp();
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

TREEFOLD_DEVICE void raise_count(int32_t* counter) {
  if (lane() == 0) asm volatile("red.relaxed.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

TREEFOLD_DEVICE void wait_for_count(const int32_t* counter, int32_t count) {
  int32_t seen;
  do {
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
  __syncwarp();
}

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
