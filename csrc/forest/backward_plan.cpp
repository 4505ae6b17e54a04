#include "forest/backward_plan.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace treefold {
namespace {

struct Interval {
  int32_t begin;
  int32_t end;
};

// Under a window, branches this close share a task: starting one costs a few query tiles.
constexpr int32_t kBridgedTiles = 2;

struct KeyTile {
  Interval keys;
  Extremes subtree_ends;
};

// The key tile at `begin`, which is in `run`. A tile takes in following runs while they add few
// queries to its own; a run with many of its own starts a tile, or it would need one more.
KeyTile cut_key_tile(const Forest& forest, const Run* run, int32_t begin, int32_t tile_keys) {
  const int32_t limit =
      std::min(begin + tile_keys, begin < forest.context() ? forest.context() : forest.tokens());
  const int32_t reach = std::max(run->subtree_end, begin + 2 * tile_keys);
  KeyTile tile{{begin, begin}, {run->subtree_end, run->subtree_end}};
  for (; tile.keys.end < limit && run->subtree_end <= reach; ++run) {
    tile.keys.end = std::min(run->end, limit);
    tile.subtree_ends.min = std::min(tile.subtree_ends.min, run->subtree_end);
    tile.subtree_ends.max = std::max(tile.subtree_ends.max, run->subtree_end);
  }
  return tile;
}

// Finds the tokens that see a key tile, skipping each subtree that has left the window.
class Viewers {
 public:
  Viewers(const Forest& forest, const CompactMask& mask) : forest_(forest), mask_(mask) {}

  std::span<const Interval> of(const KeyTile& tile) {
    found_.clear();
    const int32_t begin = mask_.span_of(tile.keys.begin).first;
    const int32_t end = tile.subtree_ends.max;
    if (mask_.window() == kNoWindow) {
      found_.push_back({begin, end});
      return found_;
    }
    const auto starts = mask_.window_starts().begin();
    for (int32_t token = begin; token < end;) {
      // Along a run, the window's start only grows.
      const Run& run = *std::ranges::upper_bound(forest_.runs(), token, {}, &Run::end);
      const auto unseeing = static_cast<int32_t>(
          std::lower_bound(starts + token, starts + run.end, tile.keys.end) - starts);
      if (unseeing > token) found_.push_back({token, unseeing});
      token = unseeing == run.end ? run.end : run.subtree_end;
    }
    return found_;
  }

 private:
  const Forest& forest_;
  const CompactMask& mask_;
  std::vector<Interval> found_;
};

// The grid of query tiles.
class Grid {
 public:
  Grid(const Forest& forest, const CompactMask& mask, int32_t tile_queries)
      : origin_(forest.context()), size_(tile_queries), tiles_(round_up(forest.tokens())) {
    if (mask.window() == kNoWindow) return;
    for (int32_t begin = origin_; begin < forest.tokens(); begin += size_) {
      const int32_t end = std::min(begin + size_, forest.tokens());
      max_first_key_.push_back(mask.first_keys(begin, end).max);
    }
  }

  [[nodiscard]] int32_t tiles() const { return tiles_; }

  [[nodiscard]] Interval touching(Interval tokens) const {
    return {round_down(tokens.begin), round_up(tokens.end)};
  }

  [[nodiscard]] Interval inside(Interval tokens) const {
    return {round_up(tokens.begin), round_down(tokens.end)};
  }

  // The leading tiles whose windows all reach back to `key`.
  [[nodiscard]] Interval reaching(Interval tiles, int32_t key) const {
    int32_t end = tiles.begin;
    while (end < tiles.end && max_first_key_[end] <= key) ++end;
    return {tiles.begin, end};
  }

 private:
  [[nodiscard]] int32_t round_down(int32_t token) const {
    return std::max(token - origin_, 0) / size_;
  }
  [[nodiscard]] int32_t round_up(int32_t token) const { return round_down(token + size_ - 1); }

