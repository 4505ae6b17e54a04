// A forest planned for the delta rule's GPU kernels.
#pragma once

#include <cstddef>

#include "gpu/pass.h"
#include "recurrence/gpu/kernel.h"

namespace treefold::delta {

// Where a run finds the uploaded tables and its scratch, and the stream that may use them.
struct Device {
  std::byte* tables;
  std::byte* scratch;
  gpu::Stream stream;
};

class Pass : public gpu::Pass {
 public:
  // Serves calls with the dtype and sizes of `like`. Throws std::invalid_argument if no kernel
  // does.
  Pass(gpu::Family family, const Stretches& stretches, const DeltaRule& like, bool backward);

  void forward(const DeltaRule& rule, const Device& device) const;
  void backward(const DeltaRule& rule, const DeltaGradients& gradients, bool deterministic,
                const Device& device) const;

 private:
  [[nodiscard]] Job start(const DeltaRule& rule, const Device& device) const;

  Kernels kernels_;
  Job counts_{};
  size_t chunks_, walks_;
  size_t arrivals_, counter_bytes_, errors_ = 0, states_ = 0, d_states_ = 0;
};

}  // namespace treefold::delta
