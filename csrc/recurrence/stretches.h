// A forest as a recurrence sees it: stretches of tokens, and the states that pass between them.
//
//   entering[0] -> a a a -> fork -+-> b b b b -> leaving[0] -> b b
//                                 +-> c c
//
// Only a state at a *fork* outlives its stretch. Forks are numbered: first the entries, where the
// context ends and the caller supplies the state; then the exits, where the caller asks for it;
// then the forest's other branchings. Tokens count from the first one after the context.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "forest/forest.h"

namespace treefold {

// A run, or the part of one up to an exit.
struct Stretch {
  int32_t begin;
  int32_t end;
  int32_t parent;  // an earlier stretch; kNone at a root, and below the context
  int32_t from;    // the fork that it starts from; kNone at a root, whose state is zero
  int32_t to;      // the fork at its end; kNone if nothing reads its last state
};

class Stretches {
 public:
  // `exits` are the tokens after which the caller wants the state. Throws std::invalid_argument
  // unless they ascend strictly and lie in the forest.
  Stretches(const Forest& forest, std::span<const int32_t> exits);

  // Depth first, and so in the order of their tokens.
  [[nodiscard]] std::span<const Stretch> list() const { return list_; }
  [[nodiscard]] int32_t tokens() const { return list_.empty() ? 0 : list_.back().end; }

  // The context's tokens that have a child outside it, ascending, as indices into the context.
  [[nodiscard]] std::span<const int32_t> entries() const { return entries_; }
  [[nodiscard]] int32_t exits() const { return exits_; }
  [[nodiscard]] int32_t forks() const { return forks_; }

 private:
  std::vector<Stretch> list_;
  std::vector<int32_t> entries_;
  int32_t exits_;
  int32_t forks_ = 0;
};

}  // namespace treefold
