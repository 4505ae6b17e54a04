// The shapes of the convolution's kernels.
//
//   kTaps       the filter's width, or kMaxWidth for any
//   kChannels   of a thread
//   kBatch      tokens whose loads are in flight
//   kBlocks     on one multiprocessor, which limits a thread's registers
//   kWaves      spans for each block that the device holds at once
#pragma once

#include "recurrence/convolution/convolution.h"

namespace treefold::convolution {

inline constexpr int kThreads = 128;

// Short spans balance the load, and cost only the rows before them.
template <class Element, int kWidth>
struct ForwardConfig {
  static constexpr int kTaps = kWidth;
  static constexpr int kChannels = 4;
  static constexpr int kBatch = 16 / sizeof(Element);
  static constexpr int kBlocks = 6;
  static constexpr int kWaves = 8;
};

// Each span also writes and reads a dozen shares, so spans are as long as can be.
template <class Element, int kWidth>
struct BackwardConfig {
  static constexpr int kTaps = kWidth;
  static constexpr int kChannels = 4;
  static constexpr int kBatch = 16 / sizeof(Element);
  static constexpr int kBlocks = 3;
  static constexpr int kWaves = 1;
};

// Either pass, for unusual widths and for rows that vector loads cannot read.
struct GeneralConfig {
  static constexpr int kTaps = kMaxWidth;
  static constexpr int kChannels = 1;
  static constexpr int kBatch = 8;
  static constexpr int kBlocks = 4;
  static constexpr int kWaves = 1;
};

}  // namespace treefold::convolution
