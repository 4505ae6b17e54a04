#include "recurrence/stretches.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <vector>

#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

// For each fork, the token whose state it holds, counted from the start of the context.
std::vector<int32_t> fork_tokens(const Stretches& stretches, int32_t context) {
  std::vector<int32_t> tokens(stretches.entries().begin(), stretches.entries().end());
  tokens.resize(stretches.forks(), kNone);
  for (const Stretch& stretch : stretches.list()) {
    if (stretch.to == kNone) continue;
    EXPECT_EQ(tokens.at(stretch.to), kNone) << "two stretches end at one fork";
    tokens.at(stretch.to) = context + stretch.end - 1;
  }
  return tokens;
}

// Each token's parent as a recurrence finds it, for the tokens after the context.
std::vector<int32_t> sources_of_states(const Stretches& stretches, int32_t context) {
  const std::vector<int32_t> forks = fork_tokens(stretches, context);
  std::vector<int32_t> sources;
  for (const Stretch& stretch : stretches.list()) {
    EXPECT_EQ(stretch.begin, std::ssize(sources));
    sources.push_back(stretch.from == kNone ? kNone : forks.at(stretch.from));
    const int32_t after_parent = stretch.parent == kNone ? 0 : stretches.list()[stretch.parent].end;
    EXPECT_EQ(after_parent, std::max(sources.back() + 1 - context, 0));
    for (int32_t token = stretch.begin + 1; token < stretch.end; ++token) {
      sources.push_back(context + token - 1);
    }
  }
  return sources;
}

void check(const Sample& sample, const std::vector<int32_t>& exits) {
  SCOPED_TRACE(testing::Message() << sample);
  const Forest forest(sample.shapes, sample.context);
  const Stretches stretches(forest, exits);
  std::vector<int32_t> parents = token_parents(sample.shapes);
  parents.erase(parents.begin(), parents.begin() + sample.context);
  ASSERT_EQ(sources_of_states(stretches, sample.context), parents);

  // First the entries, then the exits, and then only forks that some stretch starts from.
  const std::set<int32_t> read(parents.begin(), parents.end());
  std::vector<int32_t> expected(read.lower_bound(0), read.lower_bound(sample.context));
  ASSERT_TRUE(std::ranges::equal(stretches.entries(), expected));
  for (const int32_t exit : exits) expected.push_back(sample.context + exit);
  const std::vector<int32_t> forks = fork_tokens(stretches, sample.context);
  ASSERT_GE(forks.size(), expected.size());
  for (size_t fork = 0; fork < forks.size(); ++fork) {
    ASSERT_TRUE(fork < expected.size() ? forks[fork] == expected[fork]
                                       : forks[fork] != kNone && read.contains(forks[fork]));
  }
}

class StretchesOf : public testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, StretchesOf, testing::ValuesIn(families()));

TEST_P(StretchesOf, HandEachTokenItsParentsState) {
  Random random(0);
  for (const Sample& sample : GetParam().samples()) {
    const int32_t tokens = Forest(sample.shapes, sample.context).queries();
    const int32_t gap = random.between(0, 1) == 0 ? 3 : 2 * tokens + 1;
    std::vector<int32_t> exits;
    for (int32_t exit = random.between(0, gap); exit < tokens; exit += random.between(1, gap)) {
      exits.push_back(exit);
    }
    ASSERT_NO_FATAL_FAILURE(check(sample, exits));
  }
}

TEST(Stretches, LeavesNeedNoFork) {
  Shapes shapes(4097, {0, 3});
  shapes[0].parent = kNone;
  EXPECT_EQ(Stretches(Forest(shapes), {}).forks(), 1);
}

TEST(Stretches, RefuseExitsOutOfOrderOrOutsideTheForest) {
  const Forest forest(chain(2, 5), 5);
  for (const auto& exits : std::vector<std::vector<int32_t>>{{-1}, {5}, {2, 2}, {3, 1}}) {
    EXPECT_THROW(Stretches(forest, exits), std::invalid_argument);
  }
}

}  // namespace
}  // namespace treefold::test
