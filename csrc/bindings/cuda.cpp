// The GPU's back end. It shares the types Forest, Attention and Gradients with the module _core.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "attention/gpu/family.h"
#include "attention/gpu/passes.h"
#include "bindings/bindings.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace treefold;
using namespace treefold::gpu;

NB_MODULE(_cuda, module) {
  nb::module_::import_("treefold._core");
  bind_gpu_head(module);

  nb::enum_<Family>(module, "Family").value("sm80", Family::kSm80).value("sm90", Family::kSm90);

  nb::class_<Pass>(module, "Pass")
      .def_prop_ro("table_bytes", [](const Pass& pass) { return pass.tables().size(); })
      .def_prop_ro("scratch_bytes", &Pass::scratch_bytes)
      .def(
          "write_tables",
          [](const Pass& pass, uintptr_t address) {
            std::ranges::copy(pass.tables(), std::bit_cast<std::byte*>(address));
          },
          "address"_a);

  nb::class_<ForwardPass, Pass>(module, "ForwardPass")
      .def(
          "__init__",
          [](ForwardPass* self, Family family, const Forest& forest, const Attention& like,
             int32_t window) {
            const Kernels kernels = find_kernels(family, like.dtype, like.heads);
            new (self) ForwardPass(kernels.forward, forest, like.heads, window);
          },
          "family"_a, "forest"_a, "like"_a, "window"_a)
      .def(
          "run",
          [](const ForwardPass& pass, const Attention& attention, uintptr_t tables,
             uintptr_t scratch, uintptr_t stream) {
            pass.run(attention, std::bit_cast<std::byte*>(tables),
                     std::bit_cast<std::byte*>(scratch), std::bit_cast<Stream>(stream));
          },
          "attention"_a, "tables"_a, "scratch"_a, "stream"_a);

  nb::class_<BackwardPass, Pass>(module, "BackwardPass")
      .def(
          "__init__",
          [](BackwardPass* self, Family family, const Forest& forest, const Attention& like,
             int32_t window, bool deterministic) {
            const Kernels kernels = find_kernels(family, like.dtype, like.heads);
            new (self) BackwardPass(kernels.backward, forest, like.heads, window, deterministic);
          },
          "family"_a, "forest"_a, "like"_a, "window"_a, "deterministic"_a)
      .def(
          "run",
          [](const BackwardPass& pass, const Attention& attention, const Gradients& gradients,
             uintptr_t tables, uintptr_t scratch, uintptr_t stream) {
            pass.run(attention, gradients, std::bit_cast<std::byte*>(tables),
                     std::bit_cast<std::byte*>(scratch), std::bit_cast<Stream>(stream));
          },
          "attention"_a, "gradients"_a, "tables"_a, "scratch"_a, "stream"_a);
}
