// Reads a Python list of rows of ids. Through Python, a row would cost as much as 1,000 tokens do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "forest/pack.h"

namespace treefold {

class Rows {
 public:
  // Reads lists of plain ints, and 1-D CPU tensors of int64 or int32. Any other row goes to
  // `read_other(row, number)`, which returns an int64 array or raises. `rows` must outlive this.
  Rows(const nanobind::list& rows, const nanobind::callable& read_other);

  [[nodiscard]] std::span<const Sequence> sequences() const { return sequences_; }

 private:
  std::optional<Sequence> read_list(const nanobind::list& items);
  std::optional<Sequence> read_tensor(const nanobind::dlpack::dltensor& tensor);

  template <typename Id>
  Sequence copy(const Id* ids, int64_t length, int64_t stride);
  std::span<int64_t> allocate(size_t length);

  std::vector<Sequence> sequences_;
  std::vector<nanobind::object> blocks_;  // hold the rows that had to be copied
  std::span<int64_t> unused_;             // of the last block
};

}  // namespace treefold
