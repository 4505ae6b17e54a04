// A job with its tensors described for one family, and the sizes of that family's kernels.
#pragma once

#include <algorithm>

#include "recurrence/gpu/scalars.cuh"

namespace treefold::delta {

template <class Panels, int kKeySize>
struct Config : Panels {
  static constexpr int kKeyPanels = kKeySize / kPanel;

  // How many stages fit beside `others`, up to `most`.
  static constexpr int stages(size_t stage, size_t others, int most) {
    return std::clamp<int>((Panels::kSharedBytes - others) / stage, 1, most);
  }
};

template <class P>
struct Arguments {
  using Element = typename P::Element;
  using Source = typename P::Source;

  Source q, k, v, out, inverse, scores;
  Source d_out, d_q, d_k, d_v, errors, states, d_states;
  Job job;
  TokenScalars<Element>* scalars;  // [heads, tokens]

  Arguments(const Job& job, bool backward) : job(job) {
    const DeltaRule& rule = job.rule;
    const auto keys = [&](const Tensor& tensor) {
      return P::describe(tensor, job.tokens, rule.key_heads, rule.key_size);
    };
    const auto values = [&](const Tensor& tensor) {
      return P::describe(tensor, job.tokens, rule.heads, rule.value_size);
    };
    const auto by_head = [&](void* data, int64_t rows, int size) {
      return P::describe({data, size, rows * size}, rows, rule.heads, size);
    };
    // `saved` holds the inverses, the scores and the scalars.
    auto* const saved = static_cast<Element*>(rule.saved);
    const int64_t square = int64_t{job.tokens} * rule.heads * kChunk;
    inverse = by_head(saved, job.tokens, kChunk);
    scores = by_head(saved + square, job.tokens, kChunk);
    scalars = reinterpret_cast<TokenScalars<Element>*>(saved + 2 * square);
    q = keys(rule.q);
    k = keys(rule.k);
    v = values(rule.v);
    if (!backward) {
      out = values(rule.out);
      return;
    }
    d_out = values(job.gradients.out);
    d_q = keys(job.gradients.q);
    d_k = keys(job.gradients.k);
    d_v = values(job.gradients.v);
    errors = by_head(job.errors, job.tokens, rule.value_size);
    states = by_head(job.states, int64_t{job.slots} * rule.value_size, rule.key_size);
    d_states = by_head(job.d_states, int64_t{job.slots} * rule.value_size, rule.key_size);
  }

  TREEFOLD_DEVICE int group() const { return job.rule.heads / job.rule.key_heads; }
  TREEFOLD_DEVICE int slices() const { return panels_in(job.rule.value_size); }

  TREEFOLD_DEVICE TokenScalars<Element>* scalars_of(int head) const {
    return scalars + int64_t{head} * job.tokens;
  }

  // Of `states` and `d_states`. No slot has no rows, and so reads as zeros.
  TREEFOLD_DEVICE Rows rows_of_slot(int slot, int head, int slice) const {
    const int size = job.rule.value_size;
    if (slot == kNone) return {head, 0, 0};
    return {head, slot * size + slice * kPanel, slot * size + min((slice + 1) * kPanel, size)};
  }
};

template <class P>
TREEFOLD_DEVICE Sums widen(const typename P::Operand& operand) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) sums[i] = operand[i];
  return sums;
}

// d = a b^T over all the panels of a key.
template <class P>
TREEFOLD_DEVICE void start_key_product(Sums& d, const typename P::Panel* a,
                                       const typename P::Panel* b) {
  P::template multiply<false>(d, along_columns(a[0]), along_columns(b[0]));
#pragma unroll
  for (int p = 1; p < P::kKeyPanels; ++p) {
    P::template multiply<true>(d, along_columns(a[p]), along_columns(b[p]));
  }
}

}  // namespace treefold::delta
