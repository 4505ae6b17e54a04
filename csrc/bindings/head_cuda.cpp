// The head's back end on a GPU. Its arguments are types of the module _core.
#include <nanobind/nanobind.h>

#include <bit>
#include <cstdint>

#include "bindings/bindings.h"
#include "head/gpu/kernel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {

void bind_gpu_head(nb::module_& module) {
  module.def(
      "head_forward",
      [](const head::Chunk& chunk, const head::Scores& scores, uintptr_t stream) {
        gpu::head_forward(chunk, scores, std::bit_cast<cudaStream_t>(stream));
      },
      "chunk"_a, "scores"_a, "stream"_a);
  module.def(
      "head_backward",
      [](const head::Chunk& chunk, const head::Gradients& gradients, uintptr_t stream) {
        gpu::head_backward(chunk, gradients, std::bit_cast<cudaStream_t>(stream));
      },
      "chunk"_a, "gradients"_a, "stream"_a);
}

}  // namespace treefold
