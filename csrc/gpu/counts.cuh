// How blocks wait for each other, through counters in global memory. Whole warps call all of this.
#pragma once

#include "gpu/fragment.cuh"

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

}  // namespace treefold::gpu
