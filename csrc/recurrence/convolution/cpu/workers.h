// The CPU's workers. They are compiled once for each instruction set, and called through a table.
#pragma once

#include <cstdint>

#include "recurrence/convolution/plan.h"

namespace treefold::convolution {

inline constexpr int32_t kJobChannels = 256;

// One entry of a plan's table, for up to kJobChannels channels.
struct Job {
  const Inputs& inputs;
  const Tables& tables;
  int64_t index;
  int32_t first_channel;
};

struct Workers {
  void (*forward)(const Job& span, const Results& results);
  void (*copy_leaving)(const Job& row, const Results& results);
  void (*backward)(const Job& span, const Gradients& gradients);
  void (*sum)(const Job& sum, const Gradients& gradients);

  static const Workers kBaseline, kAvx2, kAvx512;
};

}  // namespace treefold::convolution
