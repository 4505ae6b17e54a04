// What a family of GPU kernels provides, and what it is given. Plain C++: no CUDA header.
#pragma once

#include <cstdint>
#include <numbers>

#include "attention/attention.h"
#include "forest/backward_plan.h"
#include "forest/forward_plan.h"
#include "gpu/family.h"

namespace treefold::gpu {

// A query tile's rows are its tokens times a bundle of query heads that share one key/value head:
// row r is head r % bundle of token r / bundle. Shorter tiles in tokens waste less at a run's ends.
struct Rows {
  int32_t tokens;   // context included
  int32_t context;  // tokens without queries
  int32_t bundle_log2;
  int32_t bundles_per_key_head;

  [[nodiscard]] TREEFOLD_HOST_DEVICE int32_t queries() const { return tokens - context; }
  [[nodiscard]] TREEFOLD_HOST_DEVICE int32_t bundle() const { return 1 << bundle_log2; }
  [[nodiscard]] TREEFOLD_HOST_DEVICE int32_t token(int32_t row) const { return row >> bundle_log2; }
  [[nodiscard]] TREEFOLD_HOST_DEVICE int32_t head(int32_t bundle_index, int32_t row) const {
    return (bundle_index << bundle_log2) + (row & (bundle() - 1));
  }
};

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// Turns q.k into a base-2 logit.
struct Logits {
  float unit;       // scale * log2(e)
  float cap;        // softcap * log2(e), or 0
  float cap_input;  // scale / softcap
};

struct ForwardWork {
  int32_t key_head;
  int32_t tile;
  int32_t bundle;
};

struct ForwardArguments {
  Attention attention;
  Rows rows;
  Logits logits;
  bool windowed;
  int32_t tile_count;
  const QueryTile* tiles;
  const KeyRange* ranges;
  const int32_t* first_key;
  const int32_t* end;
  const int32_t* context_end;  // `end`, but 0 past the context, for its last tile's overhang
  const int32_t* last_key;     // null without two-way spans
  int32_t* next_work;          // zeroed

  [[nodiscard]] TREEFOLD_HOST_DEVICE int64_t work_count() const {
    return int64_t{tile_count} * rows.bundles_per_key_head * attention.heads.keys;
  }

  // Numbered by key head, then tile, then bundle, so that blocks in flight share keys in L2.
  [[nodiscard]] TREEFOLD_HOST_DEVICE ForwardWork work(int32_t index) const {
    const int32_t bundles = rows.bundles_per_key_head;
    const int32_t key_head = index / bundles / tile_count;
    return {key_head, index / bundles % tile_count, key_head * bundles + index % bundles};
  }

  [[nodiscard]] TREEFOLD_HOST_DEVICE const int32_t* ends_for(int32_t key_begin) const {
    return key_begin < rows.context ? context_end : end;
  }
};

// What the backward pass needs to know of a query tile's rows, laid out for one bulk copy.
template <int kRows>
struct alignas(16) RowStatistics {
  // Where a row's values lie: those that one thread needs are adjacent, four at a time.
  static TREEFOLD_HOST_DEVICE constexpr int place(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  float lse[kRows];
  float delta[kRows];  // dO . O
  int32_t first_key[kRows];
};

struct PartCounters {
  int32_t finished;
  int32_t summed;
};

struct BackwardArguments {
  Attention attention;
  Gradients gradients;
  Rows rows;
  Logits logits;
  bool windowed;
  int32_t task_count;
  int32_t tile_count;
  const KeyTask* tasks;
  const Turn* turns;  // null unless deterministic
  const int32_t* additions;
  const int32_t* first_key;
  const int32_t* end;
  const int32_t* first_query;  // these two are null without two-way spans
  const int32_t* last_key;
  void* statistics;     // RowStatistics [bundles, tiles]
  float* dq_sums;       // [bundles, tiles], each in the order of the accumulators' registers
  float* partial_sums;  // [partial sums, key heads], likewise, dK then dV
  int32_t* next_task;   // zeroed
  PartCounters* part_counters;  // [partial sums, key heads, kCountersPerTile], zeroed
  int32_t* turns_taken;         // [bundles, tiles, kCountersPerTile]; minus the additions left
};

// Each warp owns a slice of a sum and counts for itself, so that no block-wide barrier is needed.
inline constexpr int32_t kCountersPerTile = 16;

// A warp's registers hold the sums of 256 columns at most. Wider heads are cut into slices.
constexpr int32_t slice_columns(int32_t head_size) { return head_size < 256 ? head_size : 256; }

template <class Arguments>
struct Kernel {
  int32_t query_rows;
  int32_t keys;
  int32_t width;  // floats in a row of dq_sums, dK or dV
  void (*launch)(const Arguments&, Stream);
};

using ForwardKernel = Kernel<ForwardArguments>;
using BackwardKernel = Kernel<BackwardArguments>;

struct Kernels {
  ForwardKernel forward;
  BackwardKernel backward;
  BackwardKernel deterministic_backward = backward;
};

}  // namespace treefold::gpu
