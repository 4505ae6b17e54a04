#include "samples.h"

#include <utility>

#include "forest/mask.h"

namespace treefold::test {
namespace {

constexpr int32_t kMaxTileQueries = 192;
constexpr int32_t kMaxTileKeys = 176;

int32_t last_run(const Shapes& shapes) { return static_cast<int32_t>(shapes.size()) - 1; }

// Every context that a forest allows, none and all of it included.
std::vector<int32_t> contexts(const Shapes& shapes) {
  std::vector<int32_t> ends{0};
  for (const RunShape shape : shapes) ends.push_back(ends.back() + shape.length);
  return ends;
}

Shapes star(int32_t root_length, int32_t children, int32_t length) {
  Shapes shapes(children + 1, {0, length});
  shapes[0] = {kNone, root_length};
  return shapes;
}

// Every forest of up to six tokens, cut into runs in every way, with every context.
std::vector<Sample> small_forests() {
  constexpr int32_t kTokens = 6;
  std::vector<TileShape> tiles;
  for (int32_t queries = 1; queries <= 4; ++queries) {
    for (int32_t keys = 1; keys <= 4; ++keys) tiles.push_back({queries, keys});
  }
  std::vector<Sample> samples;
  for (std::vector<Shapes> pending{{}}; !pending.empty();) {
    const Shapes shapes = std::move(pending.back());
    pending.pop_back();
    const std::vector<int32_t> ends = contexts(shapes);
    for (const int32_t context : ends) {
      for (const int32_t window : {kNoWindow, 1, 2, 3}) {
        samples.push_back({shapes, context, window, tiles});
      }
    }
    for (int32_t parent = last_run(shapes);; parent = shapes[parent].parent) {
      for (int32_t length = 1; ends.back() + length <= kTokens; ++length) {
        pending.emplace_back(shapes).push_back({parent, length});
      }
      if (parent == kNone) break;
    }
  }
  return samples;
}

std::vector<Sample> edge_cases() {
  std::vector<Shapes> forests{
      {},
      chain(1, 1),
      chain(1, 5),
      chain(2, 100),
      chain(1000, 1),
      comb(1000, 1, true),
      comb(1000, 1, false),
      star(130, 4096, 1),
      star(700, 4, 200),
      Shapes(300, {kNone, 1}),
  };
  for (const int32_t tile : {64, 128, kMaxTileKeys, kMaxTileQueries}) {
    for (const int32_t length : {tile - 1, tile, tile + 1}) {
      forests.push_back(star(length, 2, length));
      forests.push_back(star(1, 2, length));
      forests.emplace_back(2, RunShape{kNone, length});
    }
  }
  const std::vector<TileShape> tiles{{1, 176},  {16, 128},  {64, 128}, {128, 128},
                                     {128, 80}, {192, 176}, {192, 1}};
  std::vector<Sample> samples;
  for (const Shapes& shapes : forests) {
    for (const int32_t window : {kNoWindow, 1, 128, 300}) {
      samples.push_back({shapes, 0, window, tiles});
      if (!shapes.empty()) samples.push_back({shapes, shapes[0].length, window, tiles});
    }
  }
  return samples;
}

// From bushy to deep, with runs from one token to `longest`.
Shapes random_shapes(Random& random, int32_t tokens, int32_t longest) {
  const int32_t percent_climbing = random.between(5, 80);
  const int32_t percent_short = random.between(0, 95);
  Shapes shapes;
  while (tokens > 0) {
    int32_t parent = last_run(shapes);
    while (parent != kNone && random.between(1, 100) <= percent_climbing) {
      parent = shapes[parent].parent;
    }
    const int32_t length = random.between(1, random.between(1, 100) <= percent_short ? 5 : longest);
    shapes.push_back({parent, length});
    tokens -= length;
  }
  return shapes;
}

// Up to two in each run.
std::vector<TwoWaySpan> random_spans(Random& random, const Shapes& shapes) {
  std::vector<TwoWaySpan> spans;
  int32_t run_end = 0;
  for (const RunShape shape : shapes) {
    int32_t end = run_end;
    run_end += shape.length;
    for (int32_t count = random.between(0, 2); count > 0 && end < run_end; --count) {
      const int32_t begin = random.between(end, run_end - 1);
      end = random.between(begin + 1, run_end);
      spans.emplace_back(begin, end);
    }
  }
  return spans;
}

// Tiles, windows and runs are all at most about `scale`, and a forest is several times that.
std::vector<Sample> random_forests(int32_t count, TileShape scale) {
  Random random(count);
  std::vector<Sample> samples;
  for (int32_t index = 0; index < count; ++index) {
    const Shapes shapes =
        random_shapes(random, random.between(1, 8 * scale.queries), 3 * scale.keys);
    const int32_t context = contexts(shapes)[random.between(1, last_run(shapes) + 1)];
    const int32_t window = random.between(1, 3 * scale.keys);
    std::vector<TileShape> tiles(4);
    for (TileShape& tile : tiles) {
      tile = {random.between(1, scale.queries), random.between(1, scale.keys)};
    }
    samples.push_back({shapes, index % 2 == 0 ? 0 : context, index % 4 < 2 ? kNoWindow : window,
                       std::move(tiles)});
    if (index % 3 == 0) samples.back().two_way = random_spans(random, shapes);
  }
  return samples;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Sample& sample) {
  stream << "context " << sample.context << ", window " << sample.window << ", runs";
  for (const auto [parent, length] : sample.shapes)
    stream << " {" << parent << ", " << length << "}";
  for (const auto& [begin, end] : sample.two_way) stream << ", two-way " << begin << "-" << end;
  return stream;
}

std::vector<Family> families() {
  return {
      {"Small", small_forests},
      {"EdgeCases", edge_cases},
      {"RandomSmallTiles", [] { return random_forests(3000, {12, 12}); }},
      {"RandomLargeTiles", [] { return random_forests(300, {kMaxTileQueries, kMaxTileKeys}); }},
  };
}

Shapes chain(int32_t depth, int32_t length) {
  Shapes shapes;
  for (int32_t run = 0; run < depth; ++run) shapes.push_back({last_run(shapes), length});
  return shapes;
}

Shapes comb(int32_t depth, int32_t length, bool leaves_first) {
  if (!leaves_first) {
    Shapes shapes = chain(depth, length);
    for (int32_t run = depth - 1; run >= 0; --run) shapes.push_back({run, length});
    return shapes;
  }
  Shapes shapes;
  for (int32_t level = 0; level < depth; ++level) {
    shapes.push_back({level == 0 ? kNone : 2 * (level - 1), length});
    shapes.push_back({2 * level, length});
  }
  return shapes;
}

}  // namespace treefold::test
