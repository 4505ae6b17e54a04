#include "forest/balance.h"

#include <cstddef>
#include <functional>
#include <numeric>
#include <queue>
#include <set>
#include <utility>

namespace treefold {
namespace {

constexpr int64_t kFamiliesPerShare = 16;  // smaller ones are joined, which keeps trading quick
constexpr double kEven = 1.002;            // slowest over mean, at which trading ends
constexpr double kWorthCutting = 1.02;     // and below which no family is cut
constexpr int32_t kPartners = 16;
constexpr int64_t kEffortPerRow = 1000;  // ranges that trading may look at

// Between equally slow outcomes, prefers the one that repeats less.
double price(double slowest, double total) { return slowest + total / 1024; }

int32_t quota(const SortedRows& rows, int32_t shares, int32_t share) {
  return rows.size() / shares + (share < rows.size() % shares ? 1 : 0);
}

// The most that neighbours may share and still be parted, if all who share no more than that are.
int32_t cheap_cut(const SortedRows& rows, const Clock& clock) {
  std::vector<int32_t> shared;
  for (int32_t place = 1; place < rows.size(); ++place) shared.push_back(rows[place].shared);
  std::ranges::sort(shared);
  Work repeated;
  for (const int32_t length : shared) {
    repeated = repeated + Work::of_sequence(length) - Work::of_sequence(shared.front());
    if (clock(repeated) > kNegligible) return length - 1;
  }
  return kMaxTokens;
}

std::vector<RowRange> find_families(const SortedRows& rows, const Clock& clock, int32_t shares) {
  const int32_t cheap = cheap_cut(rows, clock);
  const Work common = Work::of_sequence(rows.common(rows.all()));
  const int64_t wanted = kFamiliesPerShare * shares;
  const double little = clock(rows.work(rows.all()) - common) / static_cast<double>(wanted);
  std::vector<RowRange> families;
  for (int32_t begin = 0, end = 1; begin < rows.size(); ++end) {
    if (end < rows.size() && rows[end].shared > cheap) continue;
    const RowRange joined{families.empty() ? 0 : families.back().begin, end};
    if (begin > 0 && joined.size() * wanted <= rows.size() &&
        clock(rows.work(joined) - common) <= little) {
      families.back() = joined;
    } else {
      families.push_back({begin, end});
    }
    begin = end;
  }
  return families;
}

// Gives the largest family left to the fastest share, or as much of it as that has room for.
std::vector<Share> deal_largest_first(const SortedRows& rows, const Clock& clock,
                                      const std::vector<RowRange>& families, int32_t count,
                                      bool equal_rows) {
  const Work common = Work::of_sequence(rows.common(rows.all()));
  const auto time = [&](RowRange range) { return clock(rows.work(range) - common); };
  std::priority_queue<std::pair<double, RowRange>> left;
  for (const RowRange family : families) left.emplace(time(family), family);

  using Load = std::pair<double, int32_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> fastest;
  std::vector<int32_t> room(count);
  for (int32_t share = 0; share < std::min(count, rows.size()); ++share) {
    room[share] = equal_rows ? quota(rows, count, share) : rows.size();
    fastest.emplace(0, share);
  }

  std::vector<Share> shares(count);
  while (!left.empty()) {
    const RowRange family = left.top().second;
    const auto [load, share] = fastest.top();
    left.pop();
    fastest.pop();
    const RowRange taken{family.begin, family.begin + std::min(family.size(), room[share])};
    if (const RowRange rest{taken.end, family.end}; rest.size() > 0) left.emplace(time(rest), rest);
    shares[share].push_back(taken);
    room[share] -= taken.size();
    if (room[share] > 0) fastest.emplace(load + time(taken), share);
  }
  for (Share& share : shares) std::ranges::sort(share);
  return shares;
}

// Where each share ends, if each takes the next rows and the slowest is as fast as possible.
std::vector<int32_t> even_ends(const SortedRows& rows, const Clock& clock, int32_t count) {
  const auto ends_under = [&](double limit) {
    std::vector<int32_t> ends;
    for (int32_t begin = 0, end = 1; begin < rows.size(); ++end) {
      if (end < rows.size() && clock(rows.work({begin, end + 1})) <= limit) continue;
      ends.push_back(end);
      begin = end;
    }
    return ends;
  };
  double low = 0;
  double high = 2;
  for (int step = 0; step < 32; ++step) {
    const double middle = (low + high) / 2;
    (std::cmp_greater(ends_under(middle).size(), count) ? low : high) = middle;
  }
  return ends_under(high);
}

// Neighbours stay together: the better start where families are few, or nest in one another.
std::vector<Share> deal_in_order(const SortedRows& rows, const Clock& clock,
                                 const std::vector<RowRange>& families, int32_t count,
                                 bool equal_rows) {
  std::vector<int32_t> ends;
  if (equal_rows) {
    for (int32_t share = 0; share < count; ++share) ends.push_back(quota(rows, count, share));
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
  } else {
    ends = even_ends(rows, clock, count);
  }
  std::vector<Share> shares(count);
  size_t share = 0;
  for (RowRange rest : families) {
    while (rest.size() > 0) {
      shares[share].push_back({rest.begin, std::min(rest.end, ends[share])});
      rest.begin = shares[share].back().end;
      if (rest.begin == ends[share]) ++share;
    }
  }
  return shares;
}

// `given` is empty, or the start of one of the share's ranges.
void exchange(const Share& share, RowRange given, RowRange taken, Share& result) {
  result.clear();
  for (RowRange range : share) {
    if (given.size() > 0 && range.begin == given.begin) range.begin = given.end;
    if (range.size() > 0) result.push_back(range);
  }
  if (taken.size() > 0) result.insert(std::ranges::lower_bound(result, taken), taken);
}

class Trading {
 public:
  Trading(const SortedRows& rows, const Clock& clock, std::vector<Share> shares,
          Balancing balancing)
      : rows_(rows),
        clock_(clock),
        shares_(std::move(shares)),
        balancing_(balancing),
        effort_(kEffortPerRow * rows.size()) {
    for (size_t share = 0; share < shares_.size(); ++share) enter(share);
    while (uneven(kEven)) {
      if (trade(false)) continue;
      if (balancing == Balancing::kWholeFamilies || !uneven(kWorthCutting) || !trade(true)) break;
    }
  }

