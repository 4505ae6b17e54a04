// The backward pass on Hopper: one block a task, which holds K and V while query tiles stream by.
//
// Two warpgroups take turns on the tensor cores. They compute S and dP transposed, so that P and dS
// feed dV and dK from registers, and leave dS in shared memory, from where each computes half of
// dQ. In a third, one thread loads tiles and two add dQ to its float32 sums.
//
// The sums of wide heads need the registers of a pair of blocks, which share a task in one of two
// ways. By slice, each has half of the columns, and they add up their parts of S and dP. By
// operand, one has K and Q and computes S and dK, the other has V and dO and computes dP and dV,
// and they swap S and dP. Either way, each computes half of dQ's columns.
#pragma once

#include <bit>

#include "attention/gpu/key_task.cuh"
#include "attention/gpu/query_rows.cuh"
#include "attention/sm90/tensor_map.h"
#include "gpu/sm90/pair.cuh"
#include "gpu/sm90/product.cuh"

namespace treefold::sm90 {

struct BackwardMaps {
  CUtensorMap q, d_out;
  KeyValueMaps kv;
};

template <class Config>
struct Backward {
  using T = typename Config::Element;
  static constexpr int kSize = Config::kColumns;
  static constexpr int kRows = Config::kBackward.rows;
  static constexpr int kKeys = Config::kBackward.keys;
  static constexpr int kStages = Config::kBackward.stages;
  static constexpr bool kStaged = Config::kBackward.staged;
  static constexpr bool kBySlice = Config::kSlices == 2;
  static constexpr bool kByOperand = Config::kBackward.by_operand;
  // In float16, dP - delta could overflow where dS does not.
  static constexpr bool kRoundsMail = kByOperand && std::is_same_v<T, __nv_bfloat16>;
  static constexpr int kBlocks = kBySlice || kByOperand ? 2 : 1;
  static constexpr int kOperands = kByOperand ? 1 : 2;
  static constexpr int kPanels = Tile<kKeys, Config::kHeadSize>::kPanels / kBlocks;  // of dQ
  static constexpr int kWidth = kBlocks * kPanels * kPanelColumns;
  static constexpr int kThreads = 3 * kGroupThreads;

  // With 128 keys each warpgroup takes half of them. With 64, one sums dK and the other dV.
  static constexpr bool kSplitsKeys = kKeys == 2 * kGroupRows;

  // dQ is dealt out to the warpgroups in pieces: panels or, where there is only one, halves of it.
  static constexpr int kPieces = kPanels == 1 ? 2 : kPanels;
  static constexpr int kPieceRows = kPanels == 1 ? kRows / 2 : kRows;
  static constexpr int kPieceFloats = kPieceRows * kPanelColumns;

  static constexpr int kFirstGroupPieces = kPieces / 2;

  // One a warp and, by slice, one more for the dP of the first warpgroup.
  static constexpr int kMailboxes = (kBySlice ? 3 : 2) * kGroupWarps;

  struct Shared {
    Tile<kKeys, kSize> held[kOperands];               // K and V, or one of them
    Tile<kRows, kSize> streamed[kOperands][kStages];  // likewise Q and dO
    Tile<kRows, kKeys> ds[2];
    Optional<kByOperand, Tile<kKeys, kSize / 2>> k_for_dq;
    float4 dq[kPieces][kStaged ? kPieceFloats / 4 : 1];
    RowStatistics<kRows> statistics[kStages];
    Barrier keys_full;
    Ring<kStages> query_ring;
    Ring<1> dq_rings[2];
    uint32_t task;
    Optional<kBlocks == 2, Mailbox<kRows>[kMailboxes]> mail;
  };

  const BackwardArguments& arguments;
  const BackwardMaps& maps;
  Shared& shared;

  static TREEFOLD_DEVICE int rank() { return block_rank<kBlocks>(); }
  static TREEFOLD_DEVICE int column() { return kBySlice ? rank() * kSize : 0; }

  // Whether `held[operand]` is K, and `streamed[operand]` Q.
  static TREEFOLD_DEVICE bool makes_scores(int operand) {
    return (kByOperand ? rank() : operand) == 0;
  }

  TREEFOLD_DEVICE void load() const {
    const BlockTask block(arguments, shared.task);
    if (block.steps() == 0) return;
    const CUtensorMap& k = block.in_context() ? maps.kv.context_k : maps.kv.k;
    const CUtensorMap& v = block.in_context() ? maps.kv.context_v : maps.kv.v;
    Barrier& keys = shared.keys_full;
    keys.arrive_expecting(sizeof(shared.held) + (kByOperand ? sizeof(shared.k_for_dq) : 0));
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
      shared.held[i].load(makes_scores(i) ? k : v, block.key_row(), block.key_head, keys, column());
    }
    if constexpr (kByOperand) {
      shared.k_for_dq.load(k, block.key_row(), block.key_head, keys, rank() * kSize / 2);
    }

