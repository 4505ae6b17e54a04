#include "tune/diagnosis/diagnosis.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/tune/bindings.h"
#include "tune/diagnosis/names.h"

namespace treefold::tune {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

void bind_profile(const nb::module_& module) {
  nb::class_<SourceLine>(module, "SourceLine")
      .def_ro("file", &SourceLine::file)
      .def_ro("line", &SourceLine::line);
  nb::class_<Instruction>(module, "Instruction")
      .def_ro("opcode", &Instruction::opcode)
      .def_ro("operands", &Instruction::operands)
      .def_ro("source", &Instruction::source)
      .def_ro("executed", &Instruction::executed)
      .def_ro("samples", &Instruction::samples);
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("symbol", &Kernel::symbol)
      .def_prop_ro("short_name",
                   [](const Kernel& kernel) { return without_signature(kernel.name); })
      .def_prop_ro("function",
                   [](const Kernel& kernel) {
                     const std::string name = outline(kernel.name);
                     return name.substr(0, name.find('<'));
                   })
      .def_ro("metrics", &Kernel::metrics)
      .def_ro("code", &Kernel::code)
      .def_ro("counted", &Kernel::counted)
      .def_ro("seconds", &Kernel::seconds)
      .def_ro("launches", &Kernel::launches);
  nb::enum_<Event::Kind>(module, "EventKind")
      .value("kernel", Event::Kind::kKernel)
      .value("copy", Event::Kind::kCopy)
      .value("call", Event::Kind::kCall);
  nb::class_<Event>(module, "Event")
      .def(
          nb::init<Event::Kind, std::string, double, double, int64_t, int64_t, int64_t, int64_t>());
  nb::class_<Device>(module, "Device")
      .def(nb::init<std::string, int64_t, int64_t, int64_t, int64_t, int64_t>());
  nb::class_<Work>(module, "Work").def(nb::init<double, double, std::string>());
  nb::class_<Profile>(module, "Profile")
      .def(nb::init<>())
      .def(
          "read",
          [](Profile& profile, std::string_view text, const std::vector<Cells>& rows) {
            // One file may be a build log followed by a listing.
            const bool log = read_ptxas_log(text, profile);
            return read_ncu_csv(rows, profile) || read_sass(text, profile) || log;
          },
          "text"_a, "rows"_a)
      .def("finish", &Profile::finish)
      .def_ro("kernels", &Profile::kernels)
      .def_rw("events", &Profile::events)
      .def_rw("device", &Profile::device)
      .def_rw("work", &Profile::work);
}

}  // namespace

void bind_diagnosis(nb::module_& module) {
  bind_profile(module);
  nb::enum_<Bound>(module, "Bound")
      .value("compute", Bound::kCompute)
      .value("memory", Bound::kMemory)
      .value("latency", Bound::kLatency)
      .value("mixed", Bound::kMixed)
      .value("unknown", Bound::kUnknown);
  nb::class_<Roofline>(module, "Roofline")
      .def_ro("bound", &Roofline::bound)
      .def_ro("measured", &Roofline::measured)
      .def_ro("summary", &Roofline::summary);
  nb::class_<Tool>(module, "Tool")
      .def_ro("name", &Tool::name)
      .def_ro("summary", &Tool::summary)
      .def_ro("needs", &Tool::needs)
      .def_ro("bounds", &Tool::bounds);
  nb::class_<Finding>(module, "Finding")
      .def_ro("title", &Finding::title)
      .def_ro("evidence", &Finding::evidence)
      .def_ro("source", &Finding::source)
      .def_ro("advice", &Finding::advice)
      .def_ro("gain", &Finding::gain)
      .def_ro("estimated", &Finding::estimated);
  nb::class_<Report>(module, "Report")
      .def_ro("tool", &Report::tool)
      .def_ro("kernel", &Report::kernel)
      .def_ro("finding", &Report::finding);
  nb::class_<Diagnosis>(module, "Diagnosis")
      .def(nb::init<const Profile&>(), nb::keep_alive<1, 2>())
      .def("run", &Diagnosis::run, "names"_a.none(), "kernels"_a.none())
      .def("whole_gain", &Diagnosis::whole_gain, "kernel"_a, "gain"_a)
      .def_prop_ro("rooflines", &Diagnosis::rooflines)
      .def_prop_ro("seconds", &Diagnosis::seconds)
      .def_prop_ro("summary", &Diagnosis::summary);
  module.def("built_in_tools", &built_in_tools, nb::rv_policy::copy);
}

}  // namespace treefold::tune
