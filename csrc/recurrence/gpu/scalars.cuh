// The numbers that a chunk has for each token. Every warp holds all of them, two tokens a lane.
#pragma once

#include "recurrence/gpu/panel.cuh"

namespace treefold::delta {

// A thread's fragment has this many distinct columns, and two rows, its halves.
inline constexpr int kOwnColumns = Sums::kSize / 2;

TREEFOLD_DEVICE constexpr int index_of(int own_column, int half) {
  return own_column / 2 * 4 + 2 * half + own_column % 2;
}

TREEFOLD_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

template <class Value>
struct PerToken {
  Value values[2];  // of tokens 2 lane and 2 lane + 1

  TREEFOLD_DEVICE Value& operator[](int i) { return values[i]; }
  TREEFOLD_DEVICE Value operator[](int i) const { return values[i]; }

  TREEFOLD_DEVICE Value last() const { return __shfl_sync(kAllLanes, values[1], kWarpThreads - 1); }

  TREEFOLD_DEVICE Value at_column(int own_column) const {
    return __shfl_sync(kAllLanes, values[own_column % 2], own_column / 2 * 4 + lane() % 4);
  }

  TREEFOLD_DEVICE Value at_row(int half) const {
    const int row = warp_row() + fragment_row(half);
    const Value even = __shfl_sync(kAllLanes, values[0], row / 2);
    const Value odd = __shfl_sync(kAllLanes, values[1], row / 2);
    return row % 2 == 0 ? even : odd;
  }

  // For each token, the sum over those before it, or over those after it.
  template <bool kAfter = false>
  TREEFOLD_DEVICE PerToken sums_beside() const {
    const auto from = [](Value value, int distance) {
      const int other = kAfter ? lane() + distance : lane() - distance;
      const Value there = __shfl_sync(kAllLanes, value, other);
      return other >= 0 && other < kWarpThreads ? there : Value{0};
    };
    Value sum = from(values[0] + values[1], 1);
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) sum += from(sum, distance);
    return kAfter ? PerToken{sum + values[1], sum} : PerToken{sum, sum + values[0]};
  }
};

TREEFOLD_DEVICE void scale_columns(Sums& sums, const PerToken<float>& factors) {
#pragma unroll
  for (int own = 0; own < kOwnColumns; ++own) {
    const float factor = factors.at_column(own);
    sums[index_of(own, 0)] *= factor;
    sums[index_of(own, 1)] *= factor;
  }
}

// Decays are differences of a running sum. Float32 results need that sum in double, as one g of
// -90 would take six bits from all that follow it.
template <class Element>
using Logarithm = std::conditional_t<std::is_same_v<Element, float>, double, float>;

// What the forward pass saves of one token and head.
template <class Element>
struct alignas(16) TokenScalars {
  Logarithm<Element> decay;  // log2 of the decay since the chunk began
  float beta;
  float q_factor, k_factor;  // that normalise q and k
};

TREEFOLD_DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Past the chunk's end they repeat the last token's, and meet only the zeros of a panel's padding.
template <class Element>
struct Scalars {
  PerToken<Logarithm<Element>> decay;
  PerToken<float> beta, q_factor, k_factor;

  TREEFOLD_DEVICE void load(const TokenScalars<Element>* of_head, int begin, int end) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const TokenScalars<Element> token = of_head[min(begin + 2 * lane() + i, end - 1)];
      decay[i] = token.decay;
      beta[i] = token.beta;
      q_factor[i] = token.q_factor;
      k_factor[i] = token.k_factor;
    }
  }

  TREEFOLD_DEVICE void store(TokenScalars<Element>* of_head, int begin, int end) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = begin + 2 * lane() + i;
      if (token < end) of_head[token] = {decay[i], beta[i], q_factor[i], k_factor[i]};
    }
  }
};

// How each token meets the states on either side of its chunk.
struct Weights {
  float carried;            // of the state before, in the state after
  PerToken<float> query;    // of q S, in the output
  PerToken<float> key;      // of k S, in the error
  PerToken<float> unit;     // of k error^T, in the state after, if beta were 1
  PerToken<float> written;  // the same with its beta

  template <class Element>
  TREEFOLD_DEVICE Weights(const Scalars<Element>& scalars, const DeltaRule& rule) {
    const auto last = scalars.decay.last();
    carried = power_of_two(last);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = power_of_two(scalars.decay[i]);
      query[i] = left * scalars.q_factor[i] * rule.scale;
      key[i] = rule.correct ? -left * scalars.k_factor[i] : 0;
      unit[i] = power_of_two(last - scalars.decay[i]) * scalars.k_factor[i];
      written[i] = unit[i] * scalars.beta[i];
    }
  }
};

}  // namespace treefold::delta
