// treefold._inspect: the forest of a file of rollouts, and its partings.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <iterator>
#include <stdexcept>

#include "bindings/arrays.h"
#include "inspect/partings.h"
#include "inspect/prefix_tree.h"

namespace treefold::inspect {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

nb::object read_tokens(const PrefixTree& tree, int32_t branch, int32_t begin, int32_t end) {
  if (branch < 0 || branch >= std::ssize(tree.branches()) || begin < 0 || begin > end ||
      end > tree.branches()[branch].end()) {
    throw std::out_of_range("the tree has no such tokens");
  }
  const NewArray<Token> tokens(end - begin);
  tree.read({branch, end}, tokens.values);
  return tokens.object;
}

nb::list list_branches(const PrefixTree& tree) {
  nb::list branches;
  for (const Branch& branch : tree.branches()) {
    branches.append(nb::make_tuple(branch.stem.branch, branch.begin(), branch.end()));
  }
  return branches;
}

nb::list list_runs(const PrefixTree& tree) {
  nb::list runs;
  for (const BranchRun& run : tree.runs()) {
    runs.append(nb::make_tuple(run.parent, run.branch, run.position, run.length));
  }
  return runs;
}

void bind(nb::module_& module) {
  nb::class_<Place>(module, "Place")
      .def(nb::init<>())
      .def_ro("branch", &Place::branch)
      .def_ro("length", &Place::length);
  nb::class_<Gap>(module, "Gap")
      .def(nb::init<int32_t, int32_t, int32_t>(), "branch"_a, "begin"_a, "end"_a)
      .def_ro("branch", &Gap::branch)
      .def_ro("begin", &Gap::begin)
      .def_ro("end", &Gap::end)
      .def_prop_ro("size", &Gap::size);
  nb::class_<Parting>(module, "Parting")
      .def(nb::init<Gap, Gap, int32_t>(), "own"_a, "other"_a, "alike"_a)
      .def_ro("own", &Parting::own)
      .def_ro("other", &Parting::other)
      .def_ro("alike", &Parting::alike);
  nb::class_<PrefixTree>(module, "PrefixTree")
      .def(nb::init<>())
      .def(
          "extend",
          [](PrefixTree& tree, Place place, const Array<const Token>& tokens) {
            return tree.extend(place, {tokens.data(), tokens.size()});
          },
          "place"_a, "tokens"_a)
      .def("read", &read_tokens, "branch"_a, "begin"_a, "end"_a)
      .def("branches", &list_branches)
      .def("runs", &list_runs);
  module.def("find_partings", &find_partings, "tree"_a, "least_alike"_a,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace treefold::inspect

NB_MODULE(_inspect, module) { treefold::inspect::bind(module); }
