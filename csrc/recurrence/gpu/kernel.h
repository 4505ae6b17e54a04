// What a family of the delta rule's GPU kernels is given. Plain C++: no CUDA header.
//
// Within a chunk, let `decay` be the running sum of g, D[i][j] = exp(decay[i] - decay[j]), and
// W = beta K the keys as they are written. With S the state before the chunk:
//
//   scores  = lower(Q W^T * D)                                   prepare.cuh
//   inverse = (I + strictly_lower(K W^T * D))^-1
//   errors  = inverse (V - exp(decay) K S)                       walk.cuh
//   out     = exp(decay) Q S + scores errors
//   S       = exp(last) S + (exp(last - decay) W)^T errors
//
// Q and K enter every product as the caller gave them. Their norms and the scale join the other
// factors of a row or column, so normalising costs no pass and no rounding.
#pragma once

#include <cstdint>

#include "gpu/family.h"
#include "recurrence/delta_rule.h"
#include "recurrence/gpu/plan.h"

namespace treefold::delta {

// Every matrix is handled in *panels* of kChunk by kPanel. The columns of V, and so of the state,
// do not meet in a walk, which takes one *slice* of kPanel of them.
inline constexpr int32_t kPanel = 64;

constexpr int32_t panels_in(int32_t size) { return (size + kPanel - 1) / kPanel; }

// `forward` uses neither `gradients` nor what follows it.
struct Job {
  DeltaRule rule;
  int32_t tokens, forks, chunk_count, walk_count;
  const Chunk* chunks;
  const Walk* walks;
  int32_t* next_walk;  // zeroed
  int32_t* arrivals;   // zeroed; [direction, forks, heads, slices]: warps that have come

  DeltaGradients gradients;
  bool deterministic;
  int32_t slots;
  void* errors;    // [heads, tokens, value size]
  void* states;    // [heads, slots, value size, key size]
  void* d_states;  // likewise
};

struct Kernels {
  void (*forward)(const Job&, gpu::Stream);
  void (*backward)(const Job&, gpu::Stream);
};

// For keys of up to kKeySize, which is 128 or 256.
template <gpu::Family kFamily, int kKeySize>
Kernels kernels(DType dtype);

}  // namespace treefold::delta
