// The arguments that every attention back end takes, and the CPU's back end.
#include "attention/attention.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstdint>

#include "attention/cpu/kernel.h"
#include "bindings/bindings.h"
#include "bindings/views.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {
namespace {

using Views = std::array<View, 4>;  // k, v, context_k, context_v

KeysValues to_keys_values(const Views& views) {
  return {to_tensor(views[0]), to_tensor(views[1]), to_tensor(views[2]), to_tensor(views[3])};
}

void bind_arguments(const nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16);

  nb::class_<Attention>(module, "Attention")
      .def(
          "__init__",
          [](Attention* self, DType dtype, std::array<int32_t, 4> heads, float scale, float softcap,
             uintptr_t sinks, const View& q, const Views& kv, const View& out, uintptr_t lse) {
            new (self) Attention{.dtype = dtype,
                                 .heads = {heads[0], heads[1], heads[2], heads[3]},
                                 .scale = scale,
                                 .softcap = softcap,
                                 .sinks = to_pointer<float>(sinks),
                                 .q = to_tensor(q),
                                 .kv = to_keys_values(kv),
                                 .out = to_tensor(out),
                                 .lse = to_pointer<float>(lse)};
          },
          "dtype"_a, "heads"_a, "scale"_a, "softcap"_a, "sinks"_a, "q"_a, "kv"_a, "out"_a, "lse"_a);

  nb::class_<Gradients>(module, "Gradients")
      .def(
          "__init__",
          [](Gradients* self, const View& out, const View& q, const Views& kv, uintptr_t sinks) {
            new (self) Gradients{.out = to_tensor(out),
                                 .q = to_tensor(q),
                                 .kv = to_keys_values(kv),
                                 .sinks = to_pointer<float>(sinks)};
          },
          "out"_a, "q"_a, "kv"_a, "sinks"_a);
}

void bind_cpu_kernels(nb::module_& module) {
  using cpu::InstructionSet;
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<InstructionSet>(module, "InstructionSet")
      .value("BASELINE", InstructionSet::kBaseline)
      .value("AVX2", InstructionSet::kAvx2)
      .value("AVX512", InstructionSet::kAvx512);
  module.def("instruction_sets", &cpu::instruction_sets);

  nb::class_<cpu::ForwardKernel>(module, "CpuForward")
      .def(nb::init<const Forest&, int32_t, std::vector<TwoWaySpan>>(), "forest"_a, "window"_a,
           "two_way"_a)
      .def(
          "run",
          [](const cpu::ForwardKernel& kernel, const Attention& attention, InstructionSet set,
             int32_t threads) { kernel.run(attention, {set, threads}); },
          "attention"_a, "instruction_set"_a, "threads"_a, ReleaseGil());

  nb::class_<cpu::BackwardKernel>(module, "CpuBackward")
      .def(nb::init<const Forest&, int32_t, std::vector<TwoWaySpan>>(), "forest"_a, "window"_a,
           "two_way"_a)
      .def(
          "run",
          [](const cpu::BackwardKernel& kernel, const Attention& attention,
             const Gradients& gradients, InstructionSet set,
             int32_t threads) { kernel.run(attention, gradients, {set, threads}); },
          "attention"_a, "gradients"_a, "instruction_set"_a, "threads"_a, ReleaseGil());
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_arguments(module);
  bind_cpu_kernels(module);
}

}  // namespace treefold
