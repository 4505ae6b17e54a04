#include "forest/pieces.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

using Values = std::vector<int32_t>;

// Two rows end at every leaf, so that no stretch is unshared.
Values twin_rows(const Forest& forest) {
  Values last_tokens;
  for (const Run& run : forest.runs()) {
    if (run.end == run.subtree_end) last_tokens.insert(last_tokens.end(), 2, run.end - 1);
  }
  return last_tokens;
}

std::vector<Piece> cut(const Shapes& shapes, int32_t max_tokens) {
  const Forest forest(shapes);
  return cut_into_pieces(forest, twin_rows(forest), max_tokens);
}

// Each piece's depth and number of tokens.
using Outline = std::vector<std::pair<int32_t, size_t>>;

Outline outline(const std::vector<Piece>& pieces) {
  Outline result;
  for (const Piece& piece : pieces) result.emplace_back(piece.depth, piece.tokens.size());
  return result;
}

// `all` is the piece's context and then its tokens, as indices into `parents`.
bool keeps_parents(const Piece& piece, const Values& all, const Values& parents) {
  const Forest own(piece.shapes, piece.context);
  const auto same = [&](int32_t own_parent, int32_t token) {
    return (own_parent == kNone ? kNone : all.at(own_parent)) == parents[token];
  };
  return std::cmp_equal(own.queries(), piece.tokens.size()) &&
         std::ranges::equal(token_parents(piece.shapes), all, same);
}

// Runs the pieces as a model would, and checks that every token comes once, after its own parent.
testing::AssertionResult is_faithful(const Shapes& shapes, int32_t max_tokens) {
  struct Held {
    Values context;
    Values tokens;
  };
  const Values parents = token_parents(shapes);
  const Values last_tokens = twin_rows(Forest(shapes));
  std::vector<Held> stack;
  Values tokens_seen(parents.size());
  Values rows_seen(last_tokens.size());
  for (const Piece& piece : cut(shapes, max_tokens)) {
    if (std::cmp_greater(piece.depth, stack.size()) || piece.tokens.empty() ||
        std::cmp_greater(piece.tokens.size(), max_tokens)) {
      return testing::AssertionFailure() << "a piece has no parent, or a wrong size";
    }
    stack.resize(piece.depth);
    Values all = stack.empty() ? Values{} : stack.back().context;
    for (const int32_t token : piece.path) all.push_back(stack.back().tokens.at(token));
    stack.push_back({all, piece.tokens});
    all.insert(all.end(), piece.tokens.begin(), piece.tokens.end());

    if (!keeps_parents(piece, all, parents)) {
      return testing::AssertionFailure() << "a piece's forest differs from that of its tokens";
    }
    for (const int32_t token : piece.tokens) ++tokens_seen[token];
    for (const int32_t row : piece.rows) {
      rows_seen[row] += std::ranges::count(piece.tokens, last_tokens[row]) == 1 ? 1 : 2;
    }
  }
  if (tokens_seen != Values(parents.size(), 1) || rows_seen != Values(last_tokens.size(), 1)) {
    return testing::AssertionFailure() << "a token or a row is not in exactly its piece";
  }
  return testing::AssertionSuccess();
}

Shapes random_shapes(Random& random, int32_t longest) {
  Shapes shapes;
  Values path;
  for (int32_t run = 0, runs = random.between(0, 24); run < runs; ++run) {
    const auto depth = static_cast<int32_t>(path.size());
    path.resize(std::max(0, depth - random.between(0, 2) * random.between(0, 1)));
    shapes.push_back({path.empty() ? kNone : path.back(), random.between(1, longest)});
    path.push_back(run);
  }
  return shapes;
}

// Appends a run with `leaves` children.
void add_star(Shapes& shapes, RunShape centre, int32_t leaves, int32_t leaf_length) {
  const auto index = static_cast<int32_t>(shapes.size());
  shapes.push_back(centre);
  shapes.insert(shapes.end(), leaves, {index, leaf_length});
}

TEST(Pieces, GiveEveryTokenItsOwnAncestorsOnce) {
  Random random(0);
  for (int32_t sample = 0; sample < 600; ++sample) {
    const int32_t longest = sample % 4 == 0 ? 2 * kShortRun : 4;
    const Shapes shapes = random_shapes(random, longest);
    const int32_t max_tokens = random.between((longest + 3) / 4, 5 * longest);
    ASSERT_TRUE(is_faithful(shapes, max_tokens)) << "sample " << sample;
  }
}

TEST(Pieces, LeaveAForestThatFitsAsItIs) {
  const std::vector<Piece> pieces = cut(comb(4, 3, true), 24);
  Values tokens(24);
  std::iota(tokens.begin(), tokens.end(), 0);
  ASSERT_EQ(pieces.size(), 1U);
  EXPECT_EQ(pieces[0].tokens, tokens);
}

