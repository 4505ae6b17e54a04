// The forward pass: each query tile walks its key tiles, keeping a softmax state.
//
// Queries lie along the vectors' lanes. The softmax then never sums across lanes, and only Q and
// the output are transposed, once a walk.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "attention/cpu/kernel.h"
#include "attention/cpu/tile.h"
#include "cpu/threads.h"

namespace treefold::cpu {
namespace {

// More queries would load each key less often, but waste more on the diagonal.
constexpr TileShape kTile{.queries = 128, .keys = 64};
static_assert(kTile.queries % kMaxLanes == 0);

}  // namespace

// One thread's working memory.
class ForwardKernel::Worker {
 public:
  Worker(const ForwardKernel& kernel, const Attention& attention, const TileMath& math)
      : kernel_(kernel), attention_(attention), math_(math) {}

  void attend(const QueryTile& tile, int32_t head) {
    const int32_t context = kernel_.context_;
    const int32_t queries = tile.end - tile.begin;
    const int32_t key_head = head / (heads_.queries / heads_.keys);

    const Matrix q_t = q_t_.matrix(heads_.key_size, queries);
    copy(q_t,
         load(attention_.q, tile.begin - context, head, queries, heads_.key_size).transposed());
    const SoftmaxState state = start_softmax(queries, head);

    KeyWalk walk(tile, kernel_.plan_.ranges.data(), kTile.keys);
    do {
      const int32_t key_begin = walk.key_begin();
      const bool in_context = key_begin < context;
      const int32_t keys = std::min(kTile.keys, (in_context ? context : tile.own.end) - key_begin);
      const int32_t row = in_context ? key_begin : key_begin - context;
      const Tensor& k = in_context ? attention_.kv.context_k : attention_.kv.k;
      const Tensor& v = in_context ? attention_.kv.context_v : attention_.kv.v;

      // S^T = K Q^T
      const Matrix s_t = s_t_.matrix(keys, queries);
      compute_logits(s_t, load(k, row, key_head, keys, heads_.key_size), q_t, attention_, math_);
      if (walk.masked()) hide_unseen(s_t.transposed(), kernel_.mask_, tile.begin, key_begin);

      // O^T += V^T P^T
      math_.softmax.advance(state, s_t);
      const Matrix v_t = load(v, row, key_head, keys, heads_.value_size).transposed();
      math_.multiply_add(state.out, v_t, s_t, 1);
    } while (walk.advance());

    finish_softmax(state, tile.begin - context, head);
  }

 private:
  // The result lasts until the next call.
  Matrix load(const Tensor& tensor, int32_t row, int32_t head, int32_t rows, int32_t size) {
    const Matrix matrix = rows_.matrix(rows, size);
    math_.load(matrix, rows_of(tensor, attention_.dtype, row, head));
    return matrix;
  }

  // A sink is a first key with no value.
  SoftmaxState start_softmax(int32_t queries, int32_t head) {
    constexpr float kLowest = std::numeric_limits<float>::lowest();
    const bool sink = attention_.sinks != nullptr;
    max_.fill(sink ? std::max(attention_.sinks[head] * kLog2E, kLowest) : kLowest);
    sum_.fill(sink ? 1 : 0);
    const Matrix out_t = out_t_.matrix(heads_.value_size, queries);
    fill(out_t, 0);
    return {max_.data(), sum_.data(), out_t};
  }

  void finish_softmax(const SoftmaxState& state, int32_t row, int32_t head) {
    const Matrix sums = state.out.transposed();
    const Matrix out = rows_.matrix(sums.rows, sums.columns);
    for (int32_t query = 0; query < out.rows; ++query) {
      const float sum = state.sum[query];
      for (int32_t column = 0; column < out.columns; ++column) {
        out.at(query, column) = sums.at(query, column) / sum;
      }
      attention_.lse[int64_t{row + query} * heads_.queries + head] =
          state.max[query] + std::log2(sum);
    }
    math_.store(rows_of(attention_.out, attention_.dtype, row, head), out);
  }

  const ForwardKernel& kernel_;
  const Attention& attention_;
  const TileMath& math_;
  const Heads heads_ = attention_.heads;

  Buffer rows_{std::max(kTile.queries, kTile.keys), heads_.key_size};
  Buffer q_t_{heads_.key_size, kTile.queries};
  Buffer s_t_{kTile.keys, kTile.queries};
  Buffer out_t_{heads_.value_size, kTile.queries};
  std::array<float, kTile.queries> max_{};
  std::array<float, kTile.queries> sum_{};
};

ForwardKernel::ForwardKernel(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way)
    : context_(forest.context()),
      mask_(forest, window, std::move(two_way)),
      plan_(forest, mask_, kTile) {}

void ForwardKernel::run(const Attention& attention, const Processor& processor) const {
  const TileMath math(processor.instruction_set);
  // Head by head, so that one head's keys and values stay in the cache.
  const int64_t tiles = std::ssize(plan_.tiles);
  parallel_for(
      tiles * attention.heads.queries, processor.threads,
      [&] { return Worker(*this, attention, math); },
      [&](Worker& worker, int64_t item) {
        worker.attend(plan_.tiles[item % tiles], static_cast<int32_t>(item / tiles));
      });
}

}  // namespace treefold::cpu
