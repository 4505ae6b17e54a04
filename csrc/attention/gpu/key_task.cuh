// A block's part in the backward pass: its steps, its turns, and what it does with dK and dV.
//
// Blocks start in the order of their indices, and only ever wait for lower ones.
#pragma once

#include "attention/gpu/query_rows.cuh"
#include "attention/gpu/softmax_gradient.cuh"

namespace treefold::gpu {

// The whole warp calls these two.
TREEFOLD_DEVICE void wait_for_count(const int32_t* counter, int32_t count) {
  int32_t seen;
  do {
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
  __syncwarp();
}

TREEFOLD_DEVICE void count_one(int32_t* counter) {
  __syncwarp();
  if (lane() == 0) asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// A query tile and a pack of heads. A task goes through its tiles from the last one down.
struct Step {
  int32_t tile;
  int32_t pack;
};

class BlockTask {
 public:
  TREEFOLD_DEVICE explicit BlockTask(const BackwardArguments& arguments)
      : arguments_(arguments),
        key_head(blockIdx.x / arguments.task_count),
        task(arguments.tasks[blockIdx.x % arguments.task_count]) {}

  [[nodiscard]] TREEFOLD_DEVICE int32_t steps() const {
    return (task.tile_end - task.tile_begin) * arguments_.rows.packs_per_key_head;
  }

  [[nodiscard]] TREEFOLD_DEVICE Step first_step() const {
    return {task.tile_end - 1, key_head * arguments_.rows.packs_per_key_head};
  }

  [[nodiscard]] TREEFOLD_DEVICE bool has(Step step) const { return step.tile >= task.tile_begin; }

  TREEFOLD_DEVICE void advance(Step& step) const {
    const int32_t packs = arguments_.rows.packs_per_key_head;
    if (++step.pack == (key_head + 1) * packs) step = {step.tile - 1, key_head * packs};
  }

  // Neither masked nor capped.
  [[nodiscard]] TREEFOLD_DEVICE bool is_plain(Step step) const {
    return arguments_.logits.cap == 0 && !task.masked(step.tile);
  }

  // Indexes the statistics, the sums of dQ and the turns taken.
  [[nodiscard]] TREEFOLD_DEVICE int64_t index_of(Step step) const {
    return int64_t{step.pack} * arguments_.tile_count + step.tile;
  }

  [[nodiscard]] TREEFOLD_DEVICE bool in_context() const {
    return task.key_begin < arguments_.rows.context;
  }

  // The first key's row in its own tensor.
  [[nodiscard]] TREEFOLD_DEVICE int32_t key_row() const {
    return task.key_begin - (in_context() ? 0 : arguments_.rows.context);
  }

  [[nodiscard]] TREEFOLD_DEVICE KeyPair keys_from(int warp_row) const {
    // Nothing sees the keys past the task's own.
    const auto end = [&](int key) { return key < task.key_end ? arguments_.end[key] : 0; };
    const int first = task.key_begin + warp_row + fragment_row(0);
    return {first, {end(first), end(first + 8)}};
  }

  // Adds a warp's sum to those of the key tile's earlier parts. `slice` places its 16 rows within
  // the tile's rows of dK, then of dV.
  template <int kKeys, int kWidth, int kColumns>
  TREEFOLD_DEVICE void join_parts(Fragment<kColumns>& sum, int slice) const {
    float4* const partial = reinterpret_cast<float4*>(arguments_.partial_sums) + lane() +
                            (partial_index() * 2 * kKeys + slice * kWarpRows) * kWidth / 4;
    if (task.part > 0) {
#pragma unroll
      for (int i = 0; i < sum.kSize / 4; ++i) sum.add_quad(i, __ldcg(partial + i * kWarpThreads));
    }
    if (!is_last_part()) {
#pragma unroll
      for (int i = 0; i < sum.kSize / 4; ++i) __stcg(partial + i * kWarpThreads, sum.quad(i));
    }
  }

  // Writes the sums that a warp holds for the 16 keys from `warp_row`, or hands them on.
  template <class T, int kKeys, int kWidth, bool kHasDk, bool kHasDv, int kColumns>
  TREEFOLD_DEVICE void finish(Fragment<kColumns>& dk, Fragment<kColumns>& dv, int warp,
                              int warp_row) const {
    if (task.parts > 1) {
      int32_t* const done = arguments_.parts_done + partial_index() * kCountersPerTile + warp;
      if (task.part > 0) wait_for_count(done, task.part);
      if constexpr (kHasDk) join_parts<kKeys, kWidth>(dk, warp_row / kWarpRows);
      if constexpr (kHasDv) join_parts<kKeys, kWidth>(dv, (kKeys + warp_row) / kWarpRows);
      if (!is_last_part()) return count_one(done);
    }
    const Attention& attention = arguments_.attention;
    const KeysValues& kv = arguments_.gradients.kv;
    if constexpr (kHasDk) {
      store<T>(dk, attention.scale, kv.k, kv.context_k, attention.heads.key_size, warp_row);
    }
    if constexpr (kHasDv) store<T>(dv, 1, kv.v, kv.context_v, attention.heads.value_size, warp_row);
  }

 private:
  [[nodiscard]] TREEFOLD_DEVICE bool is_last_part() const { return task.part + 1 == task.parts; }

  [[nodiscard]] TREEFOLD_DEVICE int64_t partial_index() const {
    return int64_t{task.partial_sum} * arguments_.attention.heads.keys + key_head;
  }

  template <class T, int kColumns>
  TREEFOLD_DEVICE void store(const Fragment<kColumns>& sum, float factor, const Tensor& own,
                             const Tensor& context, int size, int warp_row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + fragment_row(half);
      const int columns = task.key_begin + row < task.key_end ? size : 0;
      if (in_context()) {
        store_row(sum, half, factor, row_of<float>(context, key_row() + row, key_head), columns);
      } else {
        store_row(sum, half, factor, row_of<T>(own, key_row() + row, key_head), columns);
      }
    }
  }

  const BackwardArguments& arguments_;

 public:
  const int32_t key_head;
  const KeyTask task;
};

// In a deterministic pass, makes a warp add to dQ in the plan's order. The whole warp calls it.
class TurnKeeper {
 public:
  TREEFOLD_DEVICE TurnKeeper(const BackwardArguments& arguments, const KeyTask& task, int warp)
      : arguments_(arguments), warp_(warp), turn_(task.first_turn) {}

  [[nodiscard]] TREEFOLD_DEVICE bool active() const { return arguments_.turns != nullptr; }

  // Passes on the turn that it holds first, so that no block waits while it holds one.
  TREEFOLD_DEVICE void take(int32_t tile, int64_t index) {
    if (!active()) return;
    pass();
    if (tile < arguments_.turns[turn_].tile_begin) ++turn_;
    held_ = arguments_.turns_taken + index * kCountersPerTile + warp_;
    wait_for_count(held_, arguments_.turns[turn_].earlier);
  }

  TREEFOLD_DEVICE void pass() {
    if (held_ != nullptr) count_one(held_);
    held_ = nullptr;
  }

 private:
  const BackwardArguments& arguments_;
  int warp_;
  int32_t turn_;
  int32_t* held_ = nullptr;
};

// Adds a warp's transposed block of dQ to the sums, which `dq_offset` lays out.
template <int kRows>
TREEFOLD_DEVICE void add_to_sums(const Fragment<kRows>& dq, float* first_quad) {
#pragma unroll
  for (int i = 0; i < dq.kSize / 4; ++i) {
    float* const sums = first_quad + i * 4 * kQuadFloats + lane() * 4;
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(dq[4 * i]),
                 "f"(dq[4 * i + 1]), "f"(dq[4 * i + 2]), "f"(dq[4 * i + 3])
                 : "memory");
#else
#pragma unroll
    for (int j = 0; j < 4; ++j) atomicAdd(sums + j, dq[4 * i + j]);
#endif
  }
}

}  // namespace treefold::gpu
