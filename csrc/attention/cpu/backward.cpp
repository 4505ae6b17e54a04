// The backward pass: each key tile walks the query tiles that see it, summing its own dK and dV
// and adding, when its turn comes, to their dQ.
//
// Keys lie along the vectors' lanes, so only K, V and their gradients are transposed, once a task.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "attention/cpu/kernel.h"
#include "attention/cpu/tile.h"
#include "cpu/threads.h"

namespace treefold::cpu {
namespace {

// More keys would load each query less often, but waste more on the diagonal.
constexpr TileShape kTile{.queries = 64, .keys = 128};

// Few enough that Q, dO and dQ stay in the cache from one task to the next.
constexpr int32_t kMaxTaskTiles = 32;

}  // namespace

// What the threads share.
struct BackwardKernel::Pass {
  const BackwardKernel& kernel;
  const Attention& attention;
  const Gradients& gradients;
  TileMath math;

  const Heads heads = attention.heads;
  const int32_t tiles = (kernel.queries_ + kTile.queries - 1) / kTile.queries;

  // One of each for every query head and query tile.
  const int64_t head_tiles = int64_t{heads.queries} * tiles;
  Buffer statistics{2, kTile.queries, head_tiles};  // lse and delta
  Buffer dq{std::min(kTile.queries, kernel.queries_), heads.key_size, head_tiles};
  std::vector<Turnstile> dq_turnstiles = std::vector<Turnstile>(head_tiles);

  // One of each for every key/value head and key tile that has several tasks.
  const int64_t partial_sums = int64_t{heads.keys} * kernel.plan_.partial_sums;
  Buffer partial_dkv_t{heads.key_size + heads.value_size, kTile.keys, partial_sums};
  std::vector<Turnstile> partial_turnstiles = std::vector<Turnstile>(partial_sums);
};

// One thread's working memory.
class BackwardKernel::Worker {
 public:
  explicit Worker(Pass& pass) : pass_(pass) {}

  // Before the tasks: each query's statistics, and its share of the sink's gradient.
  void prepare_queries(int32_t tile, int32_t head) {
    const Queries queries = queries_of(tile, head);
    const Matrix out = load(q_, attention_.out, queries, heads_.value_size);
    const Matrix d_out = load(d_out_, gradients_.out, queries, heads_.value_size);
    for (int32_t query = 0; query < queries.count; ++query) {
      const int64_t index = int64_t{queries.row + query} * heads_.queries + head;
      queries.lse[query] = attention_.lse[index];
      // In double, since most of delta cancels against dP when a query has few keys.
      const float* row = &out.at(query, 0);
      queries.delta[query] =
          static_cast<float>(std::transform_reduce(row, row + out.columns, &d_out.at(query, 0), 0.0,
                                                   std::plus{}, std::multiplies<double>{}));
      if (attention_.sinks == nullptr) continue;
      const float sink = attention_.sinks[head] * kLog2E;
      gradients_.sinks[index] = -std::exp2(sink - queries.lse[query]) * queries.delta[query];
    }
  }

  void run_task(const KeyTask& task, int32_t key_head) {
    const Keys keys = load_keys(task, key_head);
    const int32_t group = heads_.queries / heads_.keys;
    int32_t turn = task.first_turn;
    for (int32_t tile = task.tile_end - 1; tile >= task.tile_begin; --tile) {
      if (tile < kernel_.plan_.turns[turn].tile_begin) ++turn;
      for (int32_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        differentiate(keys, queries_of(tile, head), task.masked(tile),
                      kernel_.plan_.additions[tile] - kernel_.plan_.turns[turn].remaining);
      }
    }
    if (task.parts > 1) sum_parts(task, key_head, keys.dkv_t);
    if (task.part == task.parts - 1) store_keys(keys, key_head);
  }

  // After the tasks.
  void store_queries(int32_t tile, int32_t head) {
    const Queries queries = queries_of(tile, head);
    math_.store(rows_of(gradients_.q, attention_.dtype, queries.row, head), queries.dq);
  }