TEST(Pieces, CutALongPromptEvenlyAndFillWithResponses) {
  Shapes shapes;
  add_star(shapes, {kNone, 1200}, 5, 400);
  EXPECT_EQ(outline(cut(shapes, 1000)),
            (Outline{{0, 600}, {1, 600}, {2, 800}, {2, 800}, {2, 400}}));
}

TEST(Pieces, HoldOnePromptAtATimeAndTheLargerFamilyFirst) {
  Shapes shapes{{kNone, 10}};
  add_star(shapes, {0, 200}, 2, 600);
  add_star(shapes, {0, 300}, 3, 600);
  EXPECT_EQ(
      outline(cut(shapes, 1000)),
      (Outline{{0, 10}, {1, 300}, {2, 600}, {2, 600}, {2, 600}, {1, 200}, {2, 600}, {2, 600}}));
}

TEST(Pieces, GatherShortRunsBelowAFullPiece) {
  Shapes shapes{{kNone, 1000}};
  for (int32_t word = 0; word < 2; ++word) add_star(shapes, {0, 1}, 2, 600);
  EXPECT_EQ(outline(cut(shapes, 1000)),
            (Outline{{0, 1000}, {1, 2}, {2, 600}, {2, 600}, {2, 600}, {2, 600}}));
}

TEST(Pieces, StayFewAndSmallUnderDeepNesting) {
  constexpr int32_t kDepth = 50'000;
  for (const bool leaves_first : {false, true}) {
    const std::vector<Piece> pieces = cut(comb(kDepth, 1, leaves_first), 10);
    size_t entries = 0;
    for (const Piece& piece : pieces) entries += piece.shapes.size() + piece.path.size();
    EXPECT_LE(pieces.size(), 2U * kDepth / 10 + 2);
    EXPECT_LE(entries, 6U * kDepth);
  }
}

TEST(Pieces, RefuseOnlyWhatOneRowHasAlone) {
  const Forest forest(chain(1, 10));
  EXPECT_THROW(cut_into_pieces(forest, Values{9, kNone, 4}, 4), std::invalid_argument);
  EXPECT_EQ(cut_into_pieces(forest, Values{9, kNone, 4}, 5).size(), 2U);
  EXPECT_EQ(cut_into_pieces(forest, Values{9, 9}, 1).size(), 10U);
  EXPECT_THROW(cut_into_pieces(forest, Values{9, 9}, 0), std::invalid_argument);
  EXPECT_THROW(cut_into_pieces(forest, Values{10}, 10), std::invalid_argument);
}

TEST(Pieces, NeverCutAWholeStretch) {
  const auto sizes = [](int32_t max_tokens, const Values& whole) {
    Values result;
    for (const Piece& piece :
         cut_into_pieces(Forest(chain(1, 12)), Values{11, 11}, max_tokens, whole)) {
      result.push_back(static_cast<int32_t>(piece.tokens.size()));
    }
    return result;
  };
  EXPECT_EQ(sizes(6, {}), (Values{6, 6}));
  EXPECT_EQ(sizes(6, {2, 6, 6, 9}), (Values{6, 6}));
  EXPECT_EQ(sizes(8, {4, 9}), (Values{4, 8}));
  EXPECT_EQ(sizes(4, {1, 10}), (Values{1, 9, 2}));
  EXPECT_THROW(sizes(4, {1}), std::invalid_argument);
  EXPECT_THROW(sizes(4, {5, 3}), std::invalid_argument);
}

// The depths of a random forest's pieces.
Values random_depths(Random& random) {
  Values depths;
  for (const Piece& piece : cut(random_shapes(random, 4), 6)) depths.push_back(piece.depth);
  return depths;
}

// Whether a rank that follows `merged` runs all of its pieces, each below one of its own.
bool can_follow(const Values& merged, const Values& own) {
  std::vector<bool> is_own;  // for each piece on the stack
  size_t done = 0;
  for (const int32_t depth : merged) {
    if (std::cmp_greater(depth, is_own.size())) return false;
    is_own.resize(depth);
    const bool runs = done < own.size() && own[done] == depth;
    if (runs && std::ranges::count(is_own, false) > 0) return false;
    done += runs ? 1 : 0;
    is_own.push_back(runs);
  }
  return done == own.size();
}

TEST(MergeDepths, SuitsEveryRank) {
  Random random(1);
  for (int32_t sample = 0; sample < 300; ++sample) {
    const std::vector<Values> ranks{random_depths(random), random_depths(random),
                                    random_depths(random)};
    const Values merged = merge_depths(ranks);
    for (const Values& own : ranks) ASSERT_TRUE(can_follow(merged, own)) << "sample " << sample;
  }
}

TEST(MergeDepths, AddsNothingToARankThatHasMostOfEverything) {
  const Values most{0, 1, 2, 2, 1, 0, 1};
  EXPECT_EQ(merge_depths(std::vector<Values>{{0, 1, 1}, most, {}, {0, 0}}), most);
}

}  // namespace
}  // namespace treefold::test
