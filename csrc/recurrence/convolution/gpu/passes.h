// The convolution on a GPU: at most two deterministic launches a pass, on the current device.
// Nothing here waits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/family.h"
#include "gpu/pass.h"
#include "recurrence/convolution/plan.h"

namespace treefold::convolution {

// One pass, for inputs with the dtype, channels and width of `like`.
class GpuPass : public gpu::Pass {
 public:
  GpuPass(const Stretches& stretches, const Inputs& like, bool backward);

  void forward(const Inputs& inputs, const Results& results, std::byte* tables,
               gpu::Stream stream) const;
  void backward(const Inputs& inputs, const Gradients& gradients, std::byte* tables, float* scratch,
                gpu::Stream stream) const;

 private:
  struct Table {
    size_t offset = 0;
    int64_t entries = 0;
  };

  [[nodiscard]] Tables find(std::byte* tables, float* scratch) const;

  Table spans_, segments_, leaving_, sums_, terms_;
};

}  // namespace treefold::convolution
