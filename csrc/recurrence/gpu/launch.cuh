// Two launches forward and two backward, whatever the forest.
#pragma once

#include "gpu/runtime.h"
#include "recurrence/gpu/gradients.cuh"
#include "recurrence/gpu/prepare.cuh"
#include "recurrence/gpu/walk.cuh"

namespace treefold::delta {

template <class P, bool kBackward>
void launch_walks(const Arguments<P>& arguments, Stream stream) {
  static_assert(sizeof(WalkShared<P>) <= P::kSharedBytes);
  const Job& job = arguments.job;
  launch(walk<P, kBackward>,
         int64_t{job.walk_count} * job.rule.heads * panels_in(job.rule.value_size), kThreads,
         sizeof(WalkShared<P>), stream, arguments);
}

template <class P>
void forward(const Job& job, Stream stream) {
  static_assert(sizeof(PrepareShared<P>) <= P::kSharedBytes);
  const Arguments<P> arguments(job, false);
  const int pairs = job.rule.key_heads * pairs_in(job.rule.heads / job.rule.key_heads);
  launch(prepare<P>, int64_t{job.chunk_count} * pairs, kThreads, sizeof(PrepareShared<P>), stream,
         arguments);
  launch_walks<P, false>(arguments, stream);
}

template <class P, class G>
void backward(const Job& job, Stream stream) {
  static_assert(sizeof(GradientShared<G>) <= G::kSharedBytes);
  launch_walks<P, true>(Arguments<P>(job, true), stream);
  launch(gradients<G>, int64_t{job.chunk_count} * job.rule.key_heads, kSides * kThreads,
         sizeof(GradientShared<G>), stream, Arguments<G>(job, true));
}

// The gradients' kernel holds the most panels, and may need others.
template <class Panels, int kKeySize, class GradientPanels = Panels>
Kernels kernels_of() {
  using P = Config<Panels, kKeySize>;
  return {forward<P>, backward<P, Config<GradientPanels, kKeySize>>};
}

}  // namespace treefold::delta
