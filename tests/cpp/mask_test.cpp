#include "forest/mask.h"

#include <gtest/gtest.h>

#include <limits>
#include <stdexcept>

#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

class MaskOf : public testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, MaskOf, testing::ValuesIn(families()));

TEST_P(MaskOf, LetsThroughExactlyTheVisiblePairs) {
  for (const Sample& sample : GetParam().samples()) {
    const Forest forest(sample.shapes, sample.context);
    const Mask mask(forest, sample.window, sample.two_way);
    Oracle oracle(sample);
    oracle.start_round();
    const int32_t past_the_end = forest.tokens() + 2;
    ASSERT_TRUE(oracle.cover({sample.context, past_the_end, 0, past_the_end}, &mask)) << sample;
    ASSERT_EQ(oracle.uncovered(), 0) << sample;
  }
}

TEST(Mask, HidesAllOfItsPadding) {
  const Sample sample{comb(3, 2, true), 0, kNoWindow, {}};
  const Forest forest(sample.shapes);
  const int32_t padded = forest.tokens() + Mask::kPadding;
  // A window wider than any forest must not overflow, and hides nothing.
  for (const int32_t window : {kNoWindow, std::numeric_limits<int32_t>::max()}) {
    const Mask mask(forest, window);
    Oracle oracle(sample);
    oracle.start_round();
    EXPECT_TRUE(oracle.cover({0, padded, 0, padded}, &mask));
    EXPECT_EQ(oracle.uncovered(), 0);
  }
}

TEST(Mask, TakesOnlyTwoWaySpansThatAscendAlongUnbranchedStretches) {
  // Tokens 0 to 6 are a chain of three runs, which forks. The first run is the context.
  const Forest forest(Shapes{{kNone, 2}, {0, 2}, {1, 2}, {2, 2}, {2, 2}, {kNone, 2}}, 2);
  using Spans = std::vector<TwoWaySpan>;
  EXPECT_EQ(Mask(forest, kNoWindow, {{0, 2}, {2, 6}, {10, 12}}).span_of(5), TwoWaySpan(2, 6));
  for (const Spans& spans :
       {Spans{{1, 3}}, Spans{{5, 7}}, Spans{{5, 9}}, Spans{{7, 9}}, Spans{{9, 11}}, Spans{{3, 3}},
        Spans{{-1, 1}}, Spans{{11, 13}}, Spans{{2, 4}, {3, 5}}}) {
    EXPECT_THROW(Mask(forest, kNoWindow, spans), std::invalid_argument) << spans.back().first;
  }
}

TEST(Mask, RefusesANegativeWindow) {
  EXPECT_THROW(Mask(Forest(chain(1, 1)), -1), std::invalid_argument);
}

}  // namespace
}  // namespace treefold::test
