#include "attention/gpu/passes.h"

#include <algorithm>
#include <bit>

#include "gpu/runtime.h"

namespace treefold::gpu {
namespace {

// Every kernel's query rows are a multiple of this.
constexpr int32_t kMaxBundleLog2 = 3;

// A small batch is cut finer, to give every multiprocessor a few tasks, but not below the size at
// which starting a task costs as much as its work.
constexpr int32_t kTasksPerMultiprocessor = 12;
constexpr int32_t kMinTaskRows = 2048;

// Where few key tiles add to a query, tasks in flight span many bands, which must all fit in L2.
// Under a window, key tiles reach a query at different times unless a band's edge cuts them all.
constexpr int32_t kTaskRowsPerAddition = 768;
constexpr int32_t kWindowedTaskRowsPerAddition = 512;

// A causal mask ends with the context's ends, which take only as much room as they need.
enum MaskTable : uint8_t { kFirstKey, kEnd, kContextEnd, kFirstQuery, kLastKey, kMaskTables };

// Each table starts on 16 bytes, for bulk copies.
size_t mask_offset(size_t tokens, MaskTable table) {
  return (tokens + Mask::kPadding + 3) / 4 * 4 * sizeof(int32_t) * table;
}

int32_t* mask_table(std::byte* tables, size_t tokens, MaskTable table) {
  return at<int32_t>(tables, mask_offset(tokens, table));
}

Rows bundle_rows(const Forest& forest, Heads heads) {
  const int32_t group = heads.queries / heads.keys;
  const int32_t bundle_log2 =
      std::min(std::countr_zero(static_cast<uint32_t>(group)), kMaxBundleLog2);
  return {forest.tokens(), forest.context(), bundle_log2, group >> bundle_log2};
}

Logits base_two(const Attention& attention) {
  return {attention.scale * kLog2E, attention.softcap * kLog2E,
          attention.softcap > 0 ? attention.scale / attention.softcap : 0};
}

double visible_pairs(const Forest& forest, int32_t window) {
  double pairs = 0;
  for (const Run& run : forest.runs()) {
    if (run.begin < forest.context()) continue;
    const double length = run.end - run.begin;
    const double mean_keys = run.position + (length + 1) / 2;
    pairs += length * (window == kNoWindow ? mean_keys : std::min<double>(mean_keys, window));
  }
  return pairs;
}

int32_t band_rows(const Forest& forest, int32_t window, int32_t heads, int32_t tile_keys) {
  const double additions = visible_pairs(forest, window) / tile_keys;
  const double to_fill = additions * heads / (kTasksPerMultiprocessor * multiprocessors());
  const double to_fit = additions / std::max(forest.queries(), 1) *
                        (window == kNoWindow ? kTaskRowsPerAddition : kWindowedTaskRowsPerAddition);
  return static_cast<int32_t>(
      std::clamp<double>(std::min(to_fill, to_fit), kMinTaskRows, INT32_MAX));
}

}  // namespace

MaskTables::MaskTables(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way)
    : mask_(forest, window, std::move(two_way)),
      tokens_(forest.tokens()),
      context_(forest.context()) {}

size_t MaskTables::table_bytes() const {
  if (!mask_.causal()) return mask_offset(tokens_, kMaskTables);
  return mask_offset(tokens_, kContextEnd) + (context_ + Mask::kPadding) * sizeof(int32_t);
}

void MaskTables::write_tables(std::byte* tables) const {
  int32_t* const end = mask_table(tables, tokens_, kEnd);
  mask_.write(mask_table(tables, tokens_, kFirstKey), end);
  int32_t* const context_end = mask_table(tables, tokens_, kContextEnd);
  std::fill_n(std::copy_n(end, context_, context_end), Mask::kPadding, 0);
  if (mask_.causal()) return;
  mask_.write_spans(mask_table(tables, tokens_, kFirstQuery),
                    mask_table(tables, tokens_, kLastKey));
}

ForwardPass::ForwardPass(ForwardKernel kernel, const Forest& forest, const CompactMask& mask,
                         Heads heads)
    : rows_(bundle_rows(forest, heads)),
      kernel_(kernel),
      causal_(mask.causal()),
      windowed_(mask.window() != kNoWindow) {
  const ForwardPlan plan(forest, mask, {rows_.token(kernel.query_rows), kernel.keys});

  tile_count_ = static_cast<int32_t>(plan.tiles.size());
  tiles_ = add_table(plan.tiles);
  ranges_ = add_table(plan.ranges);
  scratch_.reserve(sizeof(int32_t));
}

void ForwardPass::run(const Attention& attention, const Device& device) const {
  if (tile_count_ == 0) return;
  auto [mask, tables, scratch, stream] = device;
  bind_context();
  check(cudaMemsetAsync(scratch, 0, sizeof(int32_t), stream));
  kernel_.launch({.attention = attention,
                  .rows = rows_,
                  .logits = base_two(attention),
                  .windowed = windowed_,
                  .tile_count = tile_count_,
                  .tiles = at<QueryTile>(tables, tiles_),
                  .ranges = at<KeyRange>(tables, ranges_),
                  .first_key = mask_table(mask, rows_.tokens, kFirstKey),
                  .end = mask_table(mask, rows_.tokens, kEnd),
                  .context_end = mask_table(mask, rows_.tokens, kContextEnd),
                  .last_key = causal_ ? nullptr : mask_table(mask, rows_.tokens, kLastKey),
                  .next_work = at<int32_t>(scratch, 0)},
                 stream);
}

BackwardPass::BackwardPass(BackwardKernel kernel, const Forest& forest, const CompactMask& mask,
                           Heads heads, bool deterministic, int32_t task_rows)
    : rows_(bundle_rows(forest, heads)),
      kernel_(kernel),
      causal_(mask.causal()),
      windowed_(mask.window() != kNoWindow),
      deterministic_(deterministic) {
  task_rows = std::min(task_rows, band_rows(forest, mask.window(), heads.queries, kernel.keys));
  const int32_t max_task_tiles =
      std::max(task_rows / (kernel.query_rows * rows_.bundles_per_key_head), 1);
  const int32_t tile_tokens = rows_.token(kernel.query_rows);
  const BackwardPlan plan(forest, mask, {tile_tokens, kernel.keys}, max_task_tiles, deterministic);

  task_count_ = static_cast<int32_t>(plan.tasks.size());
  tile_count_ = (forest.queries() + tile_tokens - 1) / tile_tokens;
  tasks_ = add_table(plan.tasks);
  turns_ = add_table(plan.turns);
  additions_ = add_table(plan.additions);

  const size_t tiles = static_cast<size_t>(tile_count_) * (heads.queries >> rows_.bundle_log2);
  const size_t sums = static_cast<size_t>(plan.partial_sums) * heads.keys;
  if (deterministic) scratch_.reserve(sizeof(int32_t));
  part_counters_ = scratch_.reserve(sums * kCountersPerTile * sizeof(PartCounters));
  counter_bytes_ = scratch_.bytes();
  turns_taken_ = scratch_.reserve(deterministic ? tiles * kCountersPerTile * sizeof(int32_t) : 0);
  statistics_ = scratch_.reserve(tiles * kernel.query_rows / 16 * sizeof(RowStatistics<16>));
  dq_sums_ = scratch_.reserve(tiles * kernel.query_rows * kernel.width * sizeof(float));
  partial_sums_ = scratch_.reserve(sums * 2 * kernel.keys * kernel.width * sizeof(float));
}

void BackwardPass::run(const Attention& attention, const Gradients& gradients,
                       const Device& device) const {
  if (task_count_ == 0) return;
  auto [mask, tables, scratch, stream] = device;
  bind_context();
  if (counter_bytes_ > 0) check(cudaMemsetAsync(scratch, 0, counter_bytes_, stream));
  kernel_.launch({.attention = attention,
                  .gradients = gradients,
                  .rows = rows_,
                  .logits = base_two(attention),
                  .windowed = windowed_,
                  .task_count = task_count_,
                  .tile_count = tile_count_,
                  .tasks = at<KeyTask>(tables, tasks_),
                  .turns = deterministic_ ? at<Turn>(tables, turns_) : nullptr,
                  .additions = at<int32_t>(tables, additions_),
                  .first_key = mask_table(mask, rows_.tokens, kFirstKey),
                  .end = mask_table(mask, rows_.tokens, kEnd),
                  .first_query = causal_ ? nullptr : mask_table(mask, rows_.tokens, kFirstQuery),
                  .last_key = causal_ ? nullptr : mask_table(mask, rows_.tokens, kLastKey),
                  .statistics = scratch + statistics_,
                  .dq_sums = at<float>(scratch, dq_sums_),
                  .partial_sums = at<float>(scratch, partial_sums_),
                  .next_task = at<int32_t>(scratch, 0),
                  .part_counters = at<PartCounters>(scratch, part_counters_),
                  .turns_taken = at<int32_t>(scratch, turns_taken_)},
                 stream);
}

}  // namespace treefold::gpu