    const auto* statistics = static_cast<const RowStatistics<kRows>*>(arguments.statistics);
    Slot<kStages> slot;
    for (Step step = block.first_step(); block.has(step); block.advance(step), slot.advance()) {
      const int query = step.tile * arguments.rows.token(kRows);
      const int head = arguments.rows.head(step.bundle, 0);
      Barrier& full = shared.query_ring.wait_empty(slot);
      full.arrive_expecting(sizeof(shared.streamed) / kStages + sizeof(*statistics));
#pragma unroll
      for (int i = 0; i < kOperands; ++i) {
        shared.streamed[i][slot.stage].load(makes_scores(i) ? maps.q : maps.d_out, query, head,
                                            full, column());
      }
      load_bytes(shared.statistics[slot.stage], statistics + block.index_of(step), full);
      // An addition that misses L2 holds up its warp. Straight from registers, it is faster to
      // prefetch only where a miss is likeliest: at the mask's edge.
      if (kBlocks == 1 && (kStaged || block.task.masked(step.tile))) {
        prefetch_bytes(dq_piece(arguments, block.index_of(step), 0),
                       sizeof(float) * kRows * kWidth);
      }
    }
  }

  static TREEFOLD_DEVICE float* dq_piece(const BackwardArguments& arguments, int64_t index,
                                         int piece) {
    return arguments.dq_sums + ((index * kBlocks + rank()) * kPieces + piece) * kPieceFloats;
  }

  TREEFOLD_DEVICE void add_dq(int group) const {
    const BlockTask block(arguments, uniform(shared.task));
    TurnKeeper turns(arguments, block.task, 2 * rank() + group);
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
          warp_(kBySlice ? warp_index() - kGroupWarps : warp),  // each spills the other way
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
          .finish<T, kKeys, kWidth, kSumsDk, kSumsDv>(dk_, dv_, rank() * 2 * kGroupWarps + warp_,
                                                      warp_row(), column());
      if constexpr (kBlocks == 2) shared_.mail[warp_].close(weighed_);
      if constexpr (kBySlice && kSumsDk) dp_mail().close(weighed_);
    }

   private:
    static constexpr bool kComputesScores = kSumsDk || !kByOperand;
    static constexpr bool kComputesDp = kByOperand ? kSumsDv : kSumsDk;
    static constexpr bool kNeedsDs = kSumsDk || kByOperand;
    static constexpr int kOwnPieces = kSumsDk ? kFirstGroupPieces : kPieces - kFirstGroupPieces;

    [[nodiscard]] TREEFOLD_DEVICE int warp_row() const { return warp_ * kWarpRows % kKeys; }
    [[nodiscard]] TREEFOLD_DEVICE auto& dp_mail() const {
      return shared_.mail[2 * kGroupWarps + warp_];
    }

    [[nodiscard]] TREEFOLD_DEVICE const auto& k_for_dq() const {
      if constexpr (kByOperand) {
        return shared_.k_for_dq;
      } else {
        return shared_.held[0];
      }
    }

    // Computes a step's P and dS, and passes the baton on once their products have started.
    template <bool kFirst>
    TREEFOLD_DEVICE void weigh() {
      const int group_row = kSplitsKeys ? group_ * kGroupRows : 0;
      Fragment<kRows> scores;
      Fragment<kRows> dp;
      shared_.query_ring.wait_full(slot_);
      // ptxas reuses no register of a product until all have finished.
      if constexpr (!kFirst) wait_sums();
      const auto start = [&](Fragment<kRows>& product, int operand) {
        start_product<T, kSize>(product, along_columns(shared_.held[operand], group_row),
                                along_columns(shared_.streamed[operand][slot_.stage]));
      };
      if constexpr (kComputesScores) start(scores, 0);
      if constexpr (kComputesDp) start(dp, kOperands - 1);
      baton_.pass();
      if constexpr (!kFirst) {
        shared_.query_ring.release(summed_slot_);
        publish_dq();
      }

      const SoftmaxGradient<T, kRows> gradient{arguments_, shared_.statistics[slot_.stage], keys_,
                                               step_.tile, block_.task.masked(step_.tile)};
      if (kRoundsMail && !gradient.capped()) {
        swap_factors(scores, dp, gradient);
      } else {
        complete(scores, dp, gradient);
        gradient.finish(scores, dp);
      }

      if constexpr (kSumsDv) p_.round_from(scores);
      if constexpr (kNeedsDs) {
        ds_.round_from(dp);
        shared_.ds[weighed_ % 2].store_transposed(ds_, warp_row());
        fence_shared_writes();
      }
      if constexpr (kBlocks == 2) shared_.mail[warp_].release();
      if constexpr (kBySlice && kSumsDk) dp_mail().release();
      ++weighed_;
      summed_slot_ = slot_;
      slot_.advance();
      block_.advance(step_);
    }

