#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "oracle.h"
#include "recurrence/gpu/plan.h"
#include "samples.h"

namespace treefold::test {
namespace {

using delta::Chunk;
using delta::kChunk;
using delta::Walk;

// Runs the walks one at a time, in order. None may wait for one that is yet to come.
void check_order(const std::vector<Walk>& walks, const Stretches& stretches) {
  std::vector<int32_t> states(stretches.forks());
  std::vector<int32_t> gradients(stretches.forks());
  std::vector<int32_t> children(stretches.forks());
  for (const Stretch& stretch : stretches.list()) {
    if (stretch.from != kNone) ++children[stretch.from];
  }
  for (const Walk& walk : walks) {
    if (walk.reversed != 0) {
      EXPECT_EQ(walk.awaited, walk.to == kNone ? 0 : children[walk.to]);
      EXPECT_EQ(walk.awaited, walk.to == kNone ? 0 : gradients[walk.to]);
      EXPECT_EQ(walk.turn, walk.from == kNone ? 0 : gradients[walk.from]++);
    } else {
      const bool has_parent = walk.from >= std::ssize(stretches.entries());
      EXPECT_EQ(walk.awaited, has_parent ? 1 : 0);
      EXPECT_EQ(walk.awaited, has_parent ? states[walk.from] : 0);
      if (walk.to != kNone) ++states[walk.to];
    }
  }
}

// For each slot, the token after which a walk stores its state there, counting the context.
std::vector<int32_t> slot_tokens(const delta::Plan& plan, const Stretches& stretches,
                                 int32_t context) {
  std::vector<int32_t> tokens(plan.slots, kNone);
  const auto fill = [&](int32_t slot, int32_t token) {
    EXPECT_EQ(tokens.at(slot), kNone) << "two walks fill one slot";
    tokens.at(slot) = token;
  };
  for (const Walk& walk : plan.forward) {
    if (walk.entry_slot != kNone) fill(walk.entry_slot, stretches.entries()[walk.from]);
    int32_t slot = walk.first_slot;
    for (int32_t end = walk.begin + kChunk; end < walk.end; end += kChunk) {
      fill(slot++, context + end - 1);
    }
    if (walk.to != kNone) fill(slot, context + walk.end - 1);
  }
  return tokens;
}

void check_plan(const Shapes& shapes, int32_t context, const std::vector<int32_t>& exits) {
  const Stretches stretches(Forest(shapes, context), exits);
  const delta::Plan plan(stretches);
  ASSERT_EQ(plan.forward.size(), stretches.list().size());
  ASSERT_EQ(plan.backward.size(), 2 * stretches.list().size());
  check_order(plan.forward, stretches);
  check_order(plan.backward, stretches);

  const std::vector<int32_t> parents = token_parents(shapes);
  const std::vector<int32_t> slots = slot_tokens(plan, stretches, context);
  const auto token_in = [&](int32_t slot) { return slot == kNone ? kNone : slots.at(slot); };
  int32_t covered = 0;
  for (const Chunk& chunk : plan.chunks) {
    ASSERT_EQ(chunk.begin, covered);
    ASSERT_LE(chunk.end - chunk.begin, kChunk);
    covered = chunk.end;
    EXPECT_EQ(token_in(chunk.slot_before), parents[context + chunk.begin]);
    const int32_t last = context + chunk.end - 1;
    const bool needed = (last + 1 < std::ssize(parents) && parents[last + 1] == last) ||
                        std::ranges::binary_search(exits, chunk.end - 1);
    EXPECT_EQ(token_in(chunk.slot_after), needed ? last : kNone);
  }
  EXPECT_EQ(covered, stretches.tokens());
}

class DeltaPlan : public testing::TestWithParam<Family> {};

TEST_P(DeltaPlan, GivesEachChunkItsStatesAndEachWalkItsTurn) {
  Random random(1);
  for (const Sample& sample : GetParam().samples()) {
    SCOPED_TRACE(testing::Message() << sample);
    const int32_t tokens = Forest(sample.shapes, sample.context).queries();
    std::vector<int32_t> exits;
    for (int32_t token = random.between(0, 9); token < tokens; token += random.between(1, 200)) {
      exits.push_back(token);
    }
    check_plan(sample.shapes, sample.context, exits);
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaPlan, testing::ValuesIn(families()),
                         testing::PrintToStringParamName());

TEST(DeltaPlanOfLeaves, CostsNoSlot) {
  Shapes shapes(4097, {0, 5});
  shapes[0] = {kNone, 2 * kChunk + 1};
  check_plan(shapes, 0, {});
  EXPECT_EQ(delta::Plan(Stretches(Forest(shapes), {})).slots, 3);
}

}  // namespace
}  // namespace treefold::test
