// The backward pass on any card since Ampere: one block a task, which holds K and V while query
// tiles stream by.
//
// Each warp sums dK and dV for 16 keys, and leaves its dS in shared memory. All then turn that into
// dQ, while the next query tile loads.
#pragma once

#include "attention/gpu/key_task.cuh"
#include "attention/sm80/float_product.cuh"
#include "attention/sm80/product.cuh"

namespace treefold::sm80 {

template <class Config>
struct Backward {
  using T = typename Config::Element;
  static constexpr int kSize = Config::kHeadSize;
  static constexpr int kRows = Config::kBackward.rows;
  static constexpr int kKeys = Config::kBackward.keys;

  // Registers hold both sums of a wide head no longer, so two warps a slice share 16 keys.
  static constexpr bool kSharesKeys = kSize > 128;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kSliceWarps = kKeys / kWarpRows * (kSharesKeys ? 2 : 1);
  static constexpr int kWarps = kSliceWarps * Config::kSlices;
  static constexpr int kThreads = kWarps * kWarpThreads;
  static_assert(kWarps <= kCountersPerTile);

  struct Shared {
    Tile<T, kKeys, kSize> k;
    Tile<T, kKeys, kSize> v;
    Tile<T, kRows, kSize> q;
    Tile<T, kRows, kSize> d_out;
    Tile<T, kKeys, kRows> ds;
    RowStatistics<kRows> statistics;
    uint32_t task;
  };

  const BackwardArguments& arguments;
  Shared& shared;
  const BlockTask block;

  TREEFOLD_DEVICE void load_keys() const {
    const KeysValues& kv = arguments.attention.kv;
    const Heads& heads = arguments.attention.heads;
    shared.k.template load_keys<kThreads>(kv.k, kv.context_k, arguments.rows, block.task.key_begin,
                                          block.key_head, heads.key_size);
    shared.v.template load_keys<kThreads>(kv.v, kv.context_v, arguments.rows, block.task.key_begin,
                                          block.key_head, heads.value_size);
  }

  TREEFOLD_DEVICE void load_queries(Step step) const {
    const Attention& attention = arguments.attention;
    const Rows& rows = arguments.rows;
    const int query = step.tile * rows.token(kRows);
    shared.q.template load_queries<kThreads>(attention.q, rows, query, step.bundle,
                                             attention.heads.key_size);
    shared.d_out.template load_queries<kThreads>(arguments.gradients.out, rows, query, step.bundle,
                                                 attention.heads.value_size);
    constexpr int kVectors = sizeof(shared.statistics) / sizeof(uint4);
    static_assert(kVectors <= kThreads);
    if (threadIdx.x < kVectors) {
      const auto* statistics = static_cast<const uint4*>(arguments.statistics);
      start_copy(reinterpret_cast<uint4*>(&shared.statistics) + threadIdx.x,
                 statistics + int64_t{block.index_of(step)} * kVectors + threadIdx.x, true);
    }
  }

  TREEFOLD_DEVICE void add_dq(Step step, int warp, TurnKeeper& turns) const {
    const int64_t index = block.index_of(step);
    turns.take(step.tile, block.index_of(step), [] {});
    for (int column = warp * kWarpRows; column < kSize; column += kWarps * kWarpRows) {
      Fragment<kRows> dq;
      dq.clear();
      add_column_products(dq, shared.k, column, shared.ds);
      add_to_sums(dq, arguments.dq_sums + index * (kRows * kSize) + dq_offset<kRows>(0, column));
    }
  }

  // A warp that shares its keys keeps whichever sum is its own in `dk`.
  TREEFOLD_DEVICE void run() const {
    const int warp = warp_index();
    const int warp_row = warp * kWarpRows % kKeys;
    const bool sums_dk = !kSharesKeys || warp % kSliceWarps < kSliceWarps / 2;
    const int column = Config::kSlices == 1 ? 0 : warp / kSliceWarps * kColumns;
    const KeyPair keys = block.keys_from(warp_row);
    TurnKeeper turns(arguments, block.task, warp);
    Fragment<kColumns> dk[1];
    Fragment<kColumns> dv_apart[1];
    auto& dv = kSharesKeys ? dk : dv_apart;
    dk[0].clear();
    dv[0].clear();

    if (block.steps() > 0) {
      load_keys();
      load_queries(block.first_step());
    }
    for (Step step = block.first_step(); block.has(step);) {
      Fragment<kRows> scores[1];
      Fragment<kRows> dp[1];
      scores[0].clear();
      dp[0].clear();
      wait_for_copies();
      add_row_products(scores, shared.k, warp_row, shared.q);
      if (sums_dk) add_row_products(dp, shared.v, warp_row, shared.d_out);
      const SoftmaxGradient<T, kRows> gradient{arguments, shared.statistics, keys, step.tile,
                                               block.task.masked(step.tile)};
      gradient.start(scores[0]);
      gradient.finish(scores[0], dp[0]);

      Operand<T, kRows> p[1];
      Operand<T, kRows> ds[1];
      p[0].round_from(scores[0]);
      ds[0].round_from(dp[0]);
      if (sums_dk && column == 0) shared.ds.store(ds[0], warp_row);
      if (!kSharesKeys || !sums_dk) add_product(dv, p, shared.d_out, column);
      if (sums_dk) add_product(dk, ds, shared.q, column);
      __syncthreads();

      const Step summed = step;
      block.advance(step);
      if (block.has(step)) load_queries(step);
      add_dq(summed, warp, turns);
    }
    turns.pass([] {});

    if constexpr (!kSharesKeys) {
      block.finish<T, kKeys, kSize, true, true>(dk[0], dv[0], warp, warp_row, column);
    } else if (sums_dk) {
      block.finish<T, kKeys, kSize, true, false>(dk[0], dv[0], warp, warp_row, column);
    } else {
      block.finish<T, kKeys, kSize, false, true>(dk[0], dv[0], warp, warp_row, column);
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Backward<Config>::kThreads)
    backward(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = shared_memory<typename Backward<Config>::Shared>();
  if (threadIdx.x == 0) shared.task = draw_task(arguments);
  __syncthreads();
  Backward<Config>{arguments, shared, BlockTask(arguments, uniform(shared.task))}.run();
}

template <class Config>
BackwardKernel backward_kernel() {
  using Block = Backward<Config>;
  constexpr int kBytes = sizeof(typename Block::Shared);
  static_assert(kBytes <= kSharedBytes || (Block::kSize == 512 && !Half<typename Block::T>));
  const auto start = [](const BackwardArguments& arguments, Stream stream) {
    if (kBytes > kSharedBytes &&
        kBytes > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
      throw std::invalid_argument(
          "q: this card has too little shared memory for the gradients of float32 heads above size "
          "256. Use bfloat16 or float16");
    }
    around_tasks<typename Block::T, Block::kRows, Block::kSize>(
        arguments, stream, [&](int64_t blocks) {
          launch(backward<Config>, blocks, Block::kThreads, kBytes, stream, arguments);
        });
  };
  return {Block::kRows, Block::kKeys, Block::kSize, start};
}

}  // namespace treefold::sm80
