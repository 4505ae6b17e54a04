#include "forest/forest.h"

#include <gtest/gtest.h>

#include <limits>
#include <stdexcept>

#include "forest/table.h"
#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

class ForestOf : public testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, ForestOf, testing::ValuesIn(families()));

TEST_P(ForestOf, RunsAgreeWithParentPointers) {
  for (const Sample& sample : GetParam().samples()) {
    const std::vector<int32_t> parents = token_parents(sample.shapes);
    const auto tokens = static_cast<int32_t>(parents.size());
    std::vector<int32_t> depths(tokens, 0);
    std::vector<int32_t> sizes(tokens, 1);
    for (int32_t token = 0, back = tokens - 1; token < tokens; ++token, --back) {
      if (parents[token] != kNone) depths[token] = depths[parents[token]] + 1;
      if (parents[back] != kNone) sizes[parents[back]] += sizes[back];
    }

    const Forest forest(sample.shapes, sample.context);
    ASSERT_EQ(forest.tokens(), tokens) << sample;
    ASSERT_EQ(forest.queries(), tokens - sample.context) << sample;
    int32_t begin = 0;
    for (const auto& run : forest.runs()) {
      ASSERT_EQ(run.begin, begin) << sample;
      ASSERT_EQ(run.position, depths[begin]) << sample;
      ASSERT_EQ(run.subtree_end, begin + sizes[begin]) << sample;
      begin = run.end;
    }
  }
}

TEST(Forest, RefusesWhatIsNotADepthFirstForest) {
  const std::vector<Shapes> faulty{
      {{kNone, 0}},
      {{kNone, -1}},
      {{0, 1}},
      {{-2, 1}},
      {{kNone, 1}, {5, 1}},
      {{kNone, 1}, {kNone, 1}, {0, 1}},
      {{kNone, 1}, {0, 1}, {0, 1}, {1, 1}},
      {{kNone, kMaxTokens}, {0, 1}},
      {{kNone, 1}, {0, std::numeric_limits<int32_t>::max()}},
  };
  for (const Shapes& shapes : faulty) EXPECT_THROW(Forest{shapes}, std::invalid_argument);
  EXPECT_EQ(Forest(Shapes{{kNone, kMaxTokens}}).tokens(), kMaxTokens);
}

TEST(Forest, RefusesAContextThatEndsInsideARun) {
  for (const int32_t context : {-1, 1, 3, 5}) {
    EXPECT_THROW(Forest(chain(2, 2), context), std::invalid_argument);
  }
}

TEST(Table, HoldsAForest) {
  const Shapes shapes{{kNone, 3}, {0, 2}, {0, 4}};
  std::vector<int32_t> table(table_size(shapes.size()));
  write_table(shapes, 3, table);
  EXPECT_EQ(table, (std::vector<int32_t>{9, 3, kNone, 3, 0, 2, 0, 4}));

  const Forest forest = read_table(table);
  EXPECT_EQ(forest.context(), 3);
  EXPECT_EQ(token_parents(shapes)[forest.runs()[2].begin], forest.runs()[0].end - 1);
  EXPECT_EQ(forest.tokens(), 9);
}

TEST(Table, RefusesADamagedOne) {
  const std::vector<std::vector<int32_t>> tables{{}, {0}, {1, 0, kNone}, {2, 0, kNone, 1}, {1, 0}};
  for (const auto& table : tables) EXPECT_THROW(read_table(table), std::invalid_argument);
}

}  // namespace
}  // namespace treefold::test
