// A forest planned for one GPU kernel. Made once a batch; every layer reuses it.
//
// The caller owns all device memory: it uploads the tables once, and lends scratch to each run.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace treefold::gpu {

// Hands out aligned offsets into one allocation.
class Arena {
 public:
  size_t reserve(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return offset;
  }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kAlignment = 256;
  size_t bytes_ = 0;
};

template <class T>
T* at(std::byte* base, size_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

class Pass {
 public:
  [[nodiscard]] size_t table_bytes() const { return tables_.size(); }
  void write_tables(std::byte* tables) const { std::ranges::copy(tables_, tables); }
  [[nodiscard]] size_t scratch_bytes() const { return scratch_.bytes(); }

 protected:
  // Returns the table's offset.
  template <class T>
  size_t add_table(const std::vector<T>& table) {
    const auto bytes = std::as_bytes(std::span(table));
    const size_t offset = table_offsets_.reserve(bytes.size());
    tables_.resize(table_offsets_.bytes());
    std::ranges::copy(bytes, tables_.data() + offset);
    return offset;
  }

  Arena scratch_;

 private:
  Arena table_offsets_;
  std::vector<std::byte> tables_;
};

}  // namespace treefold::gpu
