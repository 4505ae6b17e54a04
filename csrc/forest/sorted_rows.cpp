#include "forest/sorted_rows.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

namespace treefold {
namespace {

using Row = SortedRows::Row;

// Each list's first row holds what it shares with the row written last. The one that shares more
// comes first; only at a tie are ids compared, and only past that prefix.
void merge(std::span<const Sequence> sequences, std::span<Row> left, std::span<Row> right,
           Row* merged) {
  while (!left.empty() && !right.empty()) {
    Row& first = left.front();
    Row& second = right.front();
    bool in_order = first.shared > second.shared;
    if (first.shared == second.shared) {
      const Sequence a = sequences[first.number].subspan(first.shared);
      const Sequence b = sequences[second.number].subspan(first.shared);
      const auto [in_a, in_b] = std::ranges::mismatch(a, b);
      in_order = in_a == a.end() || (in_b != b.end() && *in_a < *in_b);
      (in_order ? second : first).shared += static_cast<int32_t>(in_a - a.begin());
    }
    std::span<Row>& from = in_order ? left : right;
    *merged++ = from.front();
    from = from.subspan(1);
  }
  std::ranges::copy(left.empty() ? right : left, merged);
}

std::vector<Row> sort_rows(std::span<const Sequence> sequences) {
  std::vector<Row> rows;
  rows.reserve(sequences.size());
  for (const Sequence ids : sequences) {
    rows.push_back({static_cast<int32_t>(rows.size()), static_cast<int32_t>(ids.size()), 0});
  }
  std::vector<Row> merged(rows.size());
  for (size_t width = 1; width < rows.size(); width *= 2) {
    for (size_t begin = 0; begin < rows.size(); begin += 2 * width) {
      const auto both = std::span(rows).subspan(begin, std::min(2 * width, rows.size() - begin));
      const size_t middle = std::min(width, both.size());
      merge(sequences, both.first(middle), both.subspan(middle), &merged[begin]);
    }
    rows.swap(merged);
  }
  return rows;
}

}  // namespace

SortedRows::SortedRows(std::span<const Sequence> sequences) : SortedRows(sort_rows(sequences)) {}

SortedRows::SortedRows(std::vector<Row> rows)
    : rows_(std::move(rows)), work_before_(1), least_shared_(1) {
  for (const Row& row : rows_) {
    const Work added = Work::of_sequence(row.length) - Work::of_sequence(row.shared);
    work_before_.push_back(work_before_.back() + added);
    least_shared_[0].push_back(row.shared);
  }
  for (size_t half = 1; 2 * half <= rows_.size(); half *= 2) {
    const std::vector<int32_t>& below = least_shared_.back();
    std::vector<int32_t> level(below.size() - half);
    for (size_t place = 0; place < level.size(); ++place) {
      level[place] = std::min(below[place], below[place + half]);
    }
    least_shared_.push_back(std::move(level));
  }
}

SortedRows SortedRows::only(const Share& share) const {
  std::vector<Row> kept;
  int32_t last = kNone;
  for (const RowRange range : share) {
    for (int32_t place = range.begin; place < range.end; last = place++) {
      kept.push_back(rows_[place]);
      kept.back().shared = last == kNone ? 0 : common({last, place + 1});
    }
  }
  return SortedRows(std::move(kept));
}

SortedRows SortedRows::parted(std::span<const RowRange> ranges) const {
  std::vector<Row> rows = rows_;
  for (const RowRange range : ranges) rows[range.begin].shared = 0;
  return SortedRows(std::move(rows));
}

int32_t SortedRows::common(RowRange range) const {
  if (range.size() == 1) return rows_[range.begin].length;
  const auto places = std::bit_floor(static_cast<uint32_t>(range.size() - 1));
  const std::vector<int32_t>& least = least_shared_[std::countr_zero(places)];
  return std::min(least[range.begin + 1], least[range.end - places]);
}

Work SortedRows::work(RowRange range) const {
  if (range.size() == 0) return {};
  return work_before_[range.end] - work_before_[range.begin] +
         Work::of_sequence(rows_[range.begin].shared);
}

Work SortedRows::work(const Share& share) const {
  Work total;
  int32_t last = kNone;
  for (const RowRange range : share) {
    total = total + work(range);
    if (last != kNone) total = total - Work::of_sequence(common({last, range.begin + 1}));
    last = range.end - 1;
  }
  return total;
}

double SortedRows::tokens(std::span<const Share> shares) const {
  double total = 0;
  for (const Share& share : shares) total += work(share).tokens;
  return total;
}

}  // namespace treefold
