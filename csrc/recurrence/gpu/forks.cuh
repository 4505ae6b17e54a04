// A slice of a state in registers, and how it passes from walk to walk through a fork.
#pragma once

#include "gpu/counts.cuh"
#include "recurrence/gpu/arguments.cuh"

namespace treefold::delta {

// S^T, or its gradient: a row for each of the slice's columns of V. Held this way round, every
// product of a walk takes its left side from the registers that the last one filled.
template <class P>
struct State {
  Sums panels[P::kKeyPanels];

  TREEFOLD_DEVICE void scale(float factor) {
#pragma unroll
    for (Sums& panel : panels) panel.scale_rows({factor, factor});
  }
};

// One slice of one head's forks, in one direction. Each warp moves its own rows, and counts.
template <class P>
class Forks {
 public:
  TREEFOLD_DEVICE Forks(const Arguments<P>& arguments, int head, int slice, bool reversed)
      : arguments_(arguments), head_(head), slice_(slice), reversed_(reversed) {}

  // The state at `fork`, once `walks` have brought theirs.
  TREEFOLD_DEVICE void take(State<P>& state, int fork, int walks) const {
#pragma unroll
    for (Sums& panel : state.panels) panel.clear();
    if (fork == kNone) return;
    await(fork, walks);
    for_pairs(state, fork, [](float2* global, float& low, float& high) {
      const float2 pair = __ldcg(global);
      low = pair.x;
      high = pair.y;
    });
  }

  TREEFOLD_DEVICE void put(State<P>& state, int fork) const {
    if (fork == kNone) return;
    for_pairs(state, fork, [](float2* global, float low, float high) { *global = {low, high}; });
    arrive(fork);
  }

  // Siblings add in any order, unless the result must be the same on every run.
  TREEFOLD_DEVICE void add(State<P>& state, int fork, int turn) const {
    if (fork == kNone) return;
    if (arguments_.job.deterministic) await(fork, turn);
    for_pairs(state, fork, [](float2* global, float low, float high) {
#if __CUDA_ARCH__ >= 900
      atomicAdd(global, {low, high});
#else
      atomicAdd(&global->x, low);
      atomicAdd(&global->y, high);
#endif
    });
    arrive(fork);
  }

 private:
  TREEFOLD_DEVICE int32_t* counter(int fork) const {
    const Job& job = arguments_.job;
    const int64_t index = int64_t{reversed_ ? job.forks + fork : fork} * job.rule.heads + head_;
    return job.arrivals + index * arguments_.slices() + slice_;
  }

  TREEFOLD_DEVICE void await(int fork, int walks) const {
    wait_for_count(counter(fork), kWarps * walks);
  }

  TREEFOLD_DEVICE void arrive(int fork) const {
    fence_counts();
    raise_count(counter(fork));
  }

  template <class Visit>
  TREEFOLD_DEVICE void for_pairs(State<P>& state, int fork, Visit visit) const {
    const DeltaRule& rule = arguments_.job.rule;
    float* const all = reversed_ ? arguments_.job.gradients.forks : rule.forks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = slice_ * kPanel + warp_row() + fragment_row(half);
      const int columns = row < rule.value_size ? rule.key_size : 0;
      float* const own =
          all + lane() % 4 * 2 +
          ((int64_t{fork} * rule.heads + head_) * rule.value_size + row) * rule.key_size;
#pragma unroll
      for (int column = 0; column < P::kKeyPanels * kPanel; column += 8) {
        float* const pair = &state.panels[column / kPanel][column % kPanel / 2 + 2 * half];
        if (column < columns) visit(reinterpret_cast<float2*>(own + column), pair[0], pair[1]);
      }
    }
  }

  const Arguments<P>& arguments_;
  int head_, slice_;
  bool reversed_;
};

}  // namespace treefold::delta
