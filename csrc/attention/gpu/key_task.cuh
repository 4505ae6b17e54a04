// A block's part in the backward pass: its steps, and what it does with its sums.
#pragma once

#include "attention/gpu/query_rows.cuh"
#include "attention/gpu/softmax_gradient.cuh"
#include "attention/gpu/turns.cuh"

namespace treefold::gpu {

// A query tile and a bundle of heads. A task goes through its tiles from the last one down.
struct Step {
  int32_t tile;
  int32_t bundle;
};

// One thread calls this for its block. With turns a task waits for those with lower numbers, and
// only a counter ensures that they have started.
TREEFOLD_DEVICE uint32_t draw_task(const BackwardArguments& arguments, uint32_t blocks_a_task = 1) {
  return arguments.turns == nullptr ? blockIdx.x / blocks_a_task
                                    : atomicAdd(arguments.next_task, 1);
}

class BlockTask {
 public:
  TREEFOLD_DEVICE BlockTask(const BackwardArguments& arguments, uint32_t number)
      : arguments_(arguments),
        key_head(number / arguments.task_count),
        task(arguments.tasks[number % arguments.task_count]) {}

  [[nodiscard]] TREEFOLD_DEVICE int32_t steps() const {
    return (task.tile_end - task.tile_begin) * arguments_.rows.bundles_per_key_head;
  }

  [[nodiscard]] TREEFOLD_DEVICE Step first_step() const {
    return {task.tile_end - 1, key_head * arguments_.rows.bundles_per_key_head};
  }

  [[nodiscard]] TREEFOLD_DEVICE bool has(Step step) const { return step.tile >= task.tile_begin; }

  TREEFOLD_DEVICE void advance(Step& step) const {
    const int32_t bundles = arguments_.rows.bundles_per_key_head;
    if (++step.bundle == (key_head + 1) * bundles) step = {step.tile - 1, key_head * bundles};
  }

  // Indexes the statistics, the sums of dQ and the turns taken.
  [[nodiscard]] TREEFOLD_DEVICE int32_t index_of(Step step) const {
    return step.bundle * arguments_.tile_count + step.tile;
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

  // Writes the sums that a warp holds for the 16 keys from `warp_row` and the columns from
  // `column`, or leaves them for the key tile's next part. Unless the pass is deterministic, parts
  // go in the order in which they finish.
  template <class T, int kKeys, int kWidth, bool kHasDk, bool kHasDv, int kColumns>
  TREEFOLD_DEVICE void finish(Fragment<kColumns>& dk, Fragment<kColumns>& dv, int warp,
                              int warp_row, int column) const {
    if (task.parts > 1) {
      const int64_t index = int64_t{task.partial_sum} * arguments_.attention.heads.keys + key_head;
      PartCounters& counters = arguments_.part_counters[index * kCountersPerTile + warp];
      int32_t part = task.part;
      if (arguments_.turns == nullptr)
        part = uniform(lane() == 0 ? atomicAdd(&counters.finished, 1) : 0);
      if (part > 0) wait_for_count(&counters.summed, part);
      float* const sums =
          arguments_.partial_sums + (index * 2 * kKeys + warp_row) * kWidth + column * kWarpRows;
      if constexpr (kHasDk) join(dk, sums, part);
      if constexpr (kHasDv) join(dv, sums + kKeys * kWidth, part);
      if (part + 1 < task.parts) {
        fence_counts();
        raise_count(&counters.summed);
        return;
      }
    }
    const Attention& attention = arguments_.attention;
    const KeysValues& kv = arguments_.gradients.kv;
    if constexpr (kHasDk) {
      store<T>(dk, attention.scale, kv.k, kv.context_k, attention.heads.key_size, warp_row, column);
    }
    if constexpr (kHasDv)
      store<T>(dv, 1, kv.v, kv.context_v, attention.heads.value_size, warp_row, column);
  }

 private:
  template <int kColumns>
  TREEFOLD_DEVICE void join(Fragment<kColumns>& sum, float* partial_sum, int32_t part) const {
    float4* const quads = reinterpret_cast<float4*>(partial_sum) + lane();
    if (part > 0) {
#pragma unroll
      for (int i = 0; i < sum.kSize / 4; ++i) {
        if (i == 16) __threadfence_block();  // more loads in flight would spill registers
        sum.add_quad(i, __ldcg(quads + i * kWarpThreads));
      }
    }
    if (part + 1 < task.parts) {
#pragma unroll
      for (int i = 0; i < sum.kSize / 4; ++i) __stcg(quads + i * kWarpThreads, sum.quad(i));
    }
  }

  template <class T, int kColumns>
  TREEFOLD_DEVICE void store(const Fragment<kColumns>& sum, float factor, const Tensor& own,
                             const Tensor& context, int size, int warp_row, int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + fragment_row(half);
      const int columns = task.key_begin + row < task.key_end ? size - column : 0;
      if (in_context()) {
        store_row(sum, half, factor, row_of<float>(context, key_row() + row, key_head) + column,
                  columns);
      } else {
        store_row(sum, half, factor, row_of<T>(own, key_row() + row, key_head) + column, columns);
      }
    }
  }

  const BackwardArguments& arguments_;

 public:
  const int32_t key_head;
  const KeyTask task;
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