  [[nodiscard]] double outcome() const { return price(loads_.rbegin()->first, total_); }
  std::vector<Share> take_shares() && { return std::move(shares_); }

 private:
  using Load = std::pair<double, size_t>;  // a share's time, and its index

  struct Trade {
    size_t slow;
    size_t fast;
    double price;
    RowRange given{};  // by the slow share; empty until a trade is found
    RowRange taken{};
  };

  [[nodiscard]] bool uneven(double ratio) const {
    return loads_.rbegin()->first * static_cast<double>(shares_.size()) > ratio * total_;
  }

  void enter(size_t share) {
    const double time = clock_(rows_.work(shares_[share]));
    loads_.emplace(time, share);
    total_ += time;
  }

  // Makes the slowest share's best trade with the fastest share that has one to offer.
  bool trade(bool cutting) {
    const Load slow = *loads_.rbegin();
    auto partner = loads_.begin();
    for (int32_t tried = 0; tried < kPartners && *partner != slow; ++tried, ++partner) {
      const Load fast = *partner;
      // The margin keeps rounding from passing for a gain.
      Trade best{slow.second, fast.second, price(slow.first, slow.first + fast.first) - 1e-12};
      for (const RowRange given : shares_[best.slow]) {
        cutting ? offer_parts(given, best) : offer_whole(given, best);
      }
      if (best.given.size() == 0) continue;
      settle(slow, best.given, best.taken);
      settle(fast, best.taken, best.given);
      return true;
    }
    return false;
  }

  void offer_whole(RowRange given, Trade& best) {
    const bool any_size = balancing_ != Balancing::kEqualRows;
    if (any_size) weigh(given, {}, best);
    for (const RowRange taken : shares_[best.fast]) {
      if (any_size || taken.size() == given.size()) weigh(given, taken, best);
    }
  }

  void offer_parts(RowRange family, Trade& best) {
    for (int32_t size = 1; size <= family.size() && effort_ > 0; ++size) {
      const RowRange given{family.begin, family.begin + size};
      if (balancing_ != Balancing::kEqualRows) {
        weigh(given, {}, best);
        continue;
      }
      for (const RowRange other : shares_[best.fast]) {
        if (other.size() >= size) weigh(given, {other.begin, other.begin + size}, best);
      }
    }
  }

  void weigh(RowRange given, RowRange taken, Trade& best) {
    if (effort_ <= 0) return;
    const double slow = time_after(best.slow, given, taken);
    const double fast = time_after(best.fast, taken, given);
    const double offered = price(std::max(slow, fast), slow + fast);
    if (offered < best.price) best = {best.slow, best.fast, offered, given, taken};
  }

  double time_after(size_t share, RowRange out, RowRange in) {
    exchange(shares_[share], out, in, scratch_);
    effort_ -= std::ssize(scratch_) + 1;
    return clock_(rows_.work(scratch_));
  }

  void settle(Load load, RowRange out, RowRange in) {
    exchange(shares_[load.second], out, in, scratch_);
    shares_[load.second] = scratch_;
    loads_.erase(load);
    total_ -= load.first;
    enter(load.second);
  }

  const SortedRows& rows_;
  Clock clock_;
  std::vector<Share> shares_;
  Balancing balancing_;
  int64_t effort_;
  std::set<Load> loads_;
  double total_ = 0;
  Share scratch_;
};

}  // namespace

std::vector<Share> balance(const SortedRows& rows, int32_t shares, Balancing balancing) {
  if (rows.size() == 0) return std::vector<Share>(shares);
  if (shares == 1) return {{rows.all()}};
  const Clock clock(rows.work(rows.all()));
  const std::vector<RowRange> families = find_families(rows, clock, shares);
  const bool equal_rows = balancing == Balancing::kEqualRows;

  Trading dealt(rows, clock, deal_largest_first(rows, clock, families, shares, equal_rows),
                balancing);
  if (balancing == Balancing::kWholeFamilies) return std::move(dealt).take_shares();
  Trading in_order(rows, clock, deal_in_order(rows, clock, families, shares, equal_rows),
                   balancing);
  return std::move(in_order.outcome() < dealt.outcome() ? in_order : dealt).take_shares();
}

}  // namespace treefold
