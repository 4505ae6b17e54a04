// A prefix forest that grows a piece at a time, and keeps only its distinct tokens.
//
// Packing needs every sequence whole. Here a completion is added at the place where its prompt
// ended, so a prompt with many completions is stored once and walked once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "forest/forest.h"

namespace treefold::inspect {

using Token = int32_t;

// A prefix: the branch that holds its last token, and its length.
struct Place {
  int32_t branch = kNone;
  int32_t length = 0;
};

// As in Packing, a sequence's tokens from the first that no earlier sequence has.
struct Branch {
  Place stem;  // the prefix that it follows
  std::vector<Token> tokens;

  [[nodiscard]] int32_t begin() const { return stem.length; }
  [[nodiscard]] int32_t end() const { return begin() + static_cast<int32_t>(tokens.size()); }
  [[nodiscard]] Token at(int32_t position) const { return tokens[position - begin()]; }
};

// A stretch of a branch without a fork.
struct BranchRun {
  int32_t parent;  // an earlier run, or kNone
  int32_t branch;
  int32_t position;
  int32_t length;
};

class PrefixTree {
 public:
  // Returns where the tokens end. Throws std::invalid_argument if that is past kMaxTokens.
  Place extend(Place place, std::span<const Token> tokens);

  // A branch comes after the one that it leaves.
  [[nodiscard]] std::span<const Branch> branches() const { return branches_; }
  // Depth first, with siblings in order of appearance.
  [[nodiscard]] std::vector<BranchRun> runs() const;

  // Writes the last `out.size()` tokens of a prefix. `place` may name any branch that follows it.
  void read(Place place, std::span<Token> out) const;
  // How many tokens two prefixes share.
  [[nodiscard]] int32_t common(Place a, Place b) const;

  [[nodiscard]] std::optional<Place> after(Place place, Token token) const;
  // These two need a prefix that is not empty.
  [[nodiscard]] Token last(Place place) const {
    return branches_[place.branch].at(place.length - 1);
  }
  [[nodiscard]] Place before(Place place) const {
    const Place stem = branches_[place.branch].stem;
    return place.length - 1 == stem.length ? stem : Place{place.branch, place.length - 1};
  }

 private:
  std::vector<Branch> branches_;
  std::map<std::tuple<int32_t, int32_t, Token>, int32_t> forks_;  // stem and first token: branch
};

}  // namespace treefold::inspect
