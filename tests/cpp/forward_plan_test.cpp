#include "forest/forward_plan.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

struct KeyTile {
  int32_t begin;
  bool masked;
};

std::vector<KeyTile> walk(const ForwardPlan& plan, const QueryTile& tile, TileShape shape) {
  KeyWalk keys(tile, plan.ranges.data(), shape.keys);
  std::vector<KeyTile> visited{{keys.key_begin(), keys.masked()}};
  while (keys.advance()) visited.push_back({keys.key_begin(), keys.masked()});
  return visited;
}

void check_coverage(const Forest& forest, const Mask& mask, TileShape shape, Oracle& oracle) {
  const ForwardPlan plan(forest, mask, shape);
  oracle.start_round();
  int32_t end = forest.tokens();
  for (const QueryTile& tile : plan.tiles) {
    ASSERT_EQ(tile.end, end) << "the last tokens come first";
    ASSERT_EQ((tile.begin - forest.context()) % shape.queries, 0);
    ASSERT_LE(tile.end - tile.begin, shape.queries);
    end = tile.begin;

    for (const auto [key_begin, masked] : walk(plan, tile, shape)) {
      ASSERT_TRUE(0 <= key_begin && key_begin < forest.tokens()) << key_begin;
      int32_t key_end = key_begin + shape.keys;
      if (key_begin < forest.context() && key_end > forest.context()) {
        ASSERT_TRUE(masked) << "the tile at " << key_begin << " overhangs the context";
        key_end = forest.context();
      }
      ASSERT_TRUE(
          oracle.cover({tile.begin, tile.end, key_begin, key_end}, masked ? &mask : nullptr));
    }
  }
  ASSERT_EQ(end, forest.context());
  ASSERT_EQ(oracle.uncovered(), 0);
}

class ForwardPlanOf : public testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, ForwardPlanOf, testing::ValuesIn(families()));

TEST_P(ForwardPlanOf, CoversEachVisiblePairOnce) {
  for (const Sample& sample : GetParam().samples()) {
    const Forest forest(sample.shapes, sample.context);
    const Mask mask(forest, sample.window, sample.two_way);
    Oracle oracle(sample);
    for (const TileShape shape : sample.tiles) {
      ASSERT_NO_FATAL_FAILURE(check_coverage(forest, mask, shape, oracle))
          << "tiles of " << shape.queries << " by " << shape.keys << ", " << sample;
    }
  }
}

TEST(ForwardPlan, StaysLinearOnDeepForests) {
  constexpr int32_t kDepth = 100'000;
  constexpr TileShape kShape{128, 128};
  for (const Shapes& shapes : {chain(kDepth, 1), comb(kDepth, 1, true), comb(kDepth, 1, false)}) {
    const Forest forest(shapes);
    const ForwardPlan plan(forest, Mask(forest, kNoWindow), kShape);
    const size_t whole_tiles = (forest.tokens() + kShape.keys - 1) / kShape.keys;
    EXPECT_EQ(plan.tiles.size(), whole_tiles);
    EXPECT_LE(plan.ranges.size(), shapes.size());
    // Short runs share key tiles: no walk is longer than that of one plain sequence.
    for (const QueryTile& tile : plan.tiles)
      ASSERT_LE(walk(plan, tile, kShape).size(), whole_tiles);
  }
}

TEST(ForwardPlan, MasksOnlyTheDiagonalOfAlignedResponses) {
  constexpr TileShape kShape{128, 128};
  const Forest forest(Shapes{{kNone, 1024}, {0, 512}, {0, 512}});
  const ForwardPlan plan(forest, Mask(forest, kNoWindow), kShape);
  for (const QueryTile& tile : plan.tiles) {
    const std::vector<KeyTile> keys = walk(plan, tile, kShape);
    const int32_t position = tile.begin < 1536 ? tile.begin : tile.begin - 512;
    EXPECT_EQ(keys.size(), position / kShape.keys + 1);
    EXPECT_EQ(std::ranges::count(keys, true, &KeyTile::masked), 1);
  }
}

TEST(ForwardPlan, SkipsTilesOutsideTheWindow) {
  constexpr TileShape kShape{128, 128};
  const Forest forest(chain(1, 4096));
  const ForwardPlan plan(forest, Mask(forest, 256), kShape);
  for (const QueryTile& tile : plan.tiles) EXPECT_LE(walk(plan, tile, kShape).size(), 3);
}

}  // namespace
}  // namespace treefold::test
