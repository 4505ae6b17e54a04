#include "forest/pack.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <stdexcept>

#include "forest/padded_batch.h"
#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

using Ids = std::vector<int64_t>;
using Batch = std::vector<Ids>;

// What packing gives, token by token.
struct Tokens {
  Ids ids;
  Ids positions;
  std::vector<int32_t> parents;
  Batch indices;  // by sequence
  size_t runs = 0;
};

Tokens pack(const Batch& batch) {
  const std::vector<Sequence> sequences(batch.begin(), batch.end());
  const Packing packing(sequences, "batch");
  const Shapes shapes(packing.runs().begin(), packing.runs().end());
  const Forest forest(shapes);
  Tokens tokens{
      Ids(packing.tokens()), Ids(packing.tokens()), token_parents(shapes), {}, shapes.size()};
  packing.write_tokens(tokens.ids, tokens.positions);
  for (const Path path : packing.paths()) {
    write_index(forest, path, tokens.indices.emplace_back(path.length, kNone));
  }
  return tokens;
}

// A trie with a node for every token. Node 0 stands above the roots.
Tokens pack_naively(const Batch& batch) {
  struct Node {
    int64_t id;
    int32_t parent;
    std::vector<int32_t> children;
    int32_t index = kNone;
  };
  std::vector<Node> nodes{{0, kNone, {}}};
  std::map<std::pair<int32_t, int64_t>, int32_t> edges;
  Tokens tokens;
  for (const Ids& sequence : batch) {
    Ids& path = tokens.indices.emplace_back();
    int32_t node = 0;
    for (const int64_t id : sequence) {
      const auto [edge, added] = edges.try_emplace({node, id}, nodes.size());
      if (added) {
        nodes[node].children.push_back(edge->second);
        nodes.push_back({id, node, {}});
      }
      node = edge->second;
      path.push_back(node);
    }
  }

  std::vector<int32_t> stack(nodes[0].children.rbegin(), nodes[0].children.rend());
  while (!stack.empty()) {
    Node& node = nodes[stack.back()];
    const Node& parent = nodes[node.parent];
    stack.pop_back();
    stack.insert(stack.end(), node.children.rbegin(), node.children.rend());
    node.index = static_cast<int32_t>(tokens.ids.size());
    tokens.ids.push_back(node.id);
    tokens.parents.push_back(parent.index);
    tokens.positions.push_back(node.parent == 0 ? 0 : tokens.positions[parent.index] + 1);
    if (node.parent == 0 || parent.children.size() > 1) ++tokens.runs;
  }
  for (Ids& path : tokens.indices) {
    for (int64_t& node : path) node = nodes[node].index;
  }
  return tokens;
}

void check_against_trie(const Batch& batch) {
  const Tokens packed = pack(batch);
  const Tokens expected = pack_naively(batch);
  ASSERT_EQ(packed.ids, expected.ids);
  ASSERT_EQ(packed.positions, expected.positions);
  ASSERT_EQ(packed.parents, expected.parents);
  ASSERT_EQ(packed.indices, expected.indices);
  ASSERT_EQ(packed.runs, expected.runs);
}

// Each sequence continues some prefix of an earlier one.
Batch random_batch(Random& random, int32_t longest_tail) {
  const int32_t last_id = random.between(1, 4);
  Batch batch{{}};
  for (int32_t rows = random.between(0, 40); rows > 0; --rows) {
    Ids sequence = batch[random.between(0, static_cast<int32_t>(batch.size()) - 1)];
    if (random.between(0, 3) > 0) {
      sequence.resize(random.between(0, static_cast<int32_t>(sequence.size())));
    }
    for (int32_t tail = random.between(0, longest_tail); tail > 0; --tail) {
      sequence.push_back(random.between(0, last_id) * (int64_t{1} << 32));
    }
    batch.insert(batch.begin() + random.between(0, static_cast<int32_t>(batch.size())), sequence);
  }
  return batch;
}

TEST(Packing, AgreesWithATrieOnRandomBatches) {
  for (uint32_t seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    ASSERT_NO_FATAL_FAILURE(check_against_trie(random_batch(random, seed % 10 == 0 ? 200 : 4)))
        << "seed " << seed;
  }
}

TEST(Packing, AgreesWithATrieOnEdgeCases) {
  const std::vector<Batch> batches{
      {}, {{}, {}}, {{7}}, {{1, 2}, {1, 2}}, {{1, 2, 3}, {1, 2}}, {{1}, {1, 2}, {1, 2, 3}, {1, 4}},
  };
  for (const Batch& batch : batches) check_against_trie(batch);
}

TEST(Packing, AgreesWithATrieOnAWideFork) {
  Batch batch;
  for (int64_t child = 0; child < 200'000; ++child) batch.push_back({5, child % 100'000 * 65'536});
  check_against_trie(batch);
}

TEST(Packing, AgreesWithATrieOnADeepChain) {
  Batch batch;
  for (int64_t depth = 0; depth < 1000; ++depth) batch.emplace_back(depth, 0).push_back(1);
  check_against_trie(batch);
  std::ranges::reverse(batch);
  check_against_trie(batch);
}

TEST(Packing, NamesTheRowOfANegativeId) {
  try {
    pack({{1, 2}, {}, {1, 2, -100}});
    FAIL();
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(), "batch: row 2 holds the negative id -100");
  }
}

TEST(PaddedBatch, KeepsTheUnmaskedIdsInOrder) {
  constexpr size_t kWidth = 6;
  constexpr size_t kRows = 1 << kWidth;  // every mask
  Ids ids(kRows * kWidth);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<uint8_t> mask;
  Batch expected(kRows);
  for (const size_t slot : ids) {
    mask.push_back((slot / kWidth >> slot % kWidth) & 1);
    if (mask.back() == 1) expected[slot / kWidth].push_back(ids[slot]);
  }

  const PaddedBatch batch(ids.data(), mask.data(), kRows, kWidth);
  Batch found;
  for (const Sequence row : batch.sequences()) found.emplace_back(row.begin(), row.end());
  EXPECT_EQ(found, expected);
}

}  // namespace
}  // namespace treefold::test
