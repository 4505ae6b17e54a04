// The forward pass on any card since Ampere: one block a query tile and bundle of heads.
//
// V loads while Q K^T is computed, and the next K while P V is. Where a head has several slices,
// each has its own warps, which all compute the same weights.
#pragma once

#include "attention/gpu/softmax.cuh"
#include "attention/sm80/float_product.cuh"
#include "attention/sm80/product.cuh"
#include "gpu/runtime.h"

namespace treefold::sm80 {

template <class Config>
struct ForwardShared {
  using T = typename Config::Element;
  static constexpr int kRows = Config::kForward.warps * Config::kForward.blocks * kWarpRows;
  static constexpr int kThreads = Config::kForward.warps * Config::kSlices * kWarpThreads;

  Tile<T, kRows, Config::kHeadSize> q;
  Tile<T, Config::kForward.keys, Config::kHeadSize> k;
  Tile<T, Config::kForward.keys, Config::kHeadSize> v;
};

template <class Config>
__global__ void __launch_bounds__(ForwardShared<Config>::kThreads)
    forward(const __grid_constant__ ForwardArguments arguments) {
  using T = typename Config::Element;
  constexpr int kThreads = ForwardShared<Config>::kThreads;
  constexpr int kBlocks = Config::kForward.blocks;  // of 16 rows, in each warp
  constexpr int kKeys = Config::kForward.keys;
  auto& shared = shared_memory<ForwardShared<Config>>();
  const Attention& attention = arguments.attention;
  const KeysValues& kv = attention.kv;
  const Heads& heads = attention.heads;
  const Rows& rows = arguments.rows;

  const ForwardWork work = arguments.work(blockIdx.x);
  const QueryTile tile = arguments.tiles[work.tile];
  const int warp_row = warp_index() % Config::kForward.warps * kBlocks * kWarpRows;
  const int column =
      Config::kSlices == 1 ? 0 : warp_index() / Config::kForward.warps * Config::kColumns;
  KeyWalk walk(tile, arguments.ranges, kKeys);
  const auto load_keys = [&] {
    shared.k.template load_keys<kThreads>(kv.k, kv.context_k, rows, walk.key_begin(), work.key_head,
                                          heads.key_size);
  };
  shared.q.template load_queries<kThreads>(attention.q, rows, tile.begin - rows.context,
                                           work.bundle, heads.key_size);
  load_keys();

  Fragment<Config::kColumns> out[kBlocks];
  SoftmaxState states[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) out[i].clear();

  for (bool more = true; more;) {
    const int key_begin = walk.key_begin();
    const bool masked = walk.masked();
    wait_for_copies();
    shared.v.template load_keys<kThreads>(kv.v, kv.context_v, rows, key_begin, work.key_head,
                                          heads.value_size);
    Fragment<kKeys> scores[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) scores[i].clear();
    add_row_products(scores, shared.q, warp_row, shared.k);

    wait_for_copies();
    more = walk.advance();
    if (more) load_keys();
    Operand<T, kKeys> weights[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float unit =
          cap_and_mask<T>(scores[i], arguments, masked, tile.begin, warp_row + i * kWarpRows,
                          key_begin, arguments.ends_for(key_begin) + key_begin);
      states[i].raise_max(scores[i], unit);
      states[i].template weigh<0, kKeys / 2>(scores[i], unit);
      weights[i].round_from(scores[i]);
      if (states[i].max_moved()) states[i].rescale(out[i]);
    }
    add_product(out, weights, shared.v, column);
  }

#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    states[i].template store<T>(out[i], arguments, tile.begin, work.bundle,
                                warp_row + i * kWarpRows, column);
  }
}

template <class Config>
ForwardKernel forward_kernel() {
  using Shared = ForwardShared<Config>;
  static_assert(sizeof(Shared) <= kSharedBytes);
  const auto start = [](const ForwardArguments& arguments, Stream stream) {
    launch(forward<Config>, arguments.work_count(), Shared::kThreads, sizeof(Shared), stream,
           arguments);
  };
  return {Shared::kRows, Config::kForward.keys, Config::kHeadSize, start};
}

}  // namespace treefold::sm80
