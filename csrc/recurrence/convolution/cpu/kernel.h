// The convolution on the CPU. Results depend on the instruction set, but not on the number of
// threads.
#pragma once

#include <cstdint>

#include "cpu/instruction_set.h"
#include "recurrence/convolution/plan.h"

namespace treefold::convolution {

class CpuKernel {
 public:
  CpuKernel(const Stretches& stretches, int32_t width);

  // Both throw std::invalid_argument unless this processor runs `set`.
  void forward(const Inputs& inputs, const Results& results, cpu::InstructionSet set,
               int32_t threads) const;
  void backward(const Inputs& inputs, const Gradients& gradients, cpu::InstructionSet set,
                int32_t threads) const;

 private:
  Plan plan_;
};

}  // namespace treefold::convolution
