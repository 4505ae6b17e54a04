// Tile shapes of the mma.sync kernels. All but one fit the least shared memory of any supported
// card.
#pragma once

#include "attention/gpu/kernel.h"

namespace treefold::sm80 {

struct ForwardShape {
  int warps;   // for each slice of the columns
  int blocks;  // of 16 rows, in each warp; two halve the reads of K and V, where registers allow
  int keys;
};

constexpr ForwardShape forward_shape(int head_size, bool is_float) {
  if (head_size == 512) return {is_float ? 1 : 4, 1, 16};
  if (is_float) return {head_size == 256 ? 2 : 4, 1, 16};
  if (head_size <= 128) return {4, 2, 64};
  return {4, 1, head_size == 192 ? 64 : 32};
}

struct BackwardShape {
  int rows;
  int keys;
};

constexpr BackwardShape backward_shape(int head_size, bool is_float) {
  if (head_size == 512) return {16, 16};  // the least there is; in float32, that takes 131 KiB
  if (is_float && head_size <= 128) return {16, 64};
  if (is_float) return {16, head_size == 192 ? 32 : 16};
  if (head_size <= 128) return {head_size == 64 ? 64 : 32, 128};
  return {head_size == 192 ? 32 : 16, 64};
}

template <class T, int kSize>
struct Config {
  using Element = T;
  static constexpr int kHeadSize = kSize;
  static constexpr int kColumns = gpu::slice_columns(kSize);
  static constexpr int kSlices = kSize / kColumns;
  static constexpr ForwardShape kForward = forward_shape(kSize, sizeof(T) == 4);
  static constexpr BackwardShape kBackward = backward_shape(kSize, sizeof(T) == 4);
};

}  // namespace treefold::sm80
