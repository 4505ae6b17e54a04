// Who sees whom, from parent pointers alone: nothing here knows of subtree ends or first keys.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "forest/mask.h"
#include "samples.h"

namespace treefold::test {

// Each token's parent, or kNone.
std::vector<int32_t> token_parents(const Shapes& shapes);

struct Block {
  int32_t query_begin;
  int32_t query_end;
  int32_t key_begin;
  int32_t key_end;
};

class Oracle {
 public:
  explicit Oracle(const Sample& sample);

  // False past the last token. Tokens of the context see keys here, though they have no query.
  [[nodiscard]] bool visible(int32_t query, int32_t key) const {
    return query < tokens_ && key < tokens_ && rounds_[cell(query, key)] != kHidden;
  }

  // A round must cover every visible pair that has a query, exactly once.
  void start_round();
  // Takes the pairs of `block` that `mask` lets through, or all if there is none, as a kernel does.
  ::testing::AssertionResult cover(Block block, const Mask* mask);
  [[nodiscard]] int64_t uncovered() const { return uncovered_; }

 private:
  static constexpr uint8_t kHidden = 0;

  [[nodiscard]] size_t cell(size_t query, size_t key) const { return query * tokens_ + key; }

  int32_t tokens_;
  int32_t context_;
  int64_t pairs_ = 0;
  int64_t uncovered_ = 0;
  uint8_t round_ = 1;
  std::vector<uint8_t> rounds_;  // the last round to cover each pair
};

}  // namespace treefold::test
