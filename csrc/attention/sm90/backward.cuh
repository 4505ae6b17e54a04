// The backward pass on Hopper: one block a task, which holds K and V while query tiles stream by.
//
// Two warpgroups take turns on the tensor cores. They compute S and dP transposed, so that P and dS
// feed dV and dK from registers, and leave dS in shared memory, from where each computes half of
// dQ. In a third, one thread loads tiles and two add dQ to its float32 sums.
#pragma once

#include "attention/gpu/key_task.cuh"
#include "attention/gpu/query_rows.cuh"
#include "attention/sm90/tensor_map.h"
#include "gpu/sm90/product.cuh"

namespace treefold::sm90 {

struct BackwardMaps {
  CUtensorMap q, d_out;
  KeyValueMaps kv;
};

template <class Config>
struct Backward {
  using T = typename Config::Element;
  static constexpr int kSize = Config::kHeadSize;
  static constexpr int kRows = Config::kBackward.rows;
  static constexpr int kKeys = Config::kBackward.keys;
  static constexpr int kStages = Config::kBackward.stages;
  static constexpr bool kStaged = Config::kBackward.staged;
  static constexpr int kPanels = Tile<kKeys, kSize>::kPanels;
  static constexpr int kWidth = kPanels * kPanelColumns;
  static constexpr int kThreads = 3 * kGroupThreads;

  // With 128 keys each warpgroup takes half of them. With 64, one sums dK and the other dV.
  static constexpr bool kSplitsKeys = kKeys == 2 * kGroupRows;

  // dQ is dealt out to the warpgroups in pieces: panels or, where there is only one, halves of it.
  static constexpr int kPieces = kPanels == 1 ? 2 : kPanels;
  static constexpr int kPieceRows = kPanels == 1 ? kRows / 2 : kRows;
  static constexpr int kPieceFloats = kPieceRows * kPanelColumns;

  static constexpr int kFirstGroupPieces = kPieces / 2;

  struct Shared {
    Tile<kKeys, kSize> k;
    Tile<kKeys, kSize> v;
    Tile<kRows, kSize> q[kStages];
    Tile<kRows, kSize> d_out[kStages];
    Tile<kRows, kKeys> ds[2];
    float4 dq[kPieces][kStaged ? kPieceFloats / 4 : 1];
    RowStatistics<kRows> statistics[kStages];
    Barrier keys_full;
    Ring<kStages> query_ring;
    Ring<1> dq_rings[2];
    uint32_t task;
  };

  const BackwardArguments& arguments;
  const BackwardMaps& maps;
  Shared& shared;

  TREEFOLD_DEVICE void load() const {
    const BlockTask block(arguments, shared.task);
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
      const int head = arguments.rows.head(step.bundle, 0);
      Barrier& full = shared.query_ring.wait_empty(slot);
      full.arrive_expecting(2 * sizeof(shared.q[0]) + sizeof(*statistics));
      shared.q[slot.stage].load(maps.q, query, head, full);
      shared.d_out[slot.stage].load(maps.d_out, query, head, full);
      load_bytes(shared.statistics[slot.stage], statistics + block.index_of(step), full);
    }
  }

  static TREEFOLD_DEVICE float* dq_piece(const BackwardArguments& arguments, int64_t index,
                                         int piece) {
    return arguments.dq_sums + (index * kPieces + piece) * kPieceFloats;
  }

  TREEFOLD_DEVICE void add_dq(int group) const {
    const BlockTask block(arguments, uniform(shared.task));
    TurnKeeper turns(arguments, block.task, group);
    Ring<1>& ring = shared.dq_rings[group];
    Slot<1> slot;
    const int first = group * kFirstGroupPieces;
    const int pieces = group == 0 ? kFirstGroupPieces : kPieces - kFirstGroupPieces;
    const auto settle = [] {
      wait_additions_done<0>();
      fence_global_copies();
    };
    for (Step step = block.first_step(); block.has(step); block.advance(step), slot.advance()) {
      const int32_t index = block.index_of(step);
      turns.take(step.tile, index, settle);
      if (turns.active()) fence_global_copies();
      ring.wait_full(slot);
      if (elected()) {
        start_adding(dq_piece(arguments, index, first), shared.dq[first],
                     pieces * sizeof(shared.dq[0]));
        wait_stores_read<0>();
      }
      ring.release(slot);
    }
    turns.pass(settle);
  }

  // One of the two computing warpgroups.
  template <bool kSumsDk, bool kSumsDv>
  class Group {
   public:
    TREEFOLD_DEVICE Group(const Backward& kernel, int warp)
        : arguments_(kernel.arguments),
          shared_(kernel.shared),
          block_(arguments_, uniform(shared_.task)),
          warp_(warp),
          group_(kSplitsKeys ? warp / kGroupWarps : int{!kSumsDk}),
          baton_(group_),
          step_(block_.first_step()),
          dq_step_(step_),
          keys_(block_.keys_from(warp_row())) {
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
        baton_.pass();
        publish_dq();
        wait_sums();
        if (group_ == 0) {
          sum<false>();
          publish_dq();
        }
      }
      BlockTask(arguments_, uniform(shared_.task))
          .finish<T, kKeys, kWidth, kSumsDk, kSumsDv>(dk_, dv_, warp_, warp_row());
    }

