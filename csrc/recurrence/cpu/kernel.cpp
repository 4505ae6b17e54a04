// A thread takes one slice of one head through the whole forest: stretch by stretch, depth first,
// and within a stretch chunk by chunk. chunk.h has the arithmetic.
#include "recurrence/cpu/kernel.h"

#include <algorithm>
#include <vector>

#include "cpu/threads.h"
#include "recurrence/cpu/chunk.h"

namespace treefold::cpu {
namespace {

constexpr int32_t ceiling(int32_t count, int32_t step) { return (count + step - 1) / step; }

// What all threads know of a pass.
struct Pass {
  const Stretches& stretches;
  const DeltaRule& rule;
  const MatrixMath& math;
  int32_t columns = slice_columns();
  int32_t slices_per_head = ceiling(rule.value_size, columns);
  int64_t slices = int64_t{rule.heads} * slices_per_head;

  // Slices repeat the work on Q and K, so heads are cut only if there are too few to share out.
  // The number of threads has no say, since the cut decides how sums round.
  [[nodiscard]] int32_t slice_columns() const {
    constexpr int32_t kEnoughSlices = 32;
    constexpr int32_t kColumnStep = 32;
    const int32_t wanted = ceiling(rule.value_size, ceiling(kEnoughSlices, rule.heads));
    return ceiling(wanted, kColumnStep) * kColumnStep;
  }

  [[nodiscard]] Slice slice(int64_t index) const {
    const auto first = static_cast<int32_t>(index % slices_per_head) * columns;
    return {static_cast<int32_t>(index / slices_per_head), first,
            std::min(columns, rule.value_size - first)};
  }

  // A slice's part of the state at a fork, or of its gradient: [key size, columns].
  [[nodiscard]] Matrix at_fork(float* forks, int32_t fork, const Slice& slice) const {
    const int64_t head = int64_t{fork} * rule.heads + slice.head;
    float* data = forks + (head * rule.value_size + slice.first_column) * rule.key_size;
    return Matrix{data, slice.columns, rule.key_size, rule.key_size}.transposed();
  }

  void read_fork(const Matrix& to, float* forks, int32_t fork, const Slice& slice) const {
    if (fork == kNone) {
      fill(to, 0);
    } else {
      copy(to, at_fork(forks, fork, slice));
    }
  }
};

class ForwardWorker {
 public:
  explicit ForwardWorker(const Pass& pass) : pass_(pass) {}

  void run(const Slice& slice) {
    const Matrix state = state_.matrix(rule_.key_size, slice.columns);
    for (const Stretch& stretch : pass_.stretches.list()) {
      pass_.read_fork(state, rule_.forks, stretch.from, slice);
      for (int32_t begin = stretch.begin; begin < stretch.end; begin += kChunkTokens) {
        const int32_t end = std::min(begin + kChunkTokens, stretch.end);
        chunk_.load(slice, begin, end, state);
        chunk_.store_output();
        if (end < stretch.end || stretch.to != kNone) chunk_.advance(state);
      }
      if (stretch.to != kNone) copy(pass_.at_fork(rule_.forks, stretch.to, slice), state);
    }
  }

 private:
  const Pass& pass_;
  const DeltaRule& rule_ = pass_.rule;
  Chunk chunk_{rule_, pass_.math, pass_.columns};
  Buffer state_{rule_.key_size, pass_.columns};
};

struct ChunkCounts {
  int32_t all = 0;
  int32_t on_longest_path = 0;
};

ChunkCounts count_chunks(const Stretches& stretches) {
  ChunkCounts counts;
  std::vector<int32_t> on_path;
  for (const Stretch& stretch : stretches.list()) {
    const int32_t own = ceiling(stretch.end - stretch.begin, kChunkTokens);
    on_path.push_back(own + (stretch.parent == kNone ? 0 : on_path[stretch.parent]));
    counts.all += own;
    counts.on_longest_path = std::max(counts.on_longest_path, on_path.back());
  }
  return counts;
}

// Sums the shares of all the slices that use one key head, in the order of the slices.
class ShareSums {
 public:
  ShareSums(const Pass& pass, const DeltaGradients& gradients, int32_t chunks)
      : pass_(pass), gradients_(gradients), turnstiles_(int64_t{chunks} * rule_.key_heads) {}

  // `chunk` numbers the chunks in any way that all slices agree on.
  void add_shares(const Shares& shares, const Slice& slice, int32_t chunk, int32_t begin) {
    const int32_t group = rule_.heads / rule_.key_heads;
    const int32_t key_head = slice.head / group;
    const int32_t turn =
        slice.head % group * pass_.slices_per_head + slice.first_column / pass_.columns;
    const int32_t tokens = shares.q.rows;
    const Matrix d_q = q_.matrix(tokens_, rule_.key_size, key_head).slice(begin, tokens);
    const Matrix d_k = k_.matrix(tokens_, rule_.key_size, key_head).slice(begin, tokens);

    turnstiles_[int64_t{chunk} * rule_.key_heads + key_head].pass(turn, [&] {
      add(d_q, shares.q);
      add(d_k, shares.k);
      const bool first = slice.first_column == 0;
      for (int32_t i = 0; i < tokens; ++i) {
        const int64_t index = int64_t{begin + i} * rule_.heads + slice.head;
        gradients_.g[index] = shares.g[i] + (first ? 0 : gradients_.g[index]);
        gradients_.beta[index] = shares.beta[i] + (first ? 0 : gradients_.beta[index]);
      }
    });
    if (turn + 1 == group * pass_.slices_per_head) {
      pass_.math.store(rows_of(gradients_.q, rule_.dtype, begin, key_head), d_q);
      pass_.math.store(rows_of(gradients_.k, rule_.dtype, begin, key_head), d_k);
    }
  }

