// Shares rows out so that the slowest share is as fast as can be found.
//
// A *family* is a range of rows that shares next to nothing with its neighbours, beyond what all
// rows share. Families are dealt out, and the slowest share then trades with the fastest: whole
// families while that helps, and parts of them after that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "forest/sorted_rows.h"

namespace treefold {

// The part of a batch's work that may be repeated for nothing more than an even deal.
inline constexpr double kNegligible = 0.005;

// Work as a fraction of a batch's time, under whichever of a small and a large model makes that
// greater. What is balanced by this measure is balanced for every model between the two.
class Clock {
 public:
  explicit Clock(Work batch)
      : small_(1 / std::max(1.0, cost(batch, kSmall))),
        large_(1 / std::max(1.0, cost(batch, kLarge))) {}

  double operator()(Work work) const {
    return std::max(cost(work, kSmall) * small_, cost(work, kLarge) * large_);
  }

 private:
  // How many keys a token must see for its attention to cost as much as its matrix products do.
  // That is 3,840 in Qwen3-0.6B, 23,552 in Qwen3-8B and 52,224 in Llama-3-70B.
  static constexpr double kSmall = 2048;
  static constexpr double kLarge = 65536;

  static double cost(Work work, double keys) { return work.tokens + work.pairs / keys; }

  double small_;
  double large_;
};

enum class Balancing : uint8_t {
  kWholeFamilies,  // never cuts one, even if a share stays empty
  kFree,
  kEqualRows,  // the shares' numbers of rows differ by one at most
};

std::vector<Share> balance(const SortedRows& rows, int32_t shares, Balancing balancing);

}  // namespace treefold
