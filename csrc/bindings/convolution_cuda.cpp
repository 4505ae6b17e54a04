// The convolution's back end on a GPU. Its arguments are types of the module _core.
#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>

#include "bindings/bindings.h"
#include "bindings/views.h"
#include "recurrence/convolution/gpu/passes.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {

void bind_gpu_convolution(const nb::module_& module) {
  using convolution::GpuPass;
  using convolution::Inputs;

  nb::class_<GpuPass, gpu::Pass>(module, "ConvolutionPass")
      .def(nb::init<const Stretches&, const Inputs&, bool>(), "stretches"_a, "like"_a, "backward"_a)
      .def(
          "forward",
          [](const GpuPass& pass, const Inputs& inputs, const convolution::Results& results,
             uintptr_t tables, uintptr_t stream) {
            pass.forward(inputs, results, to_pointer<std::byte>(tables),
                         to_pointer<CUstream_st>(stream));
          },
          "inputs"_a, "results"_a, "tables"_a, "stream"_a)
      .def(
          "backward",
          [](const GpuPass& pass, const Inputs& inputs, const convolution::Gradients& gradients,
             uintptr_t tables, uintptr_t scratch, uintptr_t stream) {
            pass.backward(inputs, gradients, to_pointer<std::byte>(tables),
                          to_pointer<float>(scratch), to_pointer<CUstream_st>(stream));
          },
          "inputs"_a, "gradients"_a, "tables"_a, "scratch"_a, "stream"_a);
}

}  // namespace treefold
