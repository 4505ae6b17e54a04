// Attention on the CPU. Results depend on the instruction set, but not on the number of threads or
// on their timing.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/attention.h"
#include "cpu/instruction_set.h"
#include "forest/backward_plan.h"
#include "forest/forest.h"
#include "forest/forward_plan.h"
#include "forest/mask.h"

namespace treefold::cpu {

// Each kernel is planned once for a forest and its mask, and then runs with any heads.
class ForwardKernel {
 public:
  ForwardKernel(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way);
  void run(const Attention& attention, const Processor& processor) const;

 private:
  class Worker;

  int32_t context_;
  Mask mask_;
  ForwardPlan plan_;
};

class BackwardKernel {
 public:
  BackwardKernel(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way);
  void run(const Attention& attention, const Gradients& gradients,
           const Processor& processor) const;

 private:
  struct Pass;
  class Worker;

  int32_t context_;
  int32_t queries_;
  Mask mask_;
  BackwardPlan plan_;
};

}  // namespace treefold::cpu
