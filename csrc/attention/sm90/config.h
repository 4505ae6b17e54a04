// Tile shapes of the Hopper kernels, by head size. Registers bound them: a thread has about 240
// with two computing warpgroups and 160 with three, and ptxas keeps 24 out of the products' reach.
// Shared memory then sets the number of stages. benchmarks/tune_attention searches those of size
// 128.
#pragma once

#include "attention/gpu/kernel.h"

namespace treefold::sm90 {

struct ForwardShape {
  int groups;  // a third shares K and V among more rows: less L2 traffic, and so less power
  int keys;    // a thread holds (head size + 1.5 keys) / 2 registers of O, S and P
  int stages;
  int query_stages;
  int early_weights;  // computed before the last tile's P V is awaited; about as long as that takes
};

constexpr ForwardShape forward_shape(int head_size) {
  if (head_size == 64) return {3, 128, 3, 2, 0};
  if (head_size == 96) return {3, 96, 2, 2, 12};
  if (head_size == 128) return {3, 80, 3, 2, 24};
  if (head_size == 192) return {2, 96, 2, 1, 36};
  if (head_size == 256) return {2, 80, 2, 1, 30};
  return {2, 64, 2, 1, 24};
}

struct BackwardShape {
  int rows;  // a thread holds this many registers of S and dP, beside at most 128 of dK and dV
  int keys;
  int stages;
  bool staged = true;       // dQ goes through shared memory, and not straight from registers
  bool by_operand = false;  // two blocks share the keys: one has K and Q, the other V and dO
};

constexpr BackwardShape backward_shape(int head_size, bool takes_turns) {
  if (head_size == 64) return {96, 128, 3};
  if (head_size == 96) return {64, 128, 3};
  // Only staged additions can take turns. Here they load shared memory, which bounds the pass.
  if (head_size == 128) return {64, 128, 3, takes_turns};
  if (head_size == 192) return {64, 64, 2};
  // From here on they leave room for fewer rows, which is slower.
  if (head_size == 256) return {takes_turns ? 48 : 64, 128, 2, takes_turns, true};
  return {takes_turns ? 32 : 48, 64, 2, takes_turns};
}

template <class T, int kSize, bool kTakesTurns = false>
struct Config {
  using Element = T;
  static constexpr int kHeadSize = kSize;
  static constexpr int kColumns = gpu::slice_columns(kSize);
  static constexpr int kSlices = kSize / kColumns;  // each has a block; the two form a pair
  static constexpr ForwardShape kForward = forward_shape(kSize);
  static constexpr BackwardShape kBackward = backward_shape(kSize, kTakesTurns);
};

}  // namespace treefold::sm90
