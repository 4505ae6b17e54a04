// How Hopper's warpgroups and its copy engine wait for each other.
#pragma once

#include "gpu/fragment.cuh"

namespace treefold::sm90 {

using namespace gpu;

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupRows = 64;

// True in one lane of a converged warp.
TREEFOLD_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// An mbarrier: a phase ends when all arrivals, and all bytes announced, have come.
class Barrier {
 public:
  TREEFOLD_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TREEFOLD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  TREEFOLD_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (elected()) arrive();
  }

  TREEFOLD_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  TREEFOLD_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] TREEFOLD_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of buffers.
template <int kStages>
struct Slot {
  uint32_t stage = 0;
  uint32_t parity = 0;

  TREEFOLD_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring of buffers.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  TREEFOLD_DEVICE void init(int writers, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(reading_warps);
    }
  }

  TREEFOLD_DEVICE void wait_full(Slot<kStages> slot) { full[slot.stage].wait(slot.parity); }
  TREEFOLD_DEVICE void release(Slot<kStages> slot) { empty[slot.stage].arrive_as_warp(); }

  // Passes at once on the first lap. Returns the barrier that the writers then signal.
  TREEFOLD_DEVICE Barrier& wait_empty(Slot<kStages> slot) {
    empty[slot.stage].wait(slot.parity ^ 1);
    return full[slot.stage];
  }
};

// Makes this thread's writes to shared memory visible to wgmma and to the copy engine.
TREEFOLD_DEVICE void fence_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Warpgroups issue their products in rotation, so that the softmax of one hides behind the
// products of the next. Left alone they fall into step, and the tensor cores idle.
template <int kGroups>
class Baton {
 public:
  TREEFOLD_DEVICE explicit Baton(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  TREEFOLD_DEVICE void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + group_), "n"(2 * kGroupThreads)
                 : "memory");
  }

  TREEFOLD_DEVICE void pass() const {
    const int next = group_ + 1 == kGroups ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + next), "n"(2 * kGroupThreads)
                 : "memory");
  }

 private:
  static constexpr int kFirstBarrier = 1;  // 0 is __syncthreads'
  int group_;
};

template <int kRegisters>
TREEFOLD_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TREEFOLD_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace treefold::sm90
