// What every attention back end takes. Callers check shapes, dtypes and devices first.
#pragma once

#include <cstdint>

#include "tensor.h"

namespace treefold {

// Keys and values, or their gradients, of the forest's context and of its tokens with queries.
struct KeysValues {
  Tensor k, v;
  Tensor context_k, context_v;
};

struct Heads {
  int32_t queries;
  int32_t keys;        // divides `queries`
  int32_t key_size;    // of q and k
  int32_t value_size;  // of v and the output; at most key_size
};

// Row r of q, out and lse is token context + r. Every Tensor has type `dtype`.
struct Attention {
  DType dtype;
  Heads heads;
  float scale;         // positive
  float softcap;       // 0 for none
  const float* sinks;  // [heads], or null
  Tensor q;
  KeysValues kv;
  Tensor out;  // written forward, read backward
  float* lse;  // likewise: [queries, heads], log2 of the softmax's denominator, sink included
};

// The backward pass reads `out` and writes every element of the rest.
struct Gradients {
  Tensor out;
  Tensor q;
  KeysValues kv;  // the context's are float32, for callers sum them over many calls
  float* sinks;   // [queries, heads], each query's share; null without sinks
};

}  // namespace treefold
