// A forest with random inputs on the GPU, and room for attention's results.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "../tune_harness.h"
#include "attention/gpu/passes.h"

namespace treefold::bench {

inline constexpr Heads kHeads{32, 8, HEAD_SIZE, HEAD_SIZE};

struct Batch {
  Forest forest;
  size_t queries = static_cast<size_t>(forest.tokens()) * kHeads.queries;
  size_t keys = static_cast<size_t>(forest.tokens()) * kHeads.keys;
  Array<Element> q{queries * HEAD_SIZE}, k{keys * HEAD_SIZE}, v{k.size()}, out{q.size()};
  Array<Element> d_q{q.size()}, d_k{k.size()}, d_v{k.size()}, d_out{q.size()};
  Array<float> log_sums{queries};

  explicit Batch(const std::vector<RunShape>& runs) : forest(runs) {
    uint64_t seed = 0;
    for (const Array<Element>* input : {&q, &k, &v, &d_out}) {
      fill_normal<<<input->size() / 256 + 1, 256>>>(input->data(), input->size(), ++seed);
    }
  }

  [[nodiscard]] Attention attention() const {
    return {DType::kBFloat16,
            kHeads,
            1 / std::sqrt(float{HEAD_SIZE}),
            0,
            nullptr,
            view(q),
            {view(k), view(v)},
            view(out),
            log_sums.data()};
  }

  [[nodiscard]] Gradients gradients() const {
    return {view(d_out), view(d_q), {view(d_k), view(d_v)}, nullptr};
  }

  [[nodiscard]] Tensor view(const Array<Element>& array) const {
    return {array.data(), static_cast<int64_t>(array.size()) / forest.tokens(), HEAD_SIZE};
  }
};

}  // namespace treefold::bench
