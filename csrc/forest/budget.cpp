#include "forest/budget.h"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <utility>

namespace treefold {
namespace {

// Rows that share up to 1/64 more than their whole subtree does, such as responses that happen to
// start with the same word, count as siblings: kept together, they would only pack worse.
constexpr int32_t kChanceSharing = 64;

bool fits(const SortedRows& rows, RowRange range, int64_t max_tokens) {
  return rows.work(range).tokens <= static_cast<double>(max_tokens);
}

// Best fit, largest first. All `items` start with the same `prefix` tokens, which a bin holds once.
std::vector<Share> pack_bins(const SortedRows& rows, const std::vector<Share>& items,
                             int32_t prefix, int64_t max_tokens) {
  std::vector<std::pair<int64_t, size_t>> sizes;
  sizes.reserve(items.size());
  for (const Share& item : items) {
    sizes.emplace_back(static_cast<int64_t>(rows.work(item).tokens) - prefix, sizes.size());
  }
  std::ranges::sort(sizes, std::greater{});

  std::vector<Share> bins;
  std::multimap<int64_t, size_t> by_room;
  for (const auto& [size, item] : sizes) {
    auto tightest = by_room.lower_bound(size);
    if (tightest == by_room.end()) {
      tightest = by_room.emplace(max_tokens - prefix, bins.size());
      bins.emplace_back();
    }
    const auto [room, bin] = *tightest;
    by_room.erase(tightest);
    by_room.emplace(room - size, bin);
    bins[bin].insert(bins[bin].end(), items[item].begin(), items[item].end());
  }
  for (Share& bin : bins) std::ranges::sort(bin);
  return bins;
}

// The prefix grows by a factor at each level, so there are at most about a thousand.
// NOLINTNEXTLINE(misc-no-recursion)
std::vector<Share> fit_subtree(const SortedRows& rows, RowRange subtree, int64_t max_tokens) {
  if (fits(rows, subtree, max_tokens)) return {{subtree}};

  const int32_t prefix = rows.common(subtree);
  std::vector<Share> items;
  for (int32_t begin = subtree.begin, end = begin + 1; begin < subtree.end; ++end) {
    if (end < subtree.end && rows[end].shared > prefix + prefix / kChanceSharing) continue;
    for (Share& item : fit_subtree(rows, {begin, end}, max_tokens)) {
      items.push_back(std::move(item));
    }
    begin = end;
  }
  std::vector<Share> packed = pack_bins(rows, items, prefix, max_tokens);

  // Packing never opens a child that fits, though that may save a copy of a long prefix.
  std::vector<Share> in_order;
  for (const RowRange range : cut_in_order(rows, subtree, max_tokens)) {
    in_order.push_back({range});
  }
  const auto price = [&](const std::vector<Share>& shares) {
    return std::pair(rows.tokens(shares), shares.size());
  };
  return price(packed) < price(in_order) ? std::move(packed) : std::move(in_order);
}

}  // namespace

std::vector<RowRange> cut_in_order(const SortedRows& rows, RowRange range, int64_t max_tokens) {
  struct Cut {
    std::pair<int64_t, int32_t> price;  // tokens repeated and cuts made, up to and with this one
    int32_t place;
  };
  std::vector<int32_t> cut_before(range.size() + 1);
  std::deque<Cut> in_reach{{{0, 0}, range.begin}};  // ascending in price and in place
  for (int32_t end = range.begin + 1; end <= range.end; ++end) {
    while (!fits(rows, {in_reach.front().place, end}, max_tokens)) in_reach.pop_front();
    const Cut best = in_reach.front();
    cut_before[end - range.begin] = best.place;
    if (end == range.end) break;
    const Cut next{{best.price.first + rows[end].shared, best.price.second + 1}, end};
    while (in_reach.back().price >= next.price) in_reach.pop_back();
    in_reach.push_back(next);
  }

  std::vector<RowRange> ranges;
  for (int32_t end = range.end; end > range.begin; end = ranges.back().begin) {
    ranges.push_back({cut_before[end - range.begin], end});
  }
  std::ranges::reverse(ranges);
  return ranges;
}

std::vector<Share> fit_budget(const SortedRows& rows, int64_t max_tokens) {
  return rows.size() == 0 ? std::vector<Share>{} : fit_subtree(rows, rows.all(), max_tokens);
}

}  // namespace treefold
