// The delta rule's back end on a GPU. Its arguments are types of the module _core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <array>
#include <bit>
#include <cstdint>

#include "bindings/bindings.h"
#include "recurrence/gpu/passes.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {

void bind_gpu_delta_rule(const nb::module_& module) {
  using Addresses = std::array<uintptr_t, 3>;  // the members of a Device

  nb::class_<delta::Pass, gpu::Pass>(module, "DeltaPass")
      .def(nb::init<gpu::Family, const Stretches&, const DeltaRule&, bool>(), "family"_a,
           "stretches"_a, "like"_a, "backward"_a)
      .def(
          "forward",
          [](const delta::Pass& pass, const DeltaRule& rule, const Addresses& device) {
            pass.forward(rule, std::bit_cast<delta::Device>(device));
          },
          "rule"_a, "device"_a)
      .def(
          "backward",
          [](const delta::Pass& pass, const DeltaRule& rule, const DeltaGradients& gradients,
             bool deterministic, const Addresses& device) {
            pass.backward(rule, gradients, deterministic, std::bit_cast<delta::Device>(device));
          },
          "rule"_a, "gradients"_a, "deterministic"_a, "device"_a);
}

}  // namespace treefold
