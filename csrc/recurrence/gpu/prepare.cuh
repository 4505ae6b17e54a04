// What depends on no state: each chunk's scores, inverse and scalars. See kernel.h.
//
// A block takes one chunk of two heads with the same key head, and so the same two products.
#pragma once

#include <numbers>

#include "recurrence/gpu/arguments.cuh"
#include "recurrence/gpu/triangle.cuh"

namespace treefold::delta {

// Each of a triangle's rows takes a thread, so a block inverts two at a time.
inline constexpr int kHeadsAtOnce = kThreads / kChunk;

// exp(g) is 0 in float32 below this. Raising g to it keeps -inf out of the running sum.
inline constexpr float kLeastG = -110;

template <class P>
struct PrepareShared {
  typename P::Panel q[P::kKeyPanels], k[P::kKeyPanels];  // then the results, on their way out
  Triangle triangles[kHeadsAtOnce];
  float q_factors[kChunk], k_factors[kChunk];
  typename P::Arrival arrival;
};

template <class P>
TREEFOLD_DEVICE void find_factors(const typename P::Panel* panels, bool normalize, float* factors) {
  float squares[2] = {};
#pragma unroll
  for (int p = 0; p < P::kKeyPanels; ++p) {
    const auto rows = P::read(panels[p]);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      squares[Sums::half_of(i)] += rows[i] * rows[i];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = normalize ? rsqrtf(quad_sum(squares[half]) + kNormEpsilon) : 1;
    if (lane() % 4 == 0) factors[warp_row() + fragment_row(half)] = factor;
  }
}

// A head's g and beta, loaded ahead of their use.
struct Gates {
  PerToken<float> g, beta;

  TREEFOLD_DEVICE void load(const DeltaRule& rule, const Chunk& chunk, int head) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = chunk.begin + 2 * lane() + i;
      const int64_t index = int64_t{token} * rule.heads + head;
      g[i] = token < chunk.end ? rule.g[index] : 0;
      beta[i] = token < chunk.end ? rule.beta[index] : 0;
    }
  }
};

template <class P>
TREEFOLD_DEVICE auto make_scalars(const Gates& gates, const PrepareShared<P>& shared) {
  using Log = Logarithm<typename P::Element>;
  Scalars<typename P::Element> scalars;
  PerToken<Log> own;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    own[i] = (gates.g[i] < kLeastG ? kLeastG : gates.g[i]) * std::numbers::log2e_v<Log>;
    scalars.q_factor[i] = shared.q_factors[2 * lane() + i];
    scalars.k_factor[i] = shared.k_factors[2 * lane() + i];
  }
  const PerToken<Log> before = own.sums_beside();
  scalars.decay = {before[0] + own[0], before[1] + own[1]};
  scalars.beta = gates.beta;
  return scalars;
}

// Returns a head's scores, and writes the triangle that is to be inverted.
template <class Element>
TREEFOLD_DEVICE Sums weigh_pairs(const Sums& qk, const Sums& kk, const Scalars<Element>& scalars,
                                 const DeltaRule& rule, Triangle& lower) {
  const PerToken<float> written = {scalars.beta[0] * scalars.k_factor[0],
                                   scalars.beta[1] * scalars.k_factor[1]};
  const Logarithm<Element> decays[] = {scalars.decay.at_row(0), scalars.decay.at_row(1)};
  const float queries[] = {scalars.q_factor.at_row(0) * rule.scale,
                           scalars.q_factor.at_row(1) * rule.scale};
  const float corrects = rule.correct ? 1 : 0;
  const float keys[] = {scalars.k_factor.at_row(0) * corrects,
                        scalars.k_factor.at_row(1) * corrects};
  Sums scores;
  Sums pairs;
#pragma unroll
  for (int own = 0; own < kOwnColumns; ++own) {
    const auto decay = scalars.decay.at_column(own);
    const float factor = written.at_column(own);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = index_of(own, half);
      const bool seen = Sums::column_of(i) <= warp_row() + fragment_row(half);
      const float weight = power_of_two(decays[half] - decay) * factor;
      scores[i] = seen ? qk[i] * queries[half] * weight : 0;
      pairs[i] = seen ? kk[i] * keys[half] * weight : 0;
    }
  }
  lower.write(pairs);
  return scores;
}

constexpr int pairs_in(int heads) { return (heads + kHeadsAtOnce - 1) / kHeadsAtOnce; }

template <class P>
__global__ __launch_bounds__(kThreads,
                             3) void prepare(const __grid_constant__ Arguments<P> arguments) {
  auto& shared = shared_memory<PrepareShared<P>>();
  const DeltaRule& rule = arguments.job.rule;
  const int pairs = pairs_in(arguments.group());
  const Chunk chunk = arguments.job.chunks[blockIdx.x / pairs / rule.key_heads];
  const int key_head = blockIdx.x / pairs % rule.key_heads;
  const int head = key_head * arguments.group() + blockIdx.x % pairs * kHeadsAtOnce;
  const int heads = (key_head + 1) * arguments.group() - head;
  const auto for_heads = [&](auto visit) {
#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      if (h < heads) visit(h);
    }
  };
  const auto place = [&](const typename P::Source& source, int of_head, int panel = 0) {
    return Place<typename P::Source>{source, {of_head, chunk.begin, chunk.end}, panel};
  };

  if (threadIdx.x == 0) P::init(shared.arrival);
  __syncthreads();
  P::load(shared.arrival, [&](auto copy) {
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      copy(shared.q[p], place(arguments.q, key_head, p));
      copy(shared.k[p], place(arguments.k, key_head, p));
    }
  });
  Gates gates[kHeadsAtOnce];
  for_heads([&](int h) { gates[h].load(rule, chunk, head + h); });
  P::template await<0>(shared.arrival, 0);

  Sums qk;
  Sums kk;
  start_key_product<P>(qk, shared.q, shared.k);
  start_key_product<P>(kk, shared.k, shared.k);
  find_factors<P>(shared.q, rule.normalize, shared.q_factors);
  find_factors<P>(shared.k, rule.normalize, shared.k_factors);
  P::wait(qk, kk);
  __syncthreads();

  for_heads([&](int h) {
    const auto scalars = make_scalars(gates[h], shared);
    if (warp_index() == h) scalars.store(arguments.scalars_of(head + h), chunk.begin, chunk.end);
    const Sums scores = weigh_pairs(qk, kk, scalars, rule, shared.triangles[h]);
    P::write(shared.q[h], P::round(scores), place(arguments.scores, head + h));
  });
  shared.triangles[threadIdx.x / kChunk].template invert<typename P::Element>();
  for_heads([&](int h) {
    P::write(shared.k[h], P::round(shared.triangles[h].read()), place(arguments.inverse, head + h));
  });
  P::publish();
  for_heads([&](int h) {
    P::send(shared.q[h], place(arguments.scores, head + h));
    P::send(shared.k[h], place(arguments.inverse, head + h));
  });
  P::await_sent();
}

}  // namespace treefold::delta
