#include "forest/backward_plan.h"

#include <gtest/gtest.h>

#include <map>
#include <set>

#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

constexpr int32_t kUnlimited = kMaxTokens;

int32_t query_tiles(const Forest& forest, TileShape shape) {
  return (forest.queries() + shape.queries - 1) / shape.queries;
}

void check_coverage(const BackwardPlan& plan, const Forest& forest, const Mask& mask,
                    TileShape shape, Oracle& oracle) {
  oracle.start_round();
  for (const KeyTask& task : plan.tasks) {
    for (int32_t tile = task.tile_begin; tile < task.tile_end; ++tile) {
      const int32_t query = forest.context() + tile * shape.queries;
      const bool masked = task.masked(tile);
      // Without a mask, a kernel takes whole tiles, whatever the task's keys or the forest's end.
      const int32_t key_end = masked ? task.key_end : task.key_begin + shape.keys;
      ASSERT_EQ(key_end, task.key_end);
      ASSERT_TRUE(oracle.cover({query, query + shape.queries, task.key_begin, key_end},
                               masked ? &mask : nullptr));
    }
  }
  ASSERT_EQ(oracle.uncovered(), 0);
}

void check_bounds(const BackwardPlan& plan, const Forest& forest, TileShape shape, int32_t limit) {
  for (const KeyTask& task : plan.tasks) {
    ASSERT_TRUE(task.key_begin < task.key_end && task.key_end <= task.key_begin + shape.keys);
    ASSERT_FALSE(task.key_begin < forest.context() && forest.context() < task.key_end);
    ASSERT_TRUE(0 <= task.tile_begin && task.tile_begin <= task.tile_end);
    ASSERT_LE(task.tile_end, query_tiles(forest, shape));
    ASSERT_LE(task.tile_end - task.tile_begin, limit);
  }
}

// Key tiles divide the keys. Each one's parts come in order, so a part waits only for earlier
// tasks.
void check_parts(const BackwardPlan& plan, const Forest& forest) {
  std::map<int32_t, std::vector<KeyTask>> by_key_tile;
  for (const KeyTask& task : plan.tasks) by_key_tile[task.key_begin].push_back(task);

  int32_t next_key = 0;
  std::set<int32_t> partial_sums;
  for (const auto& [key_begin, parts] : by_key_tile) {
    const KeyTask& first = parts.front();
    ASSERT_EQ(key_begin, next_key);
    next_key = first.key_end;
    for (size_t part = 0; part < parts.size(); ++part) {
      ASSERT_EQ(parts[part].part, part);
      ASSERT_EQ(parts[part].parts, parts.size());
      ASSERT_EQ(parts[part].key_end, first.key_end);
      ASSERT_EQ(parts[part].partial_sum, first.partial_sum);
    }
    if (parts.size() == 1) {
      ASSERT_EQ(first.partial_sum, kNone);
    } else {
      ASSERT_TRUE(0 <= first.partial_sum && first.partial_sum < plan.partial_sums);
      ASSERT_TRUE(partial_sums.insert(first.partial_sum).second);
    }
  }
  ASSERT_EQ(next_key, forest.tokens());
  ASSERT_EQ(partial_sums.size(), plan.partial_sums);
}

// Runs the tasks one after another: if none has to wait, none waits for a later one.
void check_turns(const BackwardPlan& plan, int32_t tiles) {
  std::vector<int32_t> added(tiles, 0);
  for (const KeyTask& task : plan.tasks) {
    int32_t turn = task.first_turn;
    for (int32_t tile = task.tile_end - 1; tile >= task.tile_begin; --tile) {
      if (tile < plan.turns.at(turn).tile_begin) ++turn;
      ASSERT_LE(plan.turns.at(turn).tile_begin, tile);
      ASSERT_EQ(plan.additions.at(tile) - plan.turns.at(turn).remaining, added[tile]++);
    }
  }
  ASSERT_EQ(added, plan.additions);
}

