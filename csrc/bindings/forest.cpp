#include "forest/forest.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "bindings/bindings.h"
#include "forest/pack.h"
#include "forest/padded_batch.h"
#include "forest/table.h"

namespace treefold {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

template <typename Scalar, size_t kAxes = 1>
using Array = nb::ndarray<Scalar, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

// NumPy asks for huge pages. With small ones, page faults would take longer than packing does.
template <typename Scalar>
struct NewArray {
  NewArray(size_t size, const char* dtype)
      : object(nb::module_::import_("numpy").attr("empty")(size, dtype)),
        values(nb::cast<Array<Scalar>>(object, false).data(), size) {}

  nb::object object;
  std::span<Scalar> values;
};

// Returns the packed ids and positions, the forest's table, and each sequence's run and length.
nb::tuple pack_sequences(std::span<const Sequence> sequences, std::string_view argument) {
  const Packing packing = [&] {
    const nb::gil_scoped_release unlocked;
    return Packing(sequences, argument);
  }();
  const NewArray<int64_t> ids(packing.tokens(), "int64");
  const NewArray<int64_t> positions(packing.tokens(), "int64");
  const NewArray<int32_t> table(table_size(packing.runs().size()), "int32");
  const NewArray<int32_t> runs(sequences.size(), "int32");
  const NewArray<int32_t> lengths(sequences.size(), "int32");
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

nb::tuple pack_rows(const std::vector<Array<const int64_t>>& rows, std::string_view argument) {
  std::vector<Sequence> sequences;
  sequences.reserve(rows.size());
  for (const auto& row : rows) sequences.emplace_back(row.data(), row.size());
  return pack_sequences(sequences, argument);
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
  const NewArray<int64_t> index(total, "int64");
  std::span<int64_t> rest = index.values;
  for (size_t row = 0; row < lengths.size(); ++row) {
    write_index(forest, {runs(row), lengths(row)}, rest.first(lengths(row)));
    rest = rest.subspan(lengths(row));
  }
  return index.object;
}

// None unless every item is a plain int that fits. NumPy would take True for 1, and 1.5 too.
nb::object plain_ints(const nb::list& items) {
  const NewArray<int64_t> ints(items.size(), "int64");
  auto next = ints.values.begin();
  for (const nb::handle item : items) {
    if (!PyLong_CheckExact(item.ptr())) return nb::none();
    int overflow = 0;
    *next++ = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (overflow != 0) return nb::none();
  }
  return ints.object;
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

  module.def("pack_rows", &pack_rows, "rows"_a.noconvert(), "argument"_a);
  module.def("pack_padded", &pack_padded, "ids"_a.noconvert(), "mask"_a.noconvert().none(),
             "argument"_a);
  module.def("packed_index", &packed_index, "forest"_a, "runs"_a, "lengths"_a);
  module.def("plain_ints", &plain_ints, "items"_a);
}

}  // namespace treefold