    // Gives P and dS with half of the mail, which bounds the pass: each block makes its own factor
    // of dS = P (dP - delta), and gets the other in 16 bits.
    TREEFOLD_DEVICE void swap_factors(Fragment<kRows>& scores, Fragment<kRows>& dp,
                                      const SoftmaxGradient<T, kRows>& gradient) {
      if constexpr (kRoundsMail) {
        Fragment<kRows>& own = kComputesScores ? scores : dp;
        wait_products<0>(own);
        kComputesScores ? gradient.start(scores) : gradient.subtract_delta(dp);
        Operand<T, kRows> factor;
        factor.round_from(own);
        auto letter = std::bit_cast<Fragment<kRows / 2>>(factor);
        shared_.mail[warp_].send(letter, weighed_);
        shared_.mail[warp_].read(letter, weighed_);
        factor = std::bit_cast<Operand<T, kRows>>(letter);
#pragma unroll
        for (int i = 0; i < own.kSize; ++i) {
          dp[i] = own[i] * factor[i];
          if constexpr (kSumsDv) scores[i] = factor[i];
        }
      }
    }

    // Waits for S and dP, this block's and its partner's, and starts on the gradient meanwhile.
    TREEFOLD_DEVICE void complete(Fragment<kRows>& scores, Fragment<kRows>& dp,
                                  const SoftmaxGradient<T, kRows>& gradient) {
      if constexpr (kByOperand) {
        auto& mail = shared_.mail[warp_];
        Fragment<kRows>& own = kComputesScores ? scores : dp;
        wait_products<0>(own);
        mail.send(own, weighed_);
        if constexpr (kComputesDp) mail.read(scores, weighed_);
        gradient.start(scores);
        if constexpr (kComputesScores) mail.read(dp, weighed_);
      } else {
        wait_products<kComputesDp ? 1 : 0>(scores);
        if constexpr (kBySlice) {
          shared_.mail[warp_].send(scores, weighed_);
          if constexpr (kComputesDp) {
            wait_products<0>(dp, scores);
            dp_mail().send(dp, weighed_);
          }
          shared_.mail[warp_].add_to(scores, weighed_);
        }
        gradient.start(scores);
        if constexpr (kComputesDp) wait_products<0>(dp, scores);
        if constexpr (kComputesDp && kBySlice) dp_mail().add_to(dp, weighed_);
      }
    }

    // Starts the last step's share of dK and dV, and computes dQ for the newest dS that the baton
    // shows to be whole: that step's in the second warpgroup, the one before in the first.
    template <bool kWithSums>
    TREEFOLD_DEVICE void sum() {
      const int whole = weighed_ - 2 + group_ + !kWithSums;
      const auto& ds = shared_.ds[whole & 1];
      const auto start_dq = [&](Fragment<kPieceRows>& dq, int own_piece) {
        const int piece = group_ * kFirstGroupPieces + own_piece;
        start_product<T, kKeys>(dq, along_rows(k_for_dq(), kPanels == 1 ? 0 : piece),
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
        start_adding_product(dv_, p_,
                             along_rows(shared_.streamed[kOperands - 1][summed_slot_.stage]));
      }
      if constexpr (kWithSums && kSumsDk) {
        start_adding_product(dk_, ds_, along_rows(shared_.streamed[0][summed_slot_.stage]));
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

  // Draws the task, and readies the barriers.
  TREEFOLD_DEVICE void set_up() const {
    if (threadIdx.x == 0) {
      if (rank() == 0 || arguments.turns == nullptr) shared.task = draw_task(arguments, kBlocks);
      shared.keys_full.init(1);
      shared.query_ring.init(1, 2 * kGroupWarps);
      for (Ring<1>& ring : shared.dq_rings) ring.init(kGroupWarps, 1);
      if constexpr (kBlocks == 2) {
        for (auto& box : shared.mail) box.init();
      }
      fence_shared_writes();
    }
    sync_blocks<kBlocks>();
    if (kBlocks == 2 && arguments.turns != nullptr) {
      if (rank() == 1 && threadIdx.x == 0) shared.task = read_partner(shared.task);
      sync_blocks<kBlocks>();
    }
  }

  TREEFOLD_DEVICE void run() const {
    set_up();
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
      if constexpr (kSplitsKeys && !kByOperand) {
        Group<true, true>(*this, warp - kGroupWarps).run();
      } else if (kByOperand ? rank() == 0 : warp < 2 * kGroupWarps) {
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
        arguments, stream, [&](int64_t tasks) {
          launch<Block::kBlocks>(backward<Config>, tasks * Block::kBlocks, Block::kThreads,
                                 sizeof(typename Block::Shared), stream, arguments, maps);
        });
  };
  return {Block::kRows, Block::kKeys, Block::kWidth, start};
}

}  // namespace treefold::sm90
