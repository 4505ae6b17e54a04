// The mathematics of one row of logits, which the CPU and the GPU share.
//
// `Math` gives a type Real, which is a float or a vector of them, and splat, first_lane, exp2, tanh
// and log2. All code here depends on it, so that no two instruction sets share a function.
#pragma once

#include <cfloat>
#include <cstdint>
#include <numbers>

#include "head/head.h"

#ifdef __CUDACC__
#define TREEFOLD_ROW_FUNCTION __device__ __forceinline__
#else
#define TREEFOLD_ROW_FUNCTION [[gnu::always_inline]]
#endif

namespace treefold::head {

// One of the `count` threads that share a row.
struct Thread {
  int32_t index;
  int32_t count;
};

// The online softmax of some values, each of which has the exponent e = factor * (value - max).
template <class Math>
struct SoftmaxState {
  using Real = Math::Real;

  Real max = Math::splat(-FLT_MAX);  // never -inf, so that -inf - max is not NaN
  Real sum{};                        // of 2^e
  Real moment{};                     // of e 2^e
};

template <class Math, bool kCapped>
class Row {
 public:
  using Real = Math::Real;
  using State = SoftmaxState<Math>;

  TREEFOLD_ROW_FUNCTION Row(const Chunk& chunk, int64_t index)
      : chunk_(chunk),
        index_(index),
        tanh_scale_(kCapped ? chunk.scale / chunk.cap : 1),
        factor_((kCapped ? chunk.cap : chunk.scale) / chunk.temperature[index] * kLog2E) {}

  // z, up to a positive factor. That factor comes after the maximum is taken out, which is exact
  // for the logits that matter however large they are.
  [[nodiscard]] TREEFOLD_ROW_FUNCTION Real value(Real logit) const {
    if constexpr (kCapped) return Math::tanh(logit * tanh_scale_);
    return logit;
  }

  template <int kCount>
  TREEFOLD_ROW_FUNCTION void add(State& state, const Real (&values)[kCount]) const {
    State part{.max = state.max};  // summed apart, or a large sum would swallow small terms
    for (const Real value : values) part.max = larger(value, part.max);
    for (const Real value : values) {
      const Real exponent = bounded((value - part.max) * factor_);
      const Real weight = Math::exp2(exponent);
      part.sum += weight;
      part.moment += weight * exponent;
    }
    absorb(part, state);
    state = part;
  }

  TREEFOLD_ROW_FUNCTION void merge(State& state, const State& other) const {
    State both{.max = larger(state.max, other.max)};
    absorb(both, state);
    absorb(both, other);
    state = both;
  }

  // Ends the forward pass, given the state of the whole row. read(id) gives a logit.
  template <class Read>
  TREEFOLD_ROW_FUNCTION void write_scores(const State& state, const Scores& scores, Thread thread,
                                          const Read& read) const {
    const float max = Math::first_lane(state.max);
    const float sum = Math::first_lane(state.sum);
    const float log_sum = Math::log2(sum);
    const float entropy = (log_sum - Math::first_lane(state.moment) / sum) * kLn2;
    if (thread.index == 0) chunk_.distributions[index_] = {max, log_sum, entropy};
    for (int64_t target = begin() + thread.index; target < end(); target += thread.count) {
      const float picked = Math::first_lane(value(read(chunk_.ids[target])));
      chunk_.target_values[target] = picked;
      scores.logprobs[target] = ((picked - max) * factor_ - log_sum) * kLn2;
      scores.entropy[target] = entropy;
    }
  }

  // The gradient of the row's logits, from that of its targets' scores:
  //
  //   dz[id] = sum of d_logprob over the targets with this id
  //            - p[id] (sum of d_logprob + (log p[id] + entropy) sum of d_entropy)
  class Gradient {
   public:
    TREEFOLD_ROW_FUNCTION Gradient(const Row& row, const Scores& given)
        : row_(row),
          d_logprobs_(given.logprobs),
          distribution_(row.chunk_.distributions[row.index_]),
          gain_(row.chunk_.scale / row.chunk_.temperature[row.index_]) {
      float d_logprob = 0;
      float d_entropy = 0;
      for (int64_t target = row.begin(); target < row.end(); ++target) {
        d_logprob += given.logprobs[target];
        d_entropy += given.entropy[target];
      }
      per_p_ = -(d_logprob + d_entropy * distribution_.entropy) * gain_;
      per_p_log_p_ = -d_entropy * kLn2 * gain_;
    }

    // Right for every logit but the targets'.
    [[nodiscard]] TREEFOLD_ROW_FUNCTION Real of(Real logit) const {
      const Real value = row_.value(logit);
      return through_cap(through_softmax(value), value);
    }

    // Calls write(id, gradient) once for each id among the targets. It reads no logit, for those
    // may have been overwritten by now.
    template <class Write>
    TREEFOLD_ROW_FUNCTION void write_targets(Thread thread, const Write& write) const {
      const int64_t* ids = row_.chunk_.ids;
      const int64_t begin = row_.begin();
      const int64_t end = row_.end();
      for (int64_t target = begin + thread.index; target < end; target += thread.count) {
        if (target > begin && ids[target - 1] == ids[target]) continue;
        float d_logprob = 0;
        for (int64_t same = target; same < end && ids[same] == ids[target]; ++same) {
          d_logprob += d_logprobs_[same];
        }
        const Real value = Math::splat(row_.chunk_.target_values[target]);
        write(ids[target], through_cap(through_softmax(value) + d_logprob * gain_, value));
      }
    }

   private:
    [[nodiscard]] TREEFOLD_ROW_FUNCTION Real through_softmax(Real value) const {
      const Real log_p =
          bounded((value - distribution_.max) * row_.factor_ - distribution_.log_sum);
      return Math::exp2(log_p) * (per_p_ + per_p_log_p_ * log_p);
    }

    TREEFOLD_ROW_FUNCTION static Real through_cap(Real gradient, Real value) {
      if constexpr (kCapped) return gradient * (1.0F - value * value);
      return gradient;
    }

    Row row_;
    const float* d_logprobs_;
    Distribution distribution_;
    float gain_;
    float per_p_;
    float per_p_log_p_;
  };

 private:
  static constexpr float kLn2 = std::numbers::ln2_v<float>;
  static constexpr float kLog2E = std::numbers::log2e_v<float>;

  // `b` if either is NaN.
  TREEFOLD_ROW_FUNCTION static Real larger(Real a, Real b) { return a > b ? a : b; }

  // 2^e is 0 either way, and with a finite e so is e 2^e. NaN stays NaN.
  TREEFOLD_ROW_FUNCTION static Real bounded(Real exponent) {
    return larger(Math::splat(-160), exponent);
  }

  // `into` has a maximum that is at least as large.
  TREEFOLD_ROW_FUNCTION void absorb(State& into, const State& from) const {
    const Real shift = bounded((from.max - into.max) * factor_);
    const Real weight = Math::exp2(shift);
    into.sum += weight * from.sum;
    into.moment += weight * (from.moment + shift * from.sum);
  }

  [[nodiscard]] TREEFOLD_ROW_FUNCTION int64_t begin() const { return chunk_.first_target[index_]; }
  [[nodiscard]] TREEFOLD_ROW_FUNCTION int64_t end() const {
    return chunk_.first_target[index_ + 1];
  }

  Chunk chunk_;
  int64_t index_;
  float tanh_scale_;
  float factor_;
};

}  // namespace treefold::head
