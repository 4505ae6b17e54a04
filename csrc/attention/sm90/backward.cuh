// The backward pass on Hopper: one block a task, which holds K and V while query tiles stream by.
//
// Two warpgroups take turns on the tensor cores. They compute S and dP transposed, so that P and dS
// feed dV and dK from registers, and leave dS in shared memory, from where each computes half of
// dQ. In a third, one thread loads tiles and two add dQ to its float32 sums.
#pragma once

#include "attention/gpu/key_task.cuh"
#include "attention/gpu/query_rows.cuh"
#include "attention/sm90/product.cuh"

namespace treefold::sm90 {

struct BackwardMaps {
  CUtensorMap q, d_out;
  KeyValueMaps kv;
};

template <class Config>
struct Backward {
  using T = typename Config::Element;
  static constexpr int kSize = Config::kHeadSize;
  static constexpr int kRows = Config::kRows;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kStages = Config::kStages;
  static constexpr bool kStaged = Config::kStaged;
  static constexpr int kPanels = Tile<kKeys, kSize>::kPanels;
  static constexpr int kWidth = kPanels * kPanelColumns;
  static constexpr int kThreads = 3 * kGroupThreads;

  // With 128 keys each warpgroup takes half of them. With 64, one sums dK and the other dV.
  static constexpr bool kSplitsKeys = kKeys == 2 * kGroupRows;

  // dQ is dealt out to the warpgroups in pieces: panels or, where there is only one, halves of it.
  static constexpr int kPieces = kPanels == 1 ? 2 : kPanels;
  static constexpr int kPieceRows = kPanels == 1 ? kRows / 2 : kRows;
  static constexpr int kPieceFloats = kPieceRows * kPanelColumns;

  struct Shared {
    Tile<kKeys, kSize> k;
    Tile<kKeys, kSize> v;
    Tile<kRows, kSize> q[kStages];
    Tile<kRows, kSize> d_out[kStages];
    Tile<kRows, kKeys> ds[2];
    float4 dq[2][kStaged ? kPieceFloats / 4 : 1];
    RowStatistics<kRows> statistics[kStages];
    Barrier keys_full;
    Ring<kStages> query_ring;
    Ring<1> dq_rings[2];
  };

  const BackwardArguments& arguments;
  const BackwardMaps& maps;
  Shared& shared;

  TREEFOLD_DEVICE void load() const {
    const BlockTask block(arguments);
    if (block.steps() == 0) return;
    const KeyValueMaps& kv = maps.kv;
    Barrier& keys = shared.keys_full;
    keys.arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
    shared.k.load(block.in_context() ? kv.context_k : kv.k, block.key_row(), block.key_head, keys);
    shared.v.load(block.in_context() ? kv.context_v : kv.v, block.key_row(), block.key_head, keys);

    const auto* statistics = static_cast<const RowStatistics<kRows>*>(arguments.statistics);
    Slot<kStages> slot;
    for (Step step = block.first_step(); block.has(step); block.advance(step), slot.advance()) {
      const int query = step.tile * arguments.rows.token(kRows);
      const int head = arguments.rows.head(step.pack, 0);
      if constexpr (Config::kPrefetch) {
        for (int panel = 0; panel < kPanels; ++panel) {
          asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&maps.q), "r"(panel * 64), "r"(head), "r"(query));
          asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&maps.d_out), "r"(panel * 64), "r"(head), "r"(query));
        }
      }
      Barrier& full = shared.query_ring.wait_empty(slot);
#ifdef ABLATE_LOADS
      if (step.tile < block.task.tile_end - 4) { full.arrive(); continue; }
