// The arguments that every back end of the delta rule takes, and the CPU's back end.
#include "recurrence/delta_rule.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include <array>
#include <cstdint>

#include "bindings/bindings.h"
#include "bindings/views.h"
#include "recurrence/cpu/kernel.h"

namespace treefold {

void bind_delta_rule(nanobind::module_& module) {
  namespace nb = nanobind;
  using nb::literals::operator""_a;
  using cpu::InstructionSet;
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
  using Tensors = std::array<View, 4>;  // q, k, v, out

  nb::class_<DeltaRule>(module, "DeltaRule")
      .def(
          "__init__",
          [](DeltaRule* self, DType dtype, std::array<int32_t, 4> heads, float scale,
             bool normalize, bool correct, const Tensors& tensors, uintptr_t g, uintptr_t beta,
             uintptr_t forks, uintptr_t saved) {
            new (self) DeltaRule{.dtype = dtype,
                                 .heads = heads[0],
                                 .key_heads = heads[1],
                                 .key_size = heads[2],
                                 .value_size = heads[3],
                                 .scale = scale,
                                 .normalize = normalize,
                                 .correct = correct,
                                 .q = to_tensor(tensors[0]),
                                 .k = to_tensor(tensors[1]),
                                 .v = to_tensor(tensors[2]),
                                 .g = to_pointer<float>(g),
                                 .beta = to_pointer<float>(beta),
                                 .forks = to_pointer<float>(forks),
                                 .saved = to_pointer<void>(saved),
                                 .out = to_tensor(tensors[3])};
          },
          "dtype"_a, "heads"_a, "scale"_a, "normalize"_a, "correct"_a, "tensors"_a, "g"_a, "beta"_a,
          "forks"_a, "saved"_a);

  nb::class_<DeltaGradients>(module, "DeltaGradients")
      .def(
          "__init__",
          [](DeltaGradients* self, const Tensors& tensors, uintptr_t g, uintptr_t beta,
             uintptr_t forks) {
            new (self) DeltaGradients{.out = to_tensor(tensors[3]),
                                      .q = to_tensor(tensors[0]),
                                      .k = to_tensor(tensors[1]),
                                      .v = to_tensor(tensors[2]),
                                      .g = to_pointer<float>(g),
                                      .beta = to_pointer<float>(beta),
                                      .forks = to_pointer<float>(forks)};
          },
          "tensors"_a, "g"_a, "beta"_a, "forks"_a);

  module.def(
      "delta_forward",
      [](const Stretches& stretches, const DeltaRule& rule, InstructionSet set, int32_t threads) {
        cpu::delta_forward(stretches, rule, {set, threads});
      },
      "stretches"_a, "rule"_a, "instruction_set"_a, "threads"_a, ReleaseGil());
  module.def(
      "delta_backward",
      [](const Stretches& stretches, const DeltaRule& rule, const DeltaGradients& gradients,
         InstructionSet set,
         int32_t threads) { cpu::delta_backward(stretches, rule, gradients, {set, threads}); },
      "stretches"_a, "rule"_a, "gradients"_a, "instruction_set"_a, "threads"_a, ReleaseGil());
}

}  // namespace treefold
