// The online softmax, on fragments, in base 2. Both kernel families use it.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/gpu/kernel.h"
#include "gpu/fragment.cuh"

namespace treefold::gpu {

TREEFOLD_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's tanh is good to 11 bits: enough beside inputs of type T, unless that is float.
template <class T>
TREEFOLD_DEVICE float tanh_for(float x) {
  if constexpr (std::is_same_v<T, float>) return tanhf(x);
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

// An edge of the token's two-way span, from the table `first_query` or `last_key`.
TREEFOLD_DEVICE int span_edge(const int32_t* table, int token) {
  asm volatile("" : "+r"(token));  // or the address would take registers all through a main loop
  return table == nullptr ? token : __ldg(table + token);
}

// Turns scores (q.k) into logits where a cap or a mask needs that, and returns the factor that is
// still to apply. The warp's rows start at `warp_row` of the query tile at `tile_begin`, and
// `key_ends` at the key tile's first key.
//
// A masked tile rounds its logits before the maximum is taken off, so a query with one key gets a
// weight of exactly 1 however large the inputs are.
template <class T, int kKeys>
TREEFOLD_DEVICE float cap_and_mask(Fragment<kKeys>& scores, const ForwardArguments& arguments,
                                   bool masked, int tile_begin, int warp_row, int key_begin,
                                   const int32_t* key_ends) {
  const Logits& logits = arguments.logits;
  float unit = logits.unit;
  if (__builtin_expect(!masked && logits.cap == 0, 1)) return unit;
  if (logits.cap != 0) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = tanh_for<T>(scores[i] * logits.cap_input);
    unit = logits.cap;
  }
  if (!masked) return unit;
  int queries[2];
  int first_keys[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = tile_begin + arguments.rows.token(warp_row + fragment_row(half));
    queries[half] = span_edge(arguments.last_key, query);
    // A query tile would wait for this load, and without a window the keys' ends hide as much.
    first_keys[half] = arguments.windowed ? __ldg(arguments.first_key + query) : 0;
  }
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    const int half = scores.half_of(i);
    const int column = scores.column_of(i);
    const int key = key_begin + column;
    const bool seen = sees(queries[half], first_keys[half], key, key, key_ends[column]);
    scores[i] = hide_unless(seen, __fmul_rn(scores[i], unit));
  }
  return 1;
}

// The running maximum and sum of a thread's two rows.
class SoftmaxState {
 public:
  template <int kKeys>
  TREEFOLD_DEVICE void raise_max(const Fragment<kKeys>& scores, float unit) {
    // Four chains a row: with one, each step would wait for the last.
    float tops[8];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      tops[i % 8] = i < 8 ? scores[i] : fmaxf(tops[i % 8], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* chains = tops + 2 * half;
      float top = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[4], chains[5]));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      top = fmaxf(__fmul_rn(top, unit), max_[half]);
      decay_[half] = fast_exp2(max_[half] - top);
      max_[half] = top;
      sum_[half] *= decay_[half];
    }
  }

  // Replaces the scores from kBegin to kEnd by their weights under the current maximum.
  template <int kBegin, int kEnd, int kKeys>
  TREEFOLD_DEVICE void weigh(Fragment<kKeys>& scores, float unit) {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], unit, -max_[scores.half_of(i)]));
      sum_[scores.half_of(i)] += scores[i];
    }
  }

  // In any of the warp's rows, at the last `raise_max`. Far along a row it seldom does.
  [[nodiscard]] TREEFOLD_DEVICE bool max_moved() const {
    return __any_sync(kAllLanes, decay_[0] != 1 || decay_[1] != 1);
  }

  // Brings what was summed under the last maximum to the current one.
  template <int kColumns>
  TREEFOLD_DEVICE void rescale(Fragment<kColumns>& out) const {
    out.scale_rows(decay_);
  }

  // Normalises and writes the rows of the warp that starts at `warp_row` of a query tile.
  // `out` holds the columns from `column`.
  template <class T, int kColumns>
  TREEFOLD_DEVICE void store(const Fragment<kColumns>& out, const ForwardArguments& arguments,
                             int tile_begin, int bundle, int warp_row, int column) const {
    const Attention& attention = arguments.attention;
    const Rows& rows = arguments.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + fragment_row(half);
      const int query = tile_begin - rows.context + rows.token(row);
      const int head = rows.head(bundle, row);
      float sum = sum_[half] + __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);

      const float sink = attention.sinks ? attention.sinks[head] * kLog2E : -INFINITY;
      const float top = fmaxf(max_[half], sink);
      const float decay = fast_exp2(max_[half] - top);
      sum = sum * decay + fast_exp2(sink - top);

      const bool exists = query < rows.queries();
      store_row(out, half, __fdividef(decay, sum), row_of<T>(attention.out, query, head) + column,
                exists ? attention.heads.value_size - column : 0);
      if (exists && column == 0 && lane() % 4 == 0) {
        attention.lse[int64_t{query} * attention.heads.queries + head] = top + __log2f(sum);
      }
    }
  }

 private:
  float max_[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a row with no key yet gives no NaN
  float sum_[2] = {0, 0};                // this thread's columns only
  float decay_[2];
};

}  // namespace treefold::gpu
