#include "oracle.h"

namespace treefold::test {

std::vector<int32_t> token_parents(const Shapes& shapes) {
  std::vector<int32_t> parents;
  std::vector<int32_t> last_tokens;
  for (const auto [parent_run, length] : shapes) {
    int32_t previous = parent_run == kNone ? kNone : last_tokens[parent_run];
    for (int32_t step = 0; step < length; ++step) {
      parents.push_back(previous);
      previous = static_cast<int32_t>(parents.size()) - 1;
    }
    last_tokens.push_back(previous);
  }
  return parents;
}

Oracle::Oracle(const Sample& sample) : context_(sample.context) {
  const std::vector<int32_t> parents = token_parents(sample.shapes);
  tokens_ = static_cast<int32_t>(parents.size());
  rounds_.assign(cell(tokens_, 0), kHidden);
  for (int32_t query = 0; query < tokens_; ++query) {
    int32_t left = sample.window == kNoWindow ? tokens_ : sample.window;
    for (int32_t key = query; key != kNone && left > 0; key = parents[key], --left) {
      rounds_[cell(query, key)] = round_;
      if (query >= context_) ++pairs_;
    }
  }
  for (const auto& [begin, end] : sample.two_way) {
    for (int32_t query = begin; query < end; ++query) {
      for (int32_t key = query + 1; key < end; ++key) rounds_[cell(query, key)] = round_;
      if (query >= context_) pairs_ += end - query - 1;
    }
  }
}

void Oracle::start_round() {
  ++round_;
  uncovered_ = pairs_;
}

::testing::AssertionResult Oracle::cover(Block block, const Mask* mask) {
  for (int32_t query = block.query_begin; query < block.query_end; ++query) {
    for (int32_t key = block.key_begin; key < block.key_end; ++key) {
      if (mask != nullptr) {
        const int32_t first_key = mask->first_key[query];
        const bool seen = sees(query, first_key, key, mask->first_query[key], mask->end[key]);
        if (seen != sees(mask->last_key[query], first_key, key, key, mask->end[key])) {
          return ::testing::AssertionFailure()
                 << "the spans' two tables differ on query " << query << " and key " << key;
        }
        if (!seen) continue;
      }
      const bool hidden = query < context_ || !visible(query, key);
      if (hidden || rounds_[cell(query, key)] == round_) {
        return ::testing::AssertionFailure() << "query " << query << " takes key " << key
                                             << (hidden ? ", which it does not see" : " twice");
      }
      rounds_[cell(query, key)] = round_;
      --uncovered_;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace treefold::test
