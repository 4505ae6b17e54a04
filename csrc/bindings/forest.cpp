#include "forest/forest.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "bindings/rows.h"
#include "forest/pack.h"
#include "forest/padded_batch.h"
#include "forest/table.h"

namespace treefold {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

// Returns the packed ids and positions, the forest's table, and each sequence's run and length.
nb::tuple pack_sequences(std::span<const Sequence> sequences, std::string_view argument) {
  const Packing packing = [&] {
    const nb::gil_scoped_release unlocked;
    return Packing(sequences, argument);
  }();
  const NewArray<int64_t> ids(packing.tokens());
  const NewArray<int64_t> positions(packing.tokens());
  const NewArray<int32_t> table(table_size(packing.runs().size()));
  const NewArray<int32_t> runs(sequences.size());
  const NewArray<int32_t> lengths(sequences.size());
  {
    const nb::gil_scoped_release unlocked;
    packing.write_tokens(ids.values, positions.values);
    write_table(packing.runs(), 0, table.values);
    for (size_t row = 0; row < sequences.size(); ++row) {
      runs.values[row] = packing.paths()[row].run;
      lengths.values[row] = packing.paths()[row].length;
    }
  }
  return nb::make_tuple(ids.object, positions.object, table.object, runs.object, lengths.object);
}

nb::tuple pack_rows(const nb::list& rows, const nb::callable& read_other,
                    std::string_view argument) {
  return pack_sequences(Rows(rows, read_other).sequences(), argument);
}

nb::tuple pack_padded(const Array<const int64_t, 2>& ids,
                      const std::optional<Array<const uint8_t, 2>>& mask,
                      std::string_view argument) {
  if (mask && (mask->shape(0) != ids.shape(0) || mask->shape(1) != ids.shape(1))) {
    throw std::invalid_argument("attention_mask: its shape differs from that of the ids");
  }
  const PaddedBatch batch(ids.data(), mask ? mask->data() : nullptr, ids.shape(0), ids.shape(1));
  return pack_sequences(batch.sequences(), argument);
}

// `runs` and `lengths` are what packing this forest returned.
nb::object packed_index(const Forest& forest, const Array<const int32_t>& runs,
                        const Array<const int32_t>& lengths) {
  size_t total = 0;
  for (size_t row = 0; row < lengths.size(); ++row) total += lengths(row);
  const NewArray<int64_t> index(total);
  std::span<int64_t> rest = index.values;
  for (size_t row = 0; row < lengths.size(); ++row) {
    write_index(forest, {runs(row), lengths(row)}, rest.first(lengths(row)));
    rest = rest.subspan(lengths(row));
  }
  return index.object;
}

}  // namespace

void bind_forest(nb::module_& module) {
  nb::class_<Forest>(module, "Forest")
      .def(
          "__init__",
          [](Forest* self, uintptr_t table_address, size_t table_length) {
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            const auto* table = reinterpret_cast<const int32_t*>(table_address);
            new (self) Forest(read_table({table, table_length}));
          },
          "table_address"_a, "table_length"_a)
      .def_prop_ro("tokens", &Forest::tokens)
      .def_prop_ro("context", &Forest::context);

  module.def("pack_rows", &pack_rows, "rows"_a, "read_other"_a, "argument"_a);
  module.def("pack_padded", &pack_padded, "ids"_a.noconvert(), "mask"_a.noconvert().none(),
             "argument"_a);
  module.def("packed_index", &packed_index, "forest"_a, "runs"_a, "lengths"_a);
}

}  // namespace treefold
