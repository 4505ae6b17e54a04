// What every back end of the convolution takes. With x[t - b] the token b places up t's path,
//
//   out[t] = activation(bias + sum over b < width of weight[width - 1 - b] * x[t - b]).
//
// Every tensor is a list of rows of `channels` elements. Callers check everything.
#pragma once

#include <cstdint>

#include "tensor.h"

namespace treefold::convolution {

inline constexpr int32_t kMaxWidth = 8;

struct Inputs {
  DType dtype;  // of x, out and their gradients
  int32_t channels;
  int32_t width;
  bool silu;
  const void* x;
  int64_t x_stride;       // between tokens, in elements
  const float* taps;      // [width + 1]: the weight's columns, then the bias
  const float* entering;  // [entries, width - 1]
};

struct Results {
  void* out;
  float* leaving;  // [exits, width - 1]
};

struct Gradients {
  const void* out;
  int64_t out_stride;
  const float* leaving;
  void* x;  // written, as are the rest
  float* taps;
  float* entering;
};

}  // namespace treefold::convolution
