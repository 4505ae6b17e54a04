// The arguments that every back end of the convolution takes, and the CPU's back end.
#include <nanobind/nanobind.h>

#include <cstdint>

#include "bindings/bindings.h"
#include "bindings/views.h"
#include "recurrence/convolution/cpu/kernel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {

void bind_convolution(const nb::module_& module) {
  using convolution::CpuKernel;
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

  module.attr("MAX_CONVOLUTION_WIDTH") = convolution::kMaxWidth;

  nb::class_<convolution::Inputs>(module, "ConvolutionInputs")
      .def(
          "__init__",
          [](convolution::Inputs* self, DType dtype, int32_t channels, int32_t width, bool silu,
             uintptr_t x, int64_t x_stride, uintptr_t taps, uintptr_t entering) {
            new (self) convolution::Inputs{.dtype = dtype,
                                           .channels = channels,
                                           .width = width,
                                           .silu = silu,
                                           .x = to_pointer<void>(x),
                                           .x_stride = x_stride,
                                           .taps = to_pointer<float>(taps),
                                           .entering = to_pointer<float>(entering)};
          },
          "dtype"_a, "channels"_a, "width"_a, "silu"_a, "x"_a, "x_stride"_a, "taps"_a,
          "entering"_a);

  nb::class_<convolution::Results>(module, "ConvolutionResults")
      .def(
          "__init__",
          [](convolution::Results* self, uintptr_t out, uintptr_t leaving) {
            new (self) convolution::Results{to_pointer<void>(out), to_pointer<float>(leaving)};
          },
          "out"_a, "leaving"_a);

  nb::class_<convolution::Gradients>(module, "ConvolutionGradients")
      .def(
          "__init__",
          [](convolution::Gradients* self, uintptr_t out, int64_t out_stride, uintptr_t leaving,
             uintptr_t x, uintptr_t taps, uintptr_t entering) {
            new (self) convolution::Gradients{.out = to_pointer<void>(out),
                                              .out_stride = out_stride,
                                              .leaving = to_pointer<float>(leaving),
                                              .x = to_pointer<void>(x),
                                              .taps = to_pointer<float>(taps),
                                              .entering = to_pointer<float>(entering)};
          },
          "out"_a, "out_stride"_a, "leaving"_a, "x"_a, "taps"_a, "entering"_a);

  nb::class_<CpuKernel>(module, "CpuConvolution")
      .def(nb::init<const Stretches&, int32_t>(), "stretches"_a, "width"_a)
      .def("forward", &CpuKernel::forward, "inputs"_a, "results"_a, "instruction_set"_a,
           "threads"_a, ReleaseGil())
      .def("backward", &CpuKernel::backward, "inputs"_a, "gradients"_a, "instruction_set"_a,
           "threads"_a, ReleaseGil());
}

}  // namespace treefold
