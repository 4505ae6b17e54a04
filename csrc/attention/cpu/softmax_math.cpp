#include "attention/cpu/softmax_math.h"

#include "cpu/vector.h"

namespace treefold::cpu {
namespace {

void cap_logits(const Matrix& logits, float cap) {
  const float inverse = 1 / cap;
  for (int32_t row = 0; row < logits.rows; ++row) {
    float* x = row_of(logits, row);
    for (int32_t column = 0; column < logits.columns; column += kLanes) {
      store(x + column, cap * tanh(load(x + column) * inverse));
    }
  }
}

void advance_softmax(const SoftmaxState& state, const Matrix& tile) {
  const Matrix logits = tile;  // copies, which the stores below cannot alias
  const Matrix out = state.out;
  for (int32_t query = 0; query < logits.columns; query += kLanes) {
    const Vector old_max = load(state.max + query);
    Vector new_max = old_max;
    for (int32_t key = 0; key < logits.rows; ++key) {
      new_max = max(load(row_of(logits, key) + query), new_max);
    }
    Vector sum{};
    for (int32_t key = 0; key < logits.rows; ++key) {
      float* x = row_of(logits, key) + query;
      const Vector weight = exp2(load(x) - new_max);
      store(x, weight);
      sum += weight;
    }
    const Vector shrink = exp2(old_max - new_max);
    for (int32_t row = 0; row < out.rows; ++row) {
      float* x = row_of(out, row) + query;
      store(x, load(x) * shrink);
    }
    store(state.sum + query, load(state.sum + query) * shrink + sum);
    store(state.max + query, new_max);
  }
}

void differentiate_softmax(const Matrix& logits, const Matrix& gradient,
                           const QueryStatistics& statistics, float cap) {
  const int32_t keys = logits.columns;
  const float inverse_cap = cap > 0 ? 1 / cap : 0;
  for (int32_t query = 0; query < logits.rows; ++query) {
    float* x = row_of(logits, query);
    float* dx = row_of(gradient, query);
    const float lse = statistics.lse[query];
    const float delta = statistics.delta[query];
    for (int32_t key = 0; key < keys; key += kLanes) {
      const Vector logit = load(x + key);
      const Vector probability = exp2(logit - lse);
      // Where one key has all the weight, dP and delta differ by nothing but rounding.
      Vector d_logit = probability == 1.0F ? Vector{} : probability * (load(dx + key) - delta);
      if (cap > 0) {
        const Vector t = logit * inverse_cap;
        d_logit *= max(1.0F - t * t, Vector{});  // tanh's slope; 0 at a masked logit, not -inf
      }
      store(x + key, probability);
      store(dx + key, d_logit);
    }
  }
}

}  // namespace

const SoftmaxMath SoftmaxMath::TREEFOLD_INSTRUCTION_SET = {
    .cap = cap_logits,
    .advance = advance_softmax,
    .differentiate = differentiate_softmax,
};

}  // namespace treefold::cpu
