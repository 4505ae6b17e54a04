#include "layout/rewrite/rewrite.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/layout/bindings.h"
#include "layout/rewrite/survey.h"

namespace nb = nanobind;

namespace treefold::layout {

void bind_rewrite(nb::module_& module) {
  using rewrite::Copy;
  using rewrite::Options;
  using rewrite::Result;
  using rewrite::Survey;

  nb::class_<Options>(module, "RewriteOptions")
      .def(nb::init<>())
      .def_rw("max_rank", &Options::max_rank)
      .def_rw("avoid", &Options::avoid)
      .def_rw("keep", &Options::keep)
      .def_rw("exact", &Options::exact)
      .def_rw("symbols", &Options::symbols)
      .def_rw("operation_limit", &Options::operation_limit);
  nb::class_<Result>(module, "Rewritten")
      .def_ro("graph", &Result::graph)
      .def_ro("proofs", &Result::proofs)
      .def_ro("unproved", &Result::unproved);
  module.def("rewrite", rewrite::rewrite);

  nb::class_<Copy>(module, "SurveyedCopy")
      .def_ro("node", &Copy::node)
      .def_ro("bytes", &Copy::bytes)
      .def_ro("blocker", &Copy::blocker);
  nb::class_<Survey>(module, "Survey")
      .def_ro("copies", &Survey::copies)
      .def_ro("written_bytes", &Survey::written_bytes)
      .def_ro("multiply_adds", &Survey::multiply_adds);
  module.def("survey", rewrite::survey);
}

}  // namespace treefold::layout