  int32_t origin_;
  int32_t size_;
  int32_t tiles_;
  std::vector<int32_t> max_first_key_;  // only under a window
};

// Query tiles for the given tokens, in pieces of at most `limit`. Cuts fall on multiples of
// `limit`, the edges of bands, so that all key tiles of a prompt get the same pieces. A range that
// is short enough stays whole across an edge, unless `within_bands`.
void cut_into_pieces(std::span<const Interval> tokens, const Grid& grid, int32_t limit,
                     bool within_bands, std::vector<Interval>& pieces) {
  pieces.clear();
  for (auto next = tokens.begin(); next != tokens.end();) {
    auto [begin, end] = grid.touching(*next++);
    while (next != tokens.end() && grid.touching(*next).begin <= end + kBridgedTiles) {
      end = grid.touching(*next++).end;
    }
    const int32_t origin = within_bands ? begin / limit * limit : begin;
    while (end - origin > limit) {
      pieces.push_back({(end - 1) / limit * limit, end});
      end = pieces.back().begin;
    }
    pieces.push_back({begin, end});
  }
}

// Band by band, from the last. Within a band ancestors, the heaviest, go first. But where tasks
// take turns, a later one waits for the earlier ones to come down to its tiles, so those that start
// lowest go first, and among them the shortest.
void order(std::vector<KeyTask>& tasks, int32_t tiles, int32_t limit, bool deterministic) {
  if (deterministic) {
    std::ranges::stable_sort(
        tasks, {}, [](const KeyTask& task) { return std::pair(task.tile_end, -task.key_begin); });
  }
  const auto rank = [&](const KeyTask& task) {
    return tiles / limit - std::max(task.tile_end - 1, 0) / limit;
  };
  std::vector<int32_t> places(tiles / limit + 2, 0);
  for (const KeyTask& task : tasks) ++places[rank(task) + 1];
  std::partial_sum(places.begin(), places.end(), places.begin());
  std::vector<KeyTask> ordered(tasks.size());
  for (const KeyTask& task : tasks) ordered[places[rank(task)]++] = task;
  tasks = std::move(ordered);
}

void number_parts(std::span<KeyTask> tasks, int32_t partial_sums) {
  std::vector<int32_t> parts(partial_sums, 0);
  for (KeyTask& task : tasks) {
    if (task.partial_sum != kNone) task.part = parts[task.partial_sum]++;
  }
}

void assign_turns(BackwardPlan& plan, int32_t tiles) {
  plan.additions.assign(tiles, 0);
  for (auto task = plan.tasks.rbegin(); task != plan.tasks.rend(); ++task) {
    task->first_turn = static_cast<int32_t>(plan.turns.size());
    for (int32_t tile = task->tile_end; tile > task->tile_begin;) {
      const int32_t later = plan.additions[tile - 1];
      while (tile > task->tile_begin && plan.additions[tile - 1] == later) ++plan.additions[--tile];
      plan.turns.push_back({tile, later + 1});
    }
  }
}

}  // namespace

BackwardPlan::BackwardPlan(const Forest& forest, const CompactMask& mask, TileShape shape,
                           int32_t max_task_tiles, bool deterministic) {
  const Grid grid(forest, mask, shape.queries);
  Viewers viewers(forest, mask);
  std::vector<Interval> pieces;
  const Run* run = forest.runs().data();
  for (Interval keys{0, 0}; keys.end < forest.tokens();) {
    while (run->end <= keys.end) ++run;
    const KeyTile tile = cut_key_tile(forest, run, keys.end, shape.keys);
    keys = tile.keys;
    const bool whole = keys.end - keys.begin == shape.keys;
    const Interval below =
        whole ? grid.inside({keys.end - 1, tile.subtree_ends.min}) : Interval{0, 0};

    cut_into_pieces(viewers.of(tile), grid, max_task_tiles, deterministic, pieces);
    const auto parts = static_cast<int32_t>(pieces.size());
    const int32_t partial_sum = parts > 1 ? partial_sums++ : kNone;
    for (const Interval tiles : pieces) {
      Interval unmasked{std::max(tiles.begin, below.begin), std::min(tiles.end, below.end)};
      if (mask.window() != kNoWindow) unmasked = grid.reaching(unmasked, keys.begin);
      tasks.push_back({keys.begin, keys.end, tiles.begin, tiles.end, unmasked.begin, unmasked.end,
                       0, parts, partial_sum, kNone});
    }
  }
  order(tasks, grid.tiles(), max_task_tiles, deterministic);
  number_parts(tasks, partial_sums);
  if (deterministic) assign_turns(*this, grid.tiles());
}

}  // namespace treefold
