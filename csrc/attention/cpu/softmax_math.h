// The softmax of a tile, and its gradient. They are compiled for each instruction set.
#pragma once

#include "cpu/matrix.h"

namespace treefold::cpu {

// The online softmax of a tile of queries, one a column. Logits are in base 2.
struct SoftmaxState {
  float* max;  // the largest logit so far; always finite
  float* sum;  // of 2^(logit - max)
  Matrix out;  // [value size, queries]: the values, summed with those weights
};

// What the backward pass knows of a tile's queries, one a row.
struct QueryStatistics {
  const float* lse;
  const float* delta;  // dO . O
};

struct SoftmaxMath {
  // logits = cap * tanh(logits / cap).
  void (*cap)(const Matrix& logits, float cap);

  // Turns logits [keys, queries] into weights, and brings the state to their new maximum.
  void (*advance)(const SoftmaxState& state, const Matrix& logits);

  // Turns logits [queries, keys] into probabilities, and the probabilities' gradient into that of
  // the logits before capping. `cap` is 0 for none.
  void (*differentiate)(const Matrix& logits, const Matrix& gradient,
                        const QueryStatistics& statistics, float cap);

  static const SoftmaxMath kBaseline, kAvx2, kAvx512;
};

}  // namespace treefold::cpu
