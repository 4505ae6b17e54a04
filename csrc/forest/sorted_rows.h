// Rows in lexicographic order. Each then shares most with its neighbours, and a subtree of their
// forest is a range of adjacent rows, so the work of any set of rows needs no second look at ids.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "forest/pack.h"

namespace treefold {

// What a model computes after folding. Both are whole numbers.
struct Work {
  double tokens = 0;
  double pairs = 0;  // of a query and a key that it sees

  static Work of_sequence(double length) { return {length, length * (length + 1) / 2}; }

  Work operator+(Work other) const { return {tokens + other.tokens, pairs + other.pairs}; }
  Work operator-(Work other) const { return {tokens - other.tokens, pairs - other.pairs}; }
};

// Adjacent places in the sorted order.
struct RowRange {
  int32_t begin = 0;
  int32_t end = 0;

  [[nodiscard]] int32_t size() const { return end - begin; }
  auto operator<=>(const RowRange&) const = default;
};

// The rows of a rank or of a micro-batch: ascending ranges, none empty.
using Share = std::vector<RowRange>;

class SortedRows {
 public:
  struct Row {
    int32_t number;  // in the caller's batch
    int32_t length;
    int32_t shared;  // tokens, with the row before
  };

  // Equal rows keep their order. Takes O(shared tokens + rows log rows).
  explicit SortedRows(std::span<const Sequence> sequences);

  [[nodiscard]] SortedRows only(const Share& share) const;
  // The same rows, as if nothing were shared from one of `ranges` to the next.
  [[nodiscard]] SortedRows parted(std::span<const RowRange> ranges) const;

  [[nodiscard]] int32_t size() const { return static_cast<int32_t>(rows_.size()); }
  [[nodiscard]] RowRange all() const { return {0, size()}; }
  [[nodiscard]] const Row& operator[](int32_t place) const { return rows_[place]; }

  // The length of the prefix that all rows of a range have. It must not be empty.
  [[nodiscard]] int32_t common(RowRange range) const;

  [[nodiscard]] Work work(RowRange range) const;
  [[nodiscard]] Work work(const Share& share) const;
  // Of shares that are folded apart.
  [[nodiscard]] double tokens(std::span<const Share> shares) const;

 private:
  explicit SortedRows(std::vector<Row> rows);

  std::vector<Row> rows_;
  std::vector<Work> work_before_;
  std::vector<std::vector<int32_t>> least_shared_;  // [level][place], over 2^level places
};

}  // namespace treefold