 private:
  // One head of a query tile.
  struct Queries {
    int32_t row;
    int32_t count;
    int32_t head;
    float* lse;
    float* delta;
    Matrix dq;
    Turnstile& turnstile;
  };

  // One head of a key tile.
  struct Keys {
    int32_t begin;
    int32_t count;
    Matrix k, k_t, v_t;
    Matrix dkv_t;  // dk_t above dv_t
    Matrix dk_t, dv_t;
  };

  void differentiate(const Keys& keys, const Queries& queries, bool masked, int32_t turn) {
    const Matrix q = load(q_, attention_.q, queries, heads_.key_size);
    const Matrix d_out = load(d_out_, gradients_.out, queries, heads_.value_size);
    const Matrix p = p_.matrix(queries.count, keys.count);
    const Matrix ds = ds_.matrix(queries.count, keys.count);

    // S = Q K^T and dP = dO V^T, which become P and dS = P (dP - delta).
    compute_logits(p, q, keys.k_t, attention_, math_);
    if (masked) hide_unseen(p, kernel_.mask_, kernel_.context_ + queries.row, keys.begin);
    math_.multiply(ds, d_out, keys.v_t, 1);
    math_.softmax.differentiate(p, ds, {queries.lse, queries.delta}, attention_.softcap * kLog2E);

    // dV^T += dO^T P, dK^T += Q^T dS and dQ += dS K.
    math_.multiply_add(keys.dv_t, d_out.transposed(), p, 1);
    math_.multiply_add(keys.dk_t, q.transposed(), ds, attention_.scale);
    queries.turnstile.pass(turn,
                           [&] { math_.multiply_add(queries.dq, ds, keys.k, attention_.scale); });
  }

  Queries queries_of(int32_t tile, int32_t head) {
    const int64_t index = int64_t{head} * pass_.tiles + tile;
    const int32_t row = tile * kTile.queries;
    const int32_t count = std::min(kTile.queries, kernel_.queries_ - row);
    const Matrix statistics = pass_.statistics.matrix(2, count, index);
    return {.row = row,
            .count = count,
            .head = head,
            .lse = &statistics.at(0, 0),
            .delta = &statistics.at(1, 0),
            .dq = pass_.dq.matrix(count, heads_.key_size, index),
            .turnstile = pass_.dq_turnstiles[index]};
  }

  Matrix load(Buffer& buffer, const Tensor& tensor, const Queries& queries, int32_t size) const {
    const Matrix matrix = buffer.matrix(queries.count, size);
    math_.load(matrix, rows_of(tensor, attention_.dtype, queries.row, queries.head));
    return matrix;
  }

  Keys load_keys(const KeyTask& task, int32_t head) {
    const int32_t count = task.key_end - task.key_begin;
    const Matrix dkv_t = dkv_t_.matrix(heads_.key_size + heads_.value_size, count);
    const Keys keys{.begin = task.key_begin,
                    .count = count,
                    .k = k_.matrix(count, heads_.key_size),
                    .k_t = k_t_.matrix(heads_.key_size, count),
                    .v_t = v_t_.matrix(heads_.value_size, count),
                    .dkv_t = dkv_t,
                    .dk_t = dkv_t.slice(0, heads_.key_size),
                    .dv_t = dkv_t.slice(heads_.key_size, heads_.value_size)};
    const auto [k_rows, v_rows] =
        key_rows(attention_.kv, attention_.dtype, attention_.dtype, keys.begin, head);
    const Matrix v = k_.matrix(count, heads_.value_size);
    math_.load(v, v_rows);
    copy(keys.v_t, v.transposed());
    math_.load(keys.k, k_rows);
    copy(keys.k_t, keys.k.transposed());
    fill(dkv_t, 0);
    return keys;
  }

  // Leaves the whole sum with the last part.
  void sum_parts(const KeyTask& task, int32_t head, const Matrix& dkv_t) {
    const int64_t index = int64_t{task.partial_sum} * heads_.keys + head;
    const Matrix sum = pass_.partial_dkv_t.matrix(dkv_t.rows, dkv_t.columns, index);
    pass_.partial_turnstiles[index].pass(
        task.part, [&] { task.part < task.parts - 1 ? add(sum, dkv_t) : add(dkv_t, sum); });
  }

