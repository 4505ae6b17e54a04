#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <set>
#include <span>
#include <vector>

#include "inspect/partings.h"
#include "inspect/prefix_tree.h"

namespace treefold::inspect {
namespace {

using Tokens = std::vector<Token>;

// Each is an earlier one with a stretch replaced, so that they fork and go on alike.
std::vector<Tokens> edited_copies(uint32_t seed) {
  std::mt19937 random(seed);
  const auto below = [&](size_t end) { return static_cast<int32_t>(random() % end); };
  std::vector<Tokens> rows(1, Tokens(60));
  for (Token& token : rows[0]) token = below(2 + seed % 7);
  while (rows.size() < 20) {
    Tokens row = rows[below(rows.size())];
    const int32_t at = below(row.size());
    row.erase(row.begin() + at, row.begin() + at + below(row.size() - at) / 2);
    row.insert(row.begin() + at, below(4), below(9));
    rows.push_back(row);
  }
  return rows;
}

Tokens tokens_of(const PrefixTree& tree, int32_t branch, int32_t begin, int32_t end) {
  Tokens tokens(end - begin);
  tree.read({branch, end}, tokens);
  return tokens;
}

TEST(PrefixTree, HoldsEachPrefixOnce) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    PrefixTree tree;
    std::set<Tokens> prefixes;
    for (const Tokens& row : edited_copies(seed)) {
      const std::span<const Token> whole(row);
      const size_t half = row.size() / 2;
      const Place end = tree.extend(tree.extend({}, whole.first(half)), whole.subspan(half));
      ASSERT_EQ(tokens_of(tree, end.branch, 0, end.length), row);
      for (auto last = row.begin(); last != row.end(); ++last) {
        prefixes.emplace(row.begin(), last + 1);
      }
    }
    size_t held = 0;
    for (const BranchRun& run : tree.runs()) held += run.length;
    EXPECT_EQ(held, prefixes.size());
  }
}

TEST(Partings, SidesAgreeAfterTheirGaps) {
  constexpr int32_t kLeast = 6;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    PrefixTree tree;
    for (const Tokens& row : edited_copies(seed)) tree.extend({}, row);
    const std::vector<Partings> accounts = find_partings(tree, kLeast);
    EXPECT_FALSE(accounts.empty());
    for (const Partings& partings : accounts) {
      for (const auto& [own, other, alike] : partings) {
        ASSERT_GE(alike, kLeast);
        ASSERT_TRUE(own.size() >= 0 && other.size() >= 0 && other.branch < own.branch);
        ASSERT_EQ(tokens_of(tree, own.branch, own.end, own.end + alike),
                  tokens_of(tree, other.branch, other.end, other.end + alike));
      }
    }
  }
}

}  // namespace
}  // namespace treefold::inspect
