// The GPU's back end. It shares the types Forest, Attention and Gradients with the module _core.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <cstdint>

#include "attention/gpu/family.h"
#include "attention/gpu/passes.h"
#include "bindings/bindings.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace treefold;
using namespace treefold::gpu;

namespace {

using Addresses = std::array<uintptr_t, 4>;  // the members of a Device

template <class Tables>
nb::class_<Tables> bind_tables(nb::module_& module, const char* name) {
  return nb::class_<Tables>(module, name)
      .def_prop_ro("table_bytes", &Tables::table_bytes)
      .def(
          "write_tables",
          [](const Tables& tables, uintptr_t address) {
            tables.write_tables(std::bit_cast<std::byte*>(address));
          },
          "address"_a);
}

}  // namespace

NB_MODULE(_cuda, module) {
  nb::module_::import_("treefold._core");
  module.attr("CUDA_VERSION") =
      nb::str("{}.{}").format(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.attr("ARCHITECTURES") = TREEFOLD_ARCHITECTURES;  // as CMake spells them
  bind_gpu_head(module);

  nb::enum_<Family>(module, "Family").value("sm80", Family::kSm80).value("sm90", Family::kSm90);

  bind_tables<MaskTables>(module, "MaskTables")
      .def(nb::init<const Forest&, int32_t, std::vector<TwoWaySpan>>(), "forest"_a, "window"_a,
           "two_way"_a);
  bind_tables<Pass>(module, "Pass").def_prop_ro("scratch_bytes", &Pass::scratch_bytes);
  bind_gpu_delta_rule(module);
  bind_gpu_convolution(module);

  nb::class_<ForwardPass, Pass>(module, "ForwardPass")
      .def(
          "__init__",
          [](ForwardPass* self, Family family, const Forest& forest, const MaskTables& mask,
             const Attention& like) {
            const Kernels kernels = find_kernels(family, like.dtype, like.heads);
            new (self) ForwardPass(kernels.forward, forest, mask.mask(), like.heads);
          },
          "family"_a, "forest"_a, "mask"_a, "like"_a)
      .def(
          "run",
          [](const ForwardPass& pass, const Attention& attention, const Addresses& device) {
            pass.run(attention, std::bit_cast<Device>(device));
          },
          "attention"_a, "device"_a);

  nb::class_<BackwardPass, Pass>(module, "BackwardPass")
      .def(
          "__init__",
          [](BackwardPass* self, Family family, const Forest& forest, const MaskTables& mask,
             const Attention& like, bool deterministic) {
            const Kernels kernels = find_kernels(family, like.dtype, like.heads);
            new (self)
                BackwardPass(deterministic ? kernels.deterministic_backward : kernels.backward,
                             forest, mask.mask(), like.heads, deterministic);
          },
          "family"_a, "forest"_a, "mask"_a, "like"_a, "deterministic"_a)
      .def(
          "run",
          [](const BackwardPass& pass, const Attention& attention, const Gradients& gradients,
             const Addresses& device) {
            pass.run(attention, gradients, std::bit_cast<Device>(device));
          },
          "attention"_a, "gradients"_a, "device"_a);
}
