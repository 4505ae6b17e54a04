// What every back end of the delta rule takes. Callers check shapes, dtypes and devices first.
//
// For each head and token, with S a [key size, value size] matrix:
//   S' = exp(g) S;   error = v - S'^T k;   S = S' + beta k error^T;   out = scale S^T q
#pragma once

#include <cstdint>

#include "tensor.h"

namespace treefold {

// Every Tensor has type `dtype`, and the other arrays are contiguous.
struct DeltaRule {
  DType dtype;
  int32_t heads;      // of v, g and beta
  int32_t key_heads;  // of q and k; each serves heads / key_heads neighbouring heads
  int32_t key_size;
  int32_t value_size;
  float scale;
  bool normalize;  // q and k are first divided by sqrt(their sum of squares + kNormEpsilon)
  bool correct;    // if not, the error is v itself, which is Mamba-2
  Tensor q, k, v;
  const float* g;     // [tokens, heads]
  const float* beta;  // likewise
  // [forks, heads, value size, key size]: S^T at each fork of stretches.h. The caller fills in the
  // entries, and either pass writes the rest.
  float* forks;
  void* saved;  // what the forward pass leaves for the backward pass; each back end knows its own
  Tensor out;   // only the forward pass has it
};

inline constexpr float kNormEpsilon = 1e-6F;

// The backward pass reads `out`, adds to `forks`, and writes every element of the rest.
struct DeltaGradients {
  Tensor out;
  Tensor q, k, v;
  float* g;
  float* beta;
  float* forks;  // on entry the exits' gradients, and zero elsewhere
};

}  // namespace treefold
