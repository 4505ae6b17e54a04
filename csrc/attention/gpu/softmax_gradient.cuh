// From S and dP to P and dS, in place. All four are transposed: a thread's rows are keys, and its
// columns are the rows of a query tile. dS leaves out the scale, which dQ and dK get at the end.
#pragma once

#include "attention/gpu/softmax.cuh"

namespace treefold::gpu {

// One of the row statistics, for a thread's columns.
template <class Value, int kRows>
class ColumnValues {
 public:
  TREEFOLD_DEVICE explicit ColumnValues(const Value (&statistic)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      fours_[i] = reinterpret_cast<const Four*>(statistic)[4 * i + lane() % 4];
    }
  }

  // By a Fragment's index.
  TREEFOLD_DEVICE Value operator[](int index) const {
    return fours_[index / 8].values[index / 4 % 2 * 2 + index % 2];
  }

 private:
  struct alignas(16) Four {
    Value values[4];
  };
  Four fours_[kRows / 16];
};

// A tile with no mask and no cap takes two steps, so that the first need not wait for dP.
template <int kRows>
TREEFOLD_DEVICE void recompute_weights(Fragment<kRows>& scores, const Logits& logits,
                                       const ColumnValues<float, kRows>& lse) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = fast_exp2(fmaf(scores[i], logits.unit, -lse[i]));
}

template <int kRows>
TREEFOLD_DEVICE void weight_gradients(const Fragment<kRows>& weights, Fragment<kRows>& dp,
                                      const ColumnValues<float, kRows>& delta) {
#pragma unroll
  for (int i = 0; i < dp.kSize; ++i) dp[i] = weights[i] * (dp[i] - delta[i]);
}

// The keys of a thread's two rows.
struct KeyPair {
  int32_t first;  // the second lies 8 further
  int32_t end[2];
};

// Both steps, for any tile.
template <class T, int kRows>
TREEFOLD_DEVICE void masked_weight_gradients(Fragment<kRows>& scores, Fragment<kRows>& dp,
                                             const BackwardArguments& arguments,
                                             const RowStatistics<kRows>& statistics, int tile,
                                             const KeyPair& keys) {
  const Logits& logits = arguments.logits;
  const Rows& rows = arguments.rows;
  const int tile_begin = rows.context + tile * rows.token(kRows);
  const auto compute = [&](auto capped) {
    const ColumnValues lse(statistics.lse);
    const ColumnValues delta(statistics.delta);
    const ColumnValues first_keys(statistics.first_key);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = scores.half_of(i);
      const float score = capped ? tanh_for<T>(scores[i] * logits.cap_input) : scores[i];
      const float logit = __fmul_rn(score, capped ? logits.cap : logits.unit);
      const bool seen = sees(tile_begin + rows.token(scores.column_of(i)), first_keys[i],
                             keys.first + 8 * half, keys.end[half]);
      scores[i] = fast_exp2(hide_unless(seen, logit - lse[i]));
      dp[i] = scores[i] * (dp[i] - delta[i]);
      if (capped) dp[i] *= fmaf(-score, score, 1);
    }
  };
  if (logits.cap != 0) {
    // Or the compiler would load all statistics ahead of the branch, and spill them.
    asm volatile("" ::: "memory");
    compute(std::true_type{});
  } else {
    compute(std::false_type{});
  }
}

}  // namespace treefold::gpu
