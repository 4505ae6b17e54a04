// The online softmax and its gradient, on fragments, in base 2. Both kernel families use these.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/gpu/fragment.cuh"
#include "attention/gpu/kernel.h"

namespace treefold::gpu {

inline constexpr float kLog2E = 1.4426950408889634F;

TREEFOLD_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TREEFOLD_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A select that stays one: from `?:` the compiler makes a branch for every element.
TREEFOLD_DEVICE float hide_unless(bool seen, float logit) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; selp.f32 %0, %0, 0fFF800000, p; }"
      : "+f"(logit)
      : "r"(uint32_t{seen}));
  return logit;
}

// The two queries of a thread's rows.
struct QueryPair {
  int32_t token[2];
  int32_t first_key[2];
};

// Turns scores (q.k) into logits where a cap or a mask needs that, and returns the factor that is
// still to apply. `key_ends` starts at the tile's first key.
//
// A masked tile rounds its logits before the maximum is taken off, so a query with one key gets a
// weight of exactly 1 however large the inputs are.
template <int kKeys, class Queries>
TREEFOLD_DEVICE float cap_and_mask(Fragment<kKeys>& scores, const Logits& logits, bool masked,
                                   Queries load_queries, int32_t key_begin,
                                   const int32_t* key_ends) {
  float unit = logits.unit;
  if (logits.cap != 0) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = fast_tanh(scores[i] * logits.cap_input);
    unit = logits.cap;
  }
  if (!masked) return unit;
  const QueryPair queries = load_queries();
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int half = scores.half_of(i);
    const int column = scores.column_of(i);
    const int32_t key_end = key_ends[column];
    const bool seen = sees(queries.token[half], queries.first_key[half], key_begin + column, key_end);
    scores[i] = hide_unless(seen, __fmul_rn(scores[i], unit));
  }
  return 1;
}

// The running maximum and sum of a thread's two rows.
class SoftmaxState {
 public:
  // Replaces scores by their weights under the new maximum.
  template <int kKeys>
  TREEFOLD_DEVICE void add(Fragment<kKeys>& scores, float unit) {
    float top[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      top[scores.half_of(i)] = fmaxf(top[scores.half_of(i)], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(top[half], __shfl_xor_sync(kAllLanes, top[half], 1));
      top[half] = fmaxf(top[half], __shfl_xor_sync(kAllLanes, top[half], 2));
      top[half] = fmaxf(top[half] * unit, max_[half]);
      decay_[half] = fast_exp2(max_[half] - top[half]);
      max_[half] = top[half];
      sum_[half] *= decay_[half];
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], unit, -max_[scores.half_of(i)]));
      sum_[scores.half_of(i)] += scores[i];
    }
  }

  // Brings what was summed before the last `add` to the new maximum.
  template <bool kLazy = true, int kColumns>
  TREEFOLD_DEVICE void rescale(Fragment<kColumns>& out) const {
    // Far along a row its maximum seldom moves.
    if (!kLazy || __any_sync(kAllLanes, decay_[0] != 1 || decay_[1] != 1)) out.scale_rows(decay_);
  }

  // Normalises and writes the rows of the warp that starts at `warp_row` of a query tile.
  template <class T, int kColumns>
  TREEFOLD_DEVICE void store(const Fragment<kColumns>& out, const ForwardArguments& arguments,
                             int tile_begin, int pack, int warp_row) const {
    const Attention& attention = arguments.attention;
    const Rows& rows = arguments.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + fragment_row(half);
      const int query = tile_begin - rows.context + rows.token(row);
      const int head = rows.head(pack, row);
      float sum = sum_[half] + __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);

      const float sink = attention.sinks ? attention.sinks[head] * kLog2E : -INFINITY;
      const float top = fmaxf(max_[half], sink);
      const float decay = fast_exp2(max_[half] - top);
      sum = sum * decay + fast_exp2(sink - top);

      const bool exists = query < rows.queries();
      store_row(out, half, __fdividef(decay, sum), row_of<T>(attention.out, query, head),
                exists ? attention.heads.value_size : 0);
      if (exists && lane() % 4 == 0) {
        attention.lse[int64_t{query} * attention.heads.queries + head] = top + __log2f(sum);
      }
    }
  }

 private:
  float max_[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a row with no key yet gives no NaN
  float sum_[2] = {0, 0};                // this thread's columns only
  float decay_[2];
};

// The backward pass holds scores transposed: a thread's rows are keys, and its columns queries.
struct KeyPair {
  int32_t token[2];
  int32_t end[2];
};

// For a tile with no mask and no cap, in two steps, so that the first need not wait for dP.
template <int kRows>
TREEFOLD_DEVICE void recompute_weights(Fragment<kRows>& scores, const Logits& logits,
                                       const RowStatistics<kRows>& statistics) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores[i] = fast_exp2(fmaf(scores[i], logits.unit, -statistics.lse[scores.column_of(i)]));
  }
}

// Turns dP into dS. That leaves out the scale, which the sums of dQ and dK get once, at the end.
template <int kRows>
TREEFOLD_DEVICE void weight_gradients(const Fragment<kRows>& weights, Fragment<kRows>& dp,
                                      const RowStatistics<kRows>& statistics) {
#pragma unroll
  for (int i = 0; i < dp.kSize; ++i) dp[i] = weights[i] * (dp[i] - statistics.delta[dp.column_of(i)]);
}

// Both steps, for any tile.
template <bool kCapped, int kRows>
TREEFOLD_DEVICE void masked_weight_gradients(Fragment<kRows>& scores, Fragment<kRows>& dp,
                                             const BackwardArguments& arguments,
                                             const RowStatistics<kRows>& statistics, int tile,
                                             const KeyPair& keys) {
  const Logits& logits = arguments.logits;
  const Rows& rows = arguments.rows;
  const int tile_begin = rows.context + tile * rows.token(kRows);
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int half = scores.half_of(i);
    const int column = scores.column_of(i);
    const float score = kCapped ? fast_tanh(scores[i] * logits.cap_input) : scores[i];
    const float logit = __fmul_rn(score, kCapped ? logits.cap : logits.unit);
    const bool seen = sees(tile_begin + rows.token(column), statistics.first_key[column],
                           keys.token[half], keys.end[half]);
    scores[i] = fast_exp2(hide_unless(seen, logit - statistics.lse[column]));
    dp[i] = scores[i] * (dp[i] - statistics.delta[column]);
    if constexpr (kCapped) dp[i] *= fmaf(-score, score, 1);
  }
}

}  // namespace treefold::gpu
