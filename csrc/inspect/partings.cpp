#include "inspect/partings.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

namespace treefold::inspect {
namespace {

constexpr uint64_t kHashBase = 0x9e3779b97f4a7c15;
constexpr int64_t kGapPerAlike = 8;            // sides that differ for longer have met by chance
constexpr int64_t kComparisonsPerToken = 256;  // bounds the time that repetitive text can take

// Calls `visit(hash, end)` for every stretch of `block` tokens in a branch.
template <typename Visit>
void for_each_block(const Branch& branch, int32_t block, Visit visit) {
  uint64_t oldest = 1;
  for (int32_t i = 0; i < block; ++i) oldest *= kHashBase;
  uint64_t hash = 0;
  for (int32_t position = branch.begin(); position < branch.end(); ++position) {
    const int32_t held = position - branch.begin();
    if (held >= block) hash -= oldest * branch.at(position - block);
    hash = (hash + branch.at(position)) * kHashBase;
    if (held + 1 >= block) visit(hash, position + 1);
  }
}

// Where blocks end. A bucket keeps its latest few.
class BlockTable {
 public:
  struct Entry {
    uint32_t check = 0;
    Place end;
  };
  using Bucket = std::array<Entry, 4>;

  explicit BlockTable(size_t blocks) : buckets_(blocks + 1) {}

  void add(uint64_t hash, Place end) {
    Bucket& entries = bucket(hash);
    std::ranges::rotate(entries, entries.end() - 1);
    entries[0] = {static_cast<uint32_t>(hash), end};
  }

  template <typename Visit>
  void find(uint64_t hash, Visit visit) {
    for (const Entry& entry : bucket(hash)) {
      if (entry.end.branch != kNone && entry.check == static_cast<uint32_t>(hash)) visit(entry.end);
    }
  }

 private:
  Bucket& bucket(uint64_t hash) { return buckets_[(hash >> 32) * buckets_.size() >> 32]; }

  std::vector<Bucket> buckets_;
};

int32_t shorter_gap(const Parting& parting) {
  return std::min(parting.own.size(), parting.other.size());
}

void keep_better(std::optional<Parting>& best, const Parting& found) {
  const auto merit = [](const Parting& p) {
    return std::pair(p.alike, -p.own.size() - p.other.size());
  };
  if (!best || merit(found) > merit(*best)) best = found;
}

class Finder {
 public:
  Finder(const PrefixTree& tree, int32_t least_alike, size_t tokens)
      : tree_(tree), least_(least_alike), block_(least_alike / 2), table_(tokens / block_) {}

  // Branches must come in order.
  void account_for(int32_t index, std::vector<Partings>& accounts) {
    const auto [nearest, longest] = best_matches(index);
    if (nearest) accounts.push_back(followed(*nearest));
    if (longest && (!nearest || longest->alike > nearest->alike)) {
      accounts.push_back(followed(*longest));
    }
    for_each_block(tree_.branches()[index], block_, [&](uint64_t hash, int32_t end) {
      if (end % block_ == 0) table_.add(hash, {index, end});
    });
  }

 private:
  std::array<std::optional<Parting>, 2> best_matches(int32_t index) {
    const Branch& branch = tree_.branches()[index];
    std::optional<Parting> nearest;
    std::optional<Parting> longest;
    int64_t budget = kComparisonsPerToken * std::ssize(branch.tokens);
    // One block's length after a match is met, every rival has been met too: skip to its end.
    int32_t skip_from = 0;
    int32_t skip_to = 0;
    for_each_block(branch, block_, [&](uint64_t hash, int32_t end) {
      if (budget < 0 || (skip_from <= end && end <= skip_to)) return;
      table_.find(hash, [&](Place other) {
        const std::optional<Parting> found = match({index, end}, other, budget);
        if (!found) return;
        if (end > std::max(skip_from, skip_to)) skip_from = end + block_;
        skip_to = std::max(skip_to, found->own.end + found->alike);
        if (shorter_gap(*found) <= least_) keep_better(nearest, *found);
        if (shorter_gap(*found) <= kGapPerAlike * found->alike) keep_better(longest, *found);
      });
    });
    return {nearest, longest};
  }

  // Grows a match both ways from a place on each side.
  std::optional<Parting> match(Place own, Place other, int64_t& budget) const {
    const auto [own_end, other_end] = grown(own, other);
    // Chance can put a branch's start a little past the point at which its match begins.
    const int32_t floor = std::max(0, tree_.branches()[own.branch].begin() - least_);
    while (own.length > floor && other.length > 0 && tree_.last(own) == tree_.last(other)) {
      own = tree_.before(own);
      other = tree_.before(other);
    }
    int32_t alike = own_end.length - own.length;
    budget -= alike;
    if (alike < least_) return std::nullopt;

    const int32_t shared = tree_.common(own_end, other_end);
    alike -= std::max(0, shared - std::min(own.length, other.length));
    if (alike < least_) return std::nullopt;
    return Parting{{own_end.branch, shared, own_end.length - alike},
                   {other_end.branch, shared, other_end.length - alike},
                   alike};
  }

  // Follows the own branch for as long as the other side, or an earlier fork of it, agrees.
  [[nodiscard]] std::pair<Place, Place> grown(Place own, Place other) const {
    for (const Branch& branch = tree_.branches()[own.branch]; own.length < branch.end();
         ++own.length) {
      const std::optional<Place> next = tree_.after(other, branch.at(own.length));
      if (!next || next->branch >= own.branch) break;
      other = *next;
    }
    return {own, other};
  }

  [[nodiscard]] Partings followed(const Parting& first) const {
    Partings partings{first};
    while (const std::optional<Parting> next = next_parting(partings.back())) {
      partings.push_back(*next);
    }
    return partings;
  }

  // The smallest two gaps after which the sides of `last` agree again.
  [[nodiscard]] std::optional<Parting> next_parting(const Parting& last) const {
    const Branch& own = tree_.branches()[last.own.branch];
    const Branch& other = tree_.branches()[last.other.branch];
    const int32_t own_begin = last.own.end + last.alike;
    const int32_t other_begin = last.other.end + last.alike;
    for (int32_t both = 1; both <= 4 * least_; ++both) {
      for (int32_t size = 0; size <= both; ++size) {
        const int32_t i = own_begin + size;
        const int32_t j = other_begin + both - size;
        if (i + least_ > own.end() || j + least_ > other.end()) continue;
        int32_t same = 0;
        while (same < least_ && own.at(i + same) == other.at(j + same)) ++same;
        if (same < least_) continue;
        const auto [own_end, other_end] =
            grown({last.own.branch, i + same}, {last.other.branch, j + same});
        return Parting{
            {own_end.branch, own_begin, i}, {other_end.branch, other_begin, j}, own_end.length - i};
      }
    }
    return std::nullopt;
  }

  const PrefixTree& tree_;
  int32_t least_;
  int32_t block_;  // a match of least_ tokens in one branch holds a whole block of the table
  BlockTable table_;
};

}  // namespace

std::vector<Partings> find_partings(const PrefixTree& tree, int32_t least_alike) {
  size_t tokens = 0;
  for (const Branch& branch : tree.branches()) tokens += branch.tokens.size();
  Finder finder(tree, least_alike, tokens);
  std::vector<Partings> accounts;
  for (int32_t index = 0; index < std::ssize(tree.branches()); ++index) {
    finder.account_for(index, accounts);
  }
  return accounts;
}

}  // namespace treefold::inspect
