#include "forest/split.h"

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

#include "forest/balance.h"
#include "forest/budget.h"
#include "forest/sorted_rows.h"

namespace treefold {
namespace {

void check_lengths(std::span<const Sequence> sequences, std::optional<int64_t> max_tokens) {
  for (size_t row = 0; row < sequences.size(); ++row) {
    const int64_t length = std::ssize(sequences[row]);
    const auto check = [&](const std::string& argument, int64_t limit) {
      if (length <= limit) return;
      throw std::invalid_argument(argument + ": row " + std::to_string(row) + " alone has " +
                                  std::to_string(length) + " tokens, more than " +
                                  std::to_string(limit));
    };
    check("sequences", kMaxTokens);
    if (max_tokens) check("max_tokens", *max_tokens);
  }
}

bool all_fit(const SortedRows& rows, const std::vector<Share>& shares, int64_t max_tokens) {
  return std::ranges::all_of(shares, [&](const Share& share) {
    return rows.work(share).tokens <= static_cast<double>(max_tokens);
  });
}

std::vector<Share> share_among_ranks(const SortedRows& rows, const SplitOptions& options) {
  const Balancing balancing = options.equal_rows ? Balancing::kEqualRows : Balancing::kFree;
  if (!options.max_tokens) return balance(rows, options.ranks, balancing);
  // What the budget will repeat is work too.
  const std::vector<RowRange> ranges = cut_in_order(rows, rows.all(), *options.max_tokens);
  return balance(rows.parted(ranges), options.ranks, balancing);
}

// One rank's `count` micro-batches. `packed` is what fit_budget made of its rows, given a budget.
std::vector<Share> share_within_rank(const SortedRows& rows, std::vector<Share> packed,
                                     int32_t count, const SplitOptions& options) {
  const bool equal_rows = options.equal_rows && options.micro_batches;
  const Balancing balancing = equal_rows ? Balancing::kEqualRows : Balancing::kFree;
  if (!options.max_tokens) return balance(rows, count, balancing);
  const int64_t max_tokens = *options.max_tokens;

  if (equal_rows || std::cmp_greater(packed.size(), count)) {
    std::vector<Share> shares = balance(rows, count, balancing);
    if (all_fit(rows, shares, max_tokens)) return shares;
    throw std::invalid_argument("micro_batches: found no way to fit a rank's rows into " +
                                std::to_string(count) + (equal_rows ? " of equal rows" : "") +
                                " with max_tokens=" + std::to_string(max_tokens) +
                                "; raise one of the two");
  }
  // Packing fills some to the brim and leaves others light, which ranks in step would wait for.
  std::vector<Share> even = balance(rows, count, Balancing::kWholeFamilies);
  const bool as_good = rows.tokens(even) <= (1 + kNegligible) * rows.tokens(packed);
  if (as_good && all_fit(rows, even, max_tokens)) return even;
  packed.resize(count);
  return packed;
}

std::vector<MicroBatch> slowest_first(const SortedRows& rows, const std::vector<Share>& shares) {
  const Clock clock(rows.work(rows.all()));
  std::vector<std::pair<double, MicroBatch>> timed;
  for (const Share& share : shares) {
    MicroBatch numbers;
    for (const RowRange range : share) {
      for (int32_t place = range.begin; place < range.end; ++place) {
        numbers.push_back(rows[place].number);
      }
    }
    std::ranges::sort(numbers);
    timed.emplace_back(-clock(rows.work(share)), std::move(numbers));
  }
  std::ranges::sort(timed);
  std::vector<MicroBatch> batches;
  batches.reserve(timed.size());
  for (auto& [time, numbers] : timed) batches.push_back(std::move(numbers));
  return batches;
}

}  // namespace

std::vector<std::vector<MicroBatch>> split(std::span<const Sequence> sequences,
                                           const SplitOptions& options) {
  check_lengths(sequences, options.max_tokens);
  const SortedRows rows(sequences);

  std::vector<std::pair<SortedRows, std::vector<Share>>> ranks;
  size_t needed = 1;
  for (const Share& share : share_among_ranks(rows, options)) {
    auto& [own, packed] = ranks.emplace_back(rows.only(share), std::vector<Share>{});
    if (options.max_tokens) packed = fit_budget(own, *options.max_tokens);
    needed = std::max(needed, packed.size());
  }

  const int32_t count = options.micro_batches.value_or(static_cast<int32_t>(needed));
  std::vector<std::vector<MicroBatch>> plan;
  plan.reserve(ranks.size());
  for (auto& [own, packed] : ranks) {
    plan.push_back(slowest_first(own, share_within_rank(own, std::move(packed), count, options)));
  }
  return plan;
}

}  // namespace treefold