 private:
  const Pass& pass_;
  const DeltaRule& rule_ = pass_.rule;
  const DeltaGradients& gradients_;
  int32_t tokens_ = pass_.stretches.tokens();
  Buffer q_{tokens_, rule_.key_size, rule_.key_heads};
  Buffer k_{tokens_, rule_.key_size, rule_.key_heads};
  std::vector<Turnstile> turnstiles_;
};

// Walks down the forest to recompute the state before each chunk, and differentiates each chunk on
// the way back up. It holds the states of one path, however many leaves there are.
class BackwardWorker {
 public:
  BackwardWorker(const Pass& pass, const DeltaGradients& gradients, ShareSums& sums,
                 int32_t longest_path)
      : pass_(pass),
        gradients_(gradients),
        sums_(sums),
        states_(rule_.key_size, pass.columns, longest_path + 1) {
    path_.reserve(longest_path);
  }

  void run(const Slice& slice) {
    slice_ = slice;
    chunks_done_ = 0;
    for (int32_t stretch = 0; stretch < std::ssize(stretches_); ++stretch) {
      climb_to(stretches_[stretch].parent);
      descend(stretch);
    }
    climb_to(kNone);
  }

 private:
  struct Step {
    int32_t stretch;
    int32_t begin;
    int32_t end;
  };

  // The state after the chunks of `path_`.
  Matrix state() { return states_.matrix(rule_.key_size, slice_.columns, std::ssize(path_)); }

  void descend(int32_t index) {
    const Stretch& stretch = stretches_[index];
    pass_.read_fork(state(), rule_.forks, stretch.from, slice_);
    for (int32_t begin = stretch.begin; begin < stretch.end; begin += kChunkTokens) {
      const int32_t end = std::min(begin + kChunkTokens, stretch.end);
      const Matrix before = state();
      path_.push_back({index, begin, end});
      if (end == stretch.end && stretch.to == kNone) return;
      chunk_.load(slice_, begin, end, before);
      chunk_.advance(state());
    }
    copy(pass_.at_fork(rule_.forks, stretch.to, slice_), state());
  }

  // A stretch leaves the path after all of its children, so the gradient at its fork is complete.
  void climb_to(int32_t ancestor) {
    const Matrix d_state = d_state_.matrix(rule_.key_size, slice_.columns);
    while (!path_.empty() && path_.back().stretch != ancestor) {
      const auto [index, begin, end] = path_.back();
      path_.pop_back();
      const Stretch& stretch = stretches_[index];
      if (end == stretch.end) pass_.read_fork(d_state, gradients_.forks, stretch.to, slice_);
      chunk_.load(slice_, begin, end, state());
      sums_.add_shares(chunk_.differentiate(gradients_, d_state), slice_, chunks_done_++, begin);
      if (begin == stretch.begin && stretch.from != kNone) {
        add(pass_.at_fork(gradients_.forks, stretch.from, slice_), d_state);
      }
    }
  }

  const Pass& pass_;
  const DeltaRule& rule_ = pass_.rule;
  std::span<const Stretch> stretches_ = pass_.stretches.list();
  const DeltaGradients& gradients_;
  ShareSums& sums_;

  Chunk chunk_{rule_, pass_.math, pass_.columns};
  Buffer states_;
  Buffer d_state_{rule_.key_size, pass_.columns};
  std::vector<Step> path_;
  Slice slice_{};
  int32_t chunks_done_ = 0;
};

}  // namespace

void delta_forward(const Stretches& stretches, const DeltaRule& rule, const Processor& processor) {
  const Pass pass{stretches, rule, compiled_for<MatrixMath>(processor.instruction_set)};
  parallel_for(
      pass.slices, processor.threads, [&] { return ForwardWorker(pass); },
      [&](ForwardWorker& worker, int64_t index) { worker.run(pass.slice(index)); });
}

void delta_backward(const Stretches& stretches, const DeltaRule& rule,
                    const DeltaGradients& gradients, const Processor& processor) {
  const Pass pass{stretches, rule, compiled_for<MatrixMath>(processor.instruction_set)};
  const ChunkCounts chunks = count_chunks(stretches);
  ShareSums sums(pass, gradients, chunks.all);
  parallel_for(
      pass.slices, processor.threads,
      [&] { return BackwardWorker(pass, gradients, sums, chunks.on_longest_path); },
      [&](BackwardWorker& worker, int64_t index) { worker.run(pass.slice(index)); });
}

}  // namespace treefold::cpu
