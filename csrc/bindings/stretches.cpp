// The plan that the delta rule and the convolution share.
#include "recurrence/stretches.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <vector>

#include "bindings/bindings.h"

namespace treefold {

void bind_stretches(const nanobind::module_& module) {
  using nanobind::literals::operator""_a;
  nanobind::class_<Stretches>(module, "Stretches")
      .def(nanobind::init<const Forest&, const std::vector<int32_t>&>(), "forest"_a, "exits"_a)
      .def_prop_ro("entries",
                   [](const Stretches& stretches) {
                     return std::vector(stretches.entries().begin(), stretches.entries().end());
                   })
      .def_prop_ro("exits", &Stretches::exits)
      .def_prop_ro("forks", &Stretches::forks);
}

}  // namespace treefold