void check_plan(const Forest& forest, const Mask& mask, TileShape shape, int32_t limit,
                Oracle& oracle) {
  const BackwardPlan plan(forest, mask, shape, limit, true);
  ASSERT_NO_FATAL_FAILURE(check_bounds(plan, forest, shape, limit));
  check_coverage(plan, forest, mask, shape, oracle);
  check_parts(plan, forest);
  check_turns(plan, query_tiles(forest, shape));
}

class BackwardPlanOf : public testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, BackwardPlanOf, testing::ValuesIn(families()));

TEST_P(BackwardPlanOf, CoversEachVisiblePairOnceInAnOrderThatNeverBlocks) {
  Random random(0);
  for (const Sample& sample : GetParam().samples()) {
    const Forest forest(sample.shapes, sample.context);
    const Mask mask(forest, sample.window, sample.two_way);
    Oracle oracle(sample);
    for (const TileShape shape : sample.tiles) {
      const int32_t limit = random.between(0, 3) == 0 ? kUnlimited : random.between(1, 5);
      ASSERT_NO_FATAL_FAILURE(check_plan(forest, mask, shape, limit, oracle))
          << limit << " tiles a task, of " << shape.queries << " by " << shape.keys << ", "
          << sample;
    }
  }
}

TEST(BackwardPlan, HasTurnsOnlyIfDeterministic) {
  const Sample sample{comb(20, 30, true), 30, kNoWindow, {}};
  constexpr TileShape kShape{16, 32};
  const Forest forest(sample.shapes, sample.context);
  const Mask mask(forest, sample.window, sample.two_way);
  const BackwardPlan plan(forest, mask, kShape, 4, false);
  EXPECT_TRUE(plan.turns.empty());
  for (const KeyTask& task : plan.tasks) EXPECT_EQ(task.first_turn, kNone);
  Oracle oracle(sample);
  check_coverage(plan, forest, mask, kShape, oracle);
  check_parts(plan, forest);
}

TEST(BackwardPlan, StaysLinearOnDeepForests) {
  constexpr int32_t kDepth = 50'000;
  constexpr TileShape kShape{64, 128};
  for (const Shapes& shapes : {chain(kDepth, 1), comb(kDepth, 1, true), comb(kDepth, 1, false)}) {
    const Forest forest(shapes);
    const size_t whole_tiles = (forest.tokens() + kShape.keys - 1) / kShape.keys;
    for (const int32_t window : {kNoWindow, 1000}) {
      const BackwardPlan plan(forest, Mask(forest, window), kShape, kUnlimited, true);
      EXPECT_LE(plan.tasks.size(), 2 * whole_tiles) << window;
      EXPECT_LE(plan.turns.size(), forest.tokens()) << window;
    }
  }
}

TEST(BackwardPlan, MasksOnlyTheDiagonalOfAlignedResponses) {
  const Forest forest(Shapes{{kNone, 1024}, {0, 512}, {0, 512}});
  const BackwardPlan plan(forest, Mask(forest, kNoWindow), {64, 128}, kUnlimited, false);
  EXPECT_EQ(plan.tasks.size(), 2048 / 128);
  for (const KeyTask& task : plan.tasks) {
    EXPECT_EQ(task.tile_begin, task.key_begin / 64);
    EXPECT_EQ(task.tile_end * 64, 1024 <= task.key_begin && task.key_begin < 1536 ? 1536 : 2048);
    for (int32_t tile = task.tile_begin; tile < task.tile_end; ++tile) {
      EXPECT_EQ(task.masked(tile), tile * 64 < task.key_end);
    }
  }
}

TEST(BackwardPlan, SkipsTilesOutsideTheWindow) {
  const Forest forest(Shapes{{kNone, 1024}, {0, 2048}, {0, 2048}});
  const BackwardPlan plan(forest, Mask(forest, 256), {64, 128}, kUnlimited, false);
  for (const KeyTask& task : plan.tasks) {
    EXPECT_LE((task.tile_end - task.tile_begin) * 64, 128 + 256);
  }
}

}  // namespace
}  // namespace treefold::test
