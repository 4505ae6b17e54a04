#include "forest/pieces.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "forest/table.h"

namespace treefold {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

nb::object as_indices(const std::vector<int32_t>& values) {
  const NewArray<int64_t> array(values.size());
  std::ranges::copy(values, array.values.begin());
  return array.object;
}

// Returns each piece's depth, table, tokens, path and rows.
nb::list pieces_as_arrays(const Forest& forest, const Array<const int32_t>& last_tokens,
                          int32_t max_tokens, const Array<const int32_t>& whole) {
  const std::vector<Piece> pieces = [&] {
    const nb::gil_scoped_release unlocked;
    return cut_into_pieces(forest, {last_tokens.data(), last_tokens.size()}, max_tokens,
                           {whole.data(), whole.size()});
  }();
  nb::list result;
  for (const Piece& piece : pieces) {
    const NewArray<int32_t> table(table_size(piece.shapes.size()));
    write_table(piece.shapes, piece.context, table.values);
    result.append(nb::make_tuple(piece.depth, table.object, as_indices(piece.tokens),
                                 as_indices(piece.path), as_indices(piece.rows)));
  }
  return result;
}

}  // namespace

void bind_pieces(nb::module_& module) {
  module.def("cut_into_pieces", &pieces_as_arrays, "forest"_a, "last_tokens"_a, "max_tokens"_a,
             "whole"_a);
  module.def(
      "merge_depths",
      [](const std::vector<std::vector<int32_t>>& ranks) { return merge_depths(ranks); },
      "ranks"_a);
}

}  // namespace treefold