#endif
      full.arrive_expecting(2 * sizeof(shared.q[0]) + sizeof(*statistics));
      shared.q[slot.stage].load(maps.q, query, head, full);
      shared.d_out[slot.stage].load(maps.d_out, query, head, full);
      load_bytes(shared.statistics[slot.stage], statistics + block.index_of(step), full);
    }
  }

  TREEFOLD_DEVICE void add_dq(int group) const {
    const BlockTask block(arguments);
    TurnKeeper turns(arguments, block.task);
    Ring<1>& ring = shared.dq_rings[group];
    Slot<1> slot;
    for (Step step = block.first_step(); block.has(step); block.advance(step)) {
      const int64_t index = block.index_of(step);
      if (turns.active()) {
        turns.wait(step.tile, index, group);
        fence_global_copies();
      }
      for (int piece = group; piece < kPieces; piece += 2, slot.advance()) {
        ring.wait_full(slot);
        if (elected()) {
#ifndef ABLATE_DQ
          start_adding(arguments.dq_sums + (index * kPieces + piece) * kPieceFloats,
                       shared.dq[group]);
#endif
          wait_additions_read<0>();
        }
        ring.release(slot);
      }
      if (turns.active()) {
        wait_additions_done<0>();
        fence_global_copies();
        turns.pass(index, group);
      }
    }
  }

  // One of the two computing warpgroups.
  template <bool kSumsDk, bool kSumsDv>
  class Group {
   public:
    TREEFOLD_DEVICE Group(const Backward& kernel, int warp)
        : arguments_(kernel.arguments),
          shared_(kernel.shared),
          block_(arguments_),
          warp_(warp),
          group_(warp / kGroupWarps),
          baton_(group_),
          step_(block_.first_step()),
          dq_step_(step_),
          key_ends_{block_.end_of(warp_row() + fragment_row(0)),
                    block_.end_of(warp_row() + fragment_row(1))} {
      dk_.clear();
      dv_.clear();
    }

    TREEFOLD_DEVICE void run() {
      if (block_.steps() > 0) {
        shared_.keys_full.wait(0);
        baton_.take();
        weigh<true>();
        while (block_.has(step_)) {
          sum<true>();
          weigh<false>();
        }
        sum<true>();
        if constexpr (Config::kPassAt > 0) baton_.pass();
        wait_sums<0>();
        if (group_ == 0) sum<false>();
      }
      BlockTask(arguments_).finish<T, kKeys, kWidth, kSumsDk, kSumsDv>(dk_, dv_, warp_, warp_row());
    }

   private:
    [[nodiscard]] TREEFOLD_DEVICE int warp_row() const { return warp_ * kWarpRows % kKeys; }

    // Computes a step's P and dS, while the sums of the step before finish.
    template <bool kFirst>
    TREEFOLD_DEVICE void weigh() {
      const int group_row = kSplitsKeys ? group_ * kGroupRows : 0;
      Fragment<kRows> scores;
      Fragment<kRows> dp;
      shared_.query_ring.wait_full(slot_);
      if constexpr (!kFirst && Config::kDrain == 2) wait_sums<0>();
      start_product<T, kSize>(scores, along_columns(shared_.k, group_row),
                              along_columns(shared_.q[slot_.stage]));
      if constexpr (Config::kPassAt == 1 || (kFirst && Config::kPassAt == 0)) baton_.pass();
      if constexpr (!kFirst && Config::kDrain == 1) wait_sums<0>();
      if constexpr (!kFirst && Config::kDrain == 0) wait_sums<1>();
      if constexpr (kSumsDk) {
        start_product<T, kSize>(dp, along_columns(shared_.v, group_row),
                                along_columns(shared_.d_out[slot_.stage]));
      }
      if constexpr (Config::kPassAt == 2) baton_.pass();
      if constexpr (!kFirst) shared_.query_ring.release(summed_slot_);

      const RowStatistics<kRows>& statistics = shared_.statistics[slot_.stage];
      const bool capped = arguments_.logits.cap != 0;
      
#ifdef PLAIN
const bool plain = true;
#else
const bool plain = !capped && !block_.task.masked(step_.tile);
#endif
      wait_products<kSumsDk ? 1 : 0>(scores);
      if (plain) recompute_weights(scores, arguments_.logits, statistics);
      if constexpr (kSumsDk) wait_products<0>(dp, scores);
      if (plain) {
        weight_gradients(scores, dp, statistics);
      } else {
        const int key = block_.task.key_begin + warp_row();
        const KeyPair keys{{key + fragment_row(0), key + fragment_row(1)},
                           {key_ends_[0], key_ends_[1]}};
        if (capped) {
          masked_weight_gradients<true>(scores, dp, arguments_, statistics, step_.tile, keys);
        } else {
          masked_weight_gradients<false>(scores, dp, arguments_, statistics, step_.tile, keys);
        }
      }

      if constexpr (kSumsDv) p_.round_from(scores);
      if constexpr (kSumsDk) {
        ds_.round_from(dp);
        shared_.ds[weighed_ % 2].store_transposed(ds_, warp_row());
        fence_shared_writes();
      }
      ++weighed_;
      summed_slot_ = slot_;
      slot_.advance();
      block_.advance(step_);
    }

    // Starts the last step's share of dK and dV, and computes dQ for the newest dS that the baton
    // shows to be whole: that step's in the second warpgroup, the one before in the first.
    template <bool kWithSums>
    TREEFOLD_DEVICE void sum() {
      const int whole = weighed_ - 2 + group_ + !kWithSums;
      const auto& ds = shared_.ds[whole & 1];
      baton_.take();
#pragma unroll
      for (int first = 0; first < kPieces; first += 2) {
        const int piece = first + group_;
        const bool last = first + 2 >= kPieces;
        Fragment<kPieceRows> dq;
        start_product<T, kKeys>(dq, along_rows(shared_.k, kPanels == 1 ? 0 : piece),
                                along_columns(ds, kPanels == 1 ? piece * kPieceRows : 0));
        if (kWithSums && last) {
          if constexpr (kSumsDv) {
            start_adding_product(dv_, p_, along_rows(shared_.d_out[summed_slot_.stage]));
          }
          if constexpr (kSumsDk) {
            start_adding_product(dk_, ds_, along_rows(shared_.q[summed_slot_.stage]));
          }
          wait_products<kSumsDv + kSumsDk>(dq);
          if constexpr (Config::kPassAt == 0) baton_.pass();
        } else {
          wait_products<0>(dq);
        }
        if (whole >= 0 && piece < kPieces) hand_over(dq, piece);
      }
      if (!kStaged && whole >= 0) block_.advance(dq_step_);
    }

    TREEFOLD_DEVICE void hand_over(const Fragment<kPieceRows>& dq, int piece) {
      if constexpr (kStaged) {
        Barrier& full = shared_.dq_rings[group_].wait_empty(dq_slot_);
#pragma unroll
        for (int i = 0; i < dq.kSize / 4; ++i) {
          shared_.dq[group_][i * kGroupThreads + threadIdx.x % kGroupThreads] = dq.quad(i);
        }
        fence_shared_writes();
        full.arrive_as_warp();
        dq_slot_.advance();
      } else {
        float* sums = arguments_.dq_sums + (block_.index_of(dq_step_) * kPieces + piece) * kPieceFloats + threadIdx.x % kGroupThreads * 4;
#pragma unroll
        for (int i = 0; i < dq.kSize / 4; ++i) {
          const float4 x = dq.quad(i);
          asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(sums + i * 4 * kGroupThreads),
                       "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w) : "memory");
        }
      }
    }

    template <int kPending>
    TREEFOLD_DEVICE void wait_sums() {
      wait_products<kPending>();
      if constexpr (kSumsDv) pin(dv_), pin(p_);
      if constexpr (kSumsDk) pin(dk_), pin(ds_);
    }

    const BackwardArguments& arguments_;
    Shared& shared_;
    const BlockTask block_;
    const int warp_;
    const int group_;
    const Baton<2> baton_;
    Step step_;
    Step dq_step_;
    const int key_ends_[2];
    int weighed_ = 0;
    Slot<kStages> slot_;
    Slot<kStages> summed_slot_;  // where the Q and dO that belong to `p_` and `ds_` lie
    Slot<1> dq_slot_;
    Fragment<kSize> dk_;
    Fragment<kSize> dv_;
    Operand<T, kRows> p_;
    Operand<T, kRows> ds_;
  };

  TREEFOLD_DEVICE void run() const {
    if (threadIdx.x == 0) {
      shared.keys_full.init(1);
      shared.query_ring.init(1, 2 * kGroupWarps);
      for (Ring<1>& ring : shared.dq_rings) ring.init(kGroupWarps, 1);
      fence_shared_writes();
    }
    __syncthreads();
    const int warp = warp_index();
    if (warp < kGroupWarps) {
      shrink_registers<24>();
      if (warp < 2) {
        if constexpr (kStaged) add_dq(warp);
      } else if (warp == 2 && elected()) {
        load();
      }
    } else {
      grow_registers<240>();
      if constexpr (kSplitsKeys) {
        Group<true, true>(*this, warp - kGroupWarps).run();
      } else if (warp < 2 * kGroupWarps) {
        Group<true, false>(*this, warp - kGroupWarps).run();
      } else {
        Group<false, true>(*this, warp - kGroupWarps).run();
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Backward<Config>::kThreads, 1)
    backward(const __grid_constant__ BackwardArguments arguments,
             const __grid_constant__ BackwardMaps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Backward<Config>{arguments, maps, *reinterpret_cast<typename Backward<Config>::Shared*>(memory)}
      .run();
}

template <class Config>
BackwardKernel backward_kernel() {
  using Block = Backward<Config>;
  static_assert(sizeof(typename Block::Shared) <= 227 * 1024);
  const auto start = [](const BackwardArguments& arguments, Stream stream) {
    const Attention& attention = arguments.attention;
    const Heads& heads = attention.heads;
    const Rows& rows = arguments.rows;
    const BackwardMaps maps{
        map_queries(attention.q, rows, heads.queries, heads.key_size, Block::kRows),
        map_queries(arguments.gradients.out, rows, heads.queries, heads.value_size, Block::kRows),
        map_keys(attention, rows, Block::kKeys)};
    around_tasks<typename Block::T, Block::kRows, Block::kWidth>(
        arguments, stream, [&](int64_t blocks) {
          launch(backward<Config>, blocks, Block::kThreads, sizeof(typename Block::Shared), stream,
                 arguments, maps);
        });
  };
  return {Block::kRows, Block::kKeys, Block::kWidth, start};
}

}  // namespace treefold::sm90