  void store_keys(const Keys& keys, int32_t head) {
    const auto store = [&](const Rows& rows, const Matrix& transposed) {
      const Matrix matrix = k_.matrix(keys.count, transposed.rows);
      copy(matrix, transposed.transposed());
      math_.store(rows, matrix);
    };
    const auto [dk_rows, dv_rows] =
        key_rows(gradients_.kv, attention_.dtype, DType::kFloat32, keys.begin, head);
    store(dk_rows, keys.dk_t);
    store(dv_rows, keys.dv_t);
  }

  // One head's rows of keys and of values, from the token `key` on.
  [[nodiscard]] std::array<Rows, 2> key_rows(const KeysValues& kv, DType dtype, DType context_dtype,
                                             int32_t key, int32_t head) const {
    if (key < kernel_.context_) {
      return {rows_of(kv.context_k, context_dtype, key, head),
              rows_of(kv.context_v, context_dtype, key, head)};
    }
    const int32_t row = key - kernel_.context_;
    return {rows_of(kv.k, dtype, row, head), rows_of(kv.v, dtype, row, head)};
  }

  Pass& pass_;
  const BackwardKernel& kernel_ = pass_.kernel;
  const Attention& attention_ = pass_.attention;
  const Gradients& gradients_ = pass_.gradients;
  const TileMath& math_ = pass_.math;
  const Heads heads_ = pass_.heads;

  Buffer q_{kTile.queries, heads_.key_size};
  Buffer d_out_{kTile.queries, heads_.value_size};
  Buffer p_{kTile.queries, kTile.keys};
  Buffer ds_{kTile.queries, kTile.keys};
  Buffer k_{kTile.keys, heads_.key_size};
  Buffer k_t_{heads_.key_size, kTile.keys};
  Buffer v_t_{heads_.value_size, kTile.keys};
  Buffer dkv_t_{heads_.key_size + heads_.value_size, kTile.keys};
};

BackwardKernel::BackwardKernel(const Forest& forest, int32_t window,
                               std::vector<TwoWaySpan> two_way)
    : context_(forest.context()),
      queries_(forest.queries()),
      mask_(forest, window, std::move(two_way)),
      plan_(forest, mask_, kTile, kMaxTaskTiles, /*deterministic=*/true) {}

void BackwardKernel::run(const Attention& attention, const Gradients& gradients,
                         const Processor& processor) const {
  Pass pass{*this, attention, gradients, TileMath(processor.instruction_set)};
  const auto make_worker = [&] { return Worker(pass); };
  const auto for_each_query_tile = [&](void (Worker::*step)(int32_t tile, int32_t head)) {
    parallel_for(pass.head_tiles, processor.threads, make_worker, [&](Worker& worker, int64_t i) {
      (worker.*step)(static_cast<int32_t>(i / pass.heads.queries),
                     static_cast<int32_t>(i % pass.heads.queries));
    });
  };

  for_each_query_tile(&Worker::prepare_queries);

  // Heads go in batches of one a thread: different heads never wait for each other's turns, and a
  // few heads' queries fit in the cache. With fewer heads, tasks follow each other tile by tile.
  const int64_t tasks = std::ssize(plan_.tasks);
  const int64_t batch = std::min(pass.heads.keys, processor.threads);
  parallel_for(tasks * pass.heads.keys, processor.threads, make_worker,
               [&](Worker& worker, int64_t item) {
                 const int64_t first_head = item / (tasks * batch) * batch;
                 const int64_t heads = std::min(batch, pass.heads.keys - first_head);
                 const int64_t in_batch = item - first_head * tasks;
                 worker.run_task(plan_.tasks[in_batch / heads],
                                 static_cast<int32_t>(first_head + in_batch % heads));
               });

  for_each_query_tile(&Worker::store_queries);
}

}  // namespace treefold::cpu
