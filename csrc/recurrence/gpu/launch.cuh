// Two launches forward and two backward, whatever the forest.
#pragma once

#include "gpu/runtime.h"
#include "recurrence/gpu/gradients.cuh"
#include "recurrence/gpu/prepare.cuh"
#include "recurrence/gpu/walk.cuh"

namespace treefold::delta {

template <class P, bool kBackward>
void launch_pass(const Job& job, Stream stream) {
  static_assert(std::max({sizeof(PrepareShared<P>), sizeof(WalkShared<P>),
                          sizeof(GradientShared<P>)}) <= P::kSharedBytes);
  if (job.tokens == 0) return;
  const Arguments<P> arguments(job, kBackward);
  const int64_t chunks = int64_t{job.chunk_count} * job.rule.key_heads;
  const int64_t walks = int64_t{job.walk_count} * job.rule.heads * panels_in(job.rule.value_size);
  if constexpr (!kBackward) {
    const int pairs = pairs_in(job.rule.heads / job.rule.key_heads);
    launch(prepare<P>, chunks * pairs, kThreads, sizeof(PrepareShared<P>), stream, arguments);
  }
  launch(walk<P, kBackward>, walks, kThreads, sizeof(WalkShared<P>), stream, arguments);
  if constexpr (kBackward) {
    launch(gradients<P>, chunks, kSides * kThreads, sizeof(GradientShared<P>), stream, arguments);
  }
}

template <class Panels, int kKeySize>
Kernels kernels_of() {
  using P = Config<Panels, kKeySize>;
  return {launch_pass<P, false>, launch_pass<P, true>};
}

}  // namespace treefold::delta