   private:
    static constexpr int kOwnPieces = kSumsDk ? kFirstGroupPieces : kPieces - kFirstGroupPieces;

    [[nodiscard]] TREEFOLD_DEVICE int warp_row() const { return warp_ * kWarpRows % kKeys; }

    // Computes a step's P and dS, and passes the baton on once their products have started.
    template <bool kFirst>
    TREEFOLD_DEVICE void weigh() {
      const int group_row = kSplitsKeys ? group_ * kGroupRows : 0;
      Fragment<kRows> scores;
      Fragment<kRows> dp;
      shared_.query_ring.wait_full(slot_);
      // ptxas reuses no register of a product until all have finished.
      if constexpr (!kFirst) wait_sums();
      start_product<T, kSize>(scores, along_columns(shared_.k, group_row),
                              along_columns(shared_.q[slot_.stage]));
      if constexpr (kSumsDk) {
        start_product<T, kSize>(dp, along_columns(shared_.v, group_row),
                                along_columns(shared_.d_out[slot_.stage]));
      }
      baton_.pass();
      if constexpr (!kFirst) {
        shared_.query_ring.release(summed_slot_);
        publish_dq();
      }

      const SoftmaxGradient<T, kRows> gradient{arguments_, shared_.statistics[slot_.stage], keys_,
                                               step_.tile, block_.task.masked(step_.tile)};
      wait_products<kSumsDk ? 1 : 0>(scores);
      gradient.start(scores);
      if constexpr (kSumsDk) wait_products<0>(dp, scores);
      gradient.finish(scores, dp);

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
      const auto start_dq = [&](Fragment<kPieceRows>& dq, int own_piece) {
        const int piece = group_ * kFirstGroupPieces + own_piece;
        start_product<T, kKeys>(dq, along_rows(shared_.k, kPanels == 1 ? 0 : piece),
                                along_columns(ds, kPanels == 1 ? piece * kPieceRows : 0));
      };
      baton_.take();
      if constexpr (kOwnPieces == 2) {
        Fragment<kPieceRows> dq;
        start_dq(dq, 0);
        wait_products<0>(dq);
        if (whole >= 0) hand_over(dq, 0);
      }
      Fragment<kPieceRows> dq;
      start_dq(dq, kOwnPieces - 1);
      if constexpr (kWithSums && kSumsDv) {
        start_adding_product(dv_, p_, along_rows(shared_.d_out[summed_slot_.stage]));
      }
      if constexpr (kWithSums && kSumsDk) {
        start_adding_product(dk_, ds_, along_rows(shared_.q[summed_slot_.stage]));
      }
      wait_products<kWithSums ? kSumsDv + kSumsDk : 0>(dq);
      if (whole >= 0) hand_over(dq, kOwnPieces - 1);
    }

    TREEFOLD_DEVICE void hand_over(const Fragment<kPieceRows>& dq, int own_piece) {
      const int piece = group_ * kFirstGroupPieces + own_piece;
      if constexpr (kStaged) {
        if (own_piece == 0) shared_.dq_rings[group_].wait_empty(dq_slot_);
#pragma unroll
        for (int i = 0; i < dq.kSize / 4; ++i) {
          shared_.dq[piece][i * kGroupThreads + threadIdx.x % kGroupThreads] = dq.quad(i);
        }
        unpublished_ = true;
      } else {
        add_to_sums(dq, dq_piece(arguments_, block_.index_of(dq_step_), piece) +
                            warp_ % kGroupWarps * kQuadFloats);
        if (own_piece == kOwnPieces - 1) block_.advance(dq_step_);
      }
    }

    // Apart from `hand_over`, because the fence would hold up the products that follow it.
    TREEFOLD_DEVICE void publish_dq() {
      if (!kStaged || !unpublished_) return;
      fence_shared_writes();
      shared_.dq_rings[group_].full[0].arrive_as_warp();
      dq_slot_.advance();
      unpublished_ = false;
    }

    TREEFOLD_DEVICE void wait_sums() {
      wait_products<0>();
      if constexpr (kSumsDv) pin(dv_, p_);
      if constexpr (kSumsDk) pin(dk_, ds_);
    }

    const BackwardArguments& arguments_;
    Shared& shared_;
    const BlockTask block_;
    const int warp_;
    const int group_;
    const Baton<2> baton_;
    Step step_;
    Step dq_step_;
    const KeyPair keys_;
    int weighed_ = 0;
    bool unpublished_ = false;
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
      shared.task = draw_task(arguments);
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
  Backward<Config>{arguments, maps, shared_memory<typename Backward<Config>::Shared>()}.run();
}

template <class Config>
BackwardKernel backward_kernel() {
  using Block = Backward<Config>;
  static_assert(sizeof(typename Block::Shared) <= kSharedBytes);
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
