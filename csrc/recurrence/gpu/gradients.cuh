// dQ, dK, dg and dbeta, from the states and their gradients that the walks have kept.
//
// A block takes one chunk of one key head, and sums over the heads of its group. A query and a key
// both *read*: the state before the chunk, and the errors that the chunk's earlier tokens wrote.
// A query reads into the output, whose gradient is dO, and a key out of its own error, whose
// gradient is dV. So the two warpgroups run the same code, one for each. The keys' one also takes
// what keys write into the state after the chunk.
#pragma once

#include "recurrence/gpu/arguments.cuh"

namespace treefold::delta {

enum Side : uint8_t { kQueries, kKeys, kSides };

// One slice of one head.
template <class P>
struct GradientStage {
  typename P::Panel d_read[kSides];  // dO and dV
  typename P::Panel errors, state[P::kKeyPanels], d_state[P::kKeyPanels];
};

// One head's sums, on their way to the warp that makes dg and dbeta of them.
struct GateSums {
  float2 written[kSides * kWarps][kChunk / 2];  // each warp's part of dbeta, within the chunk
  float read[kSides][kChunk];                   // d decay, as a reader
  float kept[kChunk];                           // dbeta, through the state after the chunk
  float carried[kWarps];                        // the state before, times the gradient after
};

template <class P>
struct GradientShared {
  static constexpr int kStages =
      P::stages(sizeof(GradientStage<P>),
                kSides* P::kKeyPanels * sizeof(typename P::Panel) + sizeof(GateSums), 3);

  typename P::Panel readers[kSides][P::kKeyPanels];  // Q and K; then their gradients
  union {
    GradientStage<P> stages[kStages];
    typename P::Buffer d_products[kSides];  // of Q K^T and K K^T
  };
  GateSums sums;
  typename P::Arrival arrivals[kStages], readers_arrival;
};

// Sums each of a thread's columns over the warp's rows. In each round a lane hands half of them to
// another, until it is left with tokens 2 lane and 2 lane + 1.
template <int kColumns>
TREEFOLD_DEVICE float2 sum_over_rows(const float (&columns)[kColumns]) {
  if constexpr (kColumns == 2) {
    return {columns[0], columns[1]};
  } else {
    const bool upper = (lane() & kColumns) != 0;
    float kept[kColumns / 2];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float low = columns[i];
      const float high = columns[i + kColumns / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kColumns);
    }
    return sum_over_rows(kept);
  }
}

template <class P>
class ChunkGradients {
 public:
  TREEFOLD_DEVICE explicit ChunkGradients(const Arguments<P>& arguments)
      : arguments_(arguments),
        chunk_(arguments.job.chunks[blockIdx.x / arguments.job.rule.key_heads]),
        key_head_(blockIdx.x % arguments.job.rule.key_heads),
        warp_(warp_index()),
        side_(warp_ / kWarps) {}

  TREEFOLD_DEVICE void run() {
    P::load(shared().readers_arrival, [&](auto copy) {
#pragma unroll
      for (int p = 0; p < P::kKeyPanels; ++p) {
        copy(shared().readers[kQueries][p], {arguments_.q, rows(key_head_), p});
        copy(shared().readers[kKeys][p], {arguments_.k, rows(key_head_), p});
      }
    });
    for (int step = 0; step < kStages; ++step) load(step);
    const int first_head = key_head_ * arguments_.group();
    const int last_head = first_head + arguments_.group() - 1;
    Scalars<Element> next;
    next.load(arguments_.scalars_of(first_head), chunk_.begin, chunk_.end);
#pragma unroll
    for (Sums& panel : d_readers_) panel.clear();
    d_products_.clear();
    P::template await<kStages>(shared().readers_arrival, 0);

    for (int head = first_head; head <= last_head; ++head) {
      const Scalars<Element> scalars = next;
      next.load(arguments_.scalars_of(min(head + 1, last_head)), chunk_.begin, chunk_.end);
      add_head(head, scalars);
    }
    PerToken<float> factors = of_side(next.q_factor, next.k_factor);
    if constexpr (std::is_same_v<typename P::Operand, Operand<__half, kPanel>>) {
      add_products_in_range(factors, next.k_factor);
    } else {
      add_products();
    }
    store(factors);
  }

 private:
  using Element = typename P::Element;
  static constexpr int kStages = GradientShared<P>::kStages;

  // What a thread sums over the slices of one head, for each of its two rows.
  struct RowSums {
    float read[2] = {};
    float kept[2] = {};  // on the queries' side: the diagonal of S dS^T
  };

  TREEFOLD_DEVICE void add_head(int head, const Scalars<Element>& scalars) {
    const Weights weights(scalars, arguments_.job.rule);
    const PerToken<float> reading = of_side(weights.query, weights.key);
    const float read_weights[] = {reading.at_row(0), reading.at_row(1)};
    const float write_weights[] = {weights.written.at_row(0), weights.written.at_row(1)};
    RowSums sums;
    Sums d_scores;
    d_scores.clear();
    for (int slice = 0; slice < arguments_.slices(); ++slice, ++step_) {
      if (slice > 0) next_stage();
      P::template await<kStages - 1>(shared().arrivals[step_ % kStages], step_ / kStages % 2);
      const GradientStage<P>& in = shared().stages[step_ % kStages];
      P::template multiply<true>(d_scores, along_columns(in.d_read[side_]),
                                 along_columns(in.errors));
#pragma unroll
      for (int p = 0; p < P::kKeyPanels; ++p) {
        Sums product;
        P::template multiply<false>(product, along_columns(in.d_read[side_]),
                                    along_rows(in.state[p]));
        const auto own = P::read(shared().readers[side_][p]);
        P::wait(product, d_scores);
        absorb(d_readers_[p], product, own, read_weights, sums.read);
        if (side_ == kKeys) {
          P::template multiply<false>(product, along_columns(in.errors), along_rows(in.d_state[p]));
          P::wait(product);
          absorb(d_readers_[p], product, own, write_weights, sums.kept);
        } else {
          P::template multiply<false>(product, along_columns(in.state[p]),
                                      along_columns(in.d_state[p]));
          P::wait(product);
#pragma unroll
          for (int i = 0; i < Sums::kSize; ++i) {
            if (Sums::column_of(i) == row(Sums::half_of(i))) sums.kept[0] += product[i];
          }
        }
      }
    }

    sums.read[0] *= read_weights[0];
    sums.read[1] *= read_weights[1];
    shared().sums.written[warp_][lane()] = add_pairs(d_scores, scalars, sums.read);
    share(sums, weights);
    next_stage();
    if (warp_ == 0) store_gates(head, scalars.beta, weights.carried);
    if (arguments_.slices() == 1) __syncthreads();  // or no barrier would guard the sums
  }

  // d += weight * product, and dots += own . product.
  static TREEFOLD_DEVICE void absorb(Sums& d, const Sums& product, const typename P::Operand& own,
                                     const float (&weights)[2], float (&dots)[2]) {
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      d[i] += weights[Sums::half_of(i)] * product[i];
      dots[Sums::half_of(i)] += own[i] * product[i];
    }
  }

  // The pairs of tokens within the chunk. A pair adds to d decay of its reader what it takes from
  // that of its writer, and all in float32, since under a strong decay the two nearly cancel.
  TREEFOLD_DEVICE float2 add_pairs(const Sums& d_scores, const Scalars<Element>& scalars,
                                   float (&read)[2]) {
    const DeltaRule& rule = arguments_.job.rule;
    Sums products;
    start_key_product<P>(products, shared().readers[side_], shared().readers[kKeys]);
    const PerToken<float> factors = of_side(scalars.q_factor, scalars.k_factor);
    const float correction = rule.correct ? -1 : 0;
    const float sign = side_ == kQueries ? rule.scale : correction;
    const float readers[] = {sign * factors.at_row(0), sign * factors.at_row(1)};
    const Logarithm<Element> decays[] = {scalars.decay.at_row(0), scalars.decay.at_row(1)};
    P::wait(products);
    float written[kOwnColumns] = {};
#pragma unroll
    for (int own = 0; own < kOwnColumns; ++own) {
      const auto decay = scalars.decay.at_column(own);
      const float factor = scalars.k_factor.at_column(own);
      const float beta = scalars.beta.at_column(own);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = index_of(own, half);
        // A query sees its own token, and a key does not.
        const bool seen = Sums::column_of(i) + side_ <= row(half);
        const float weight = power_of_two(decays[half] - decay) * factor * readers[half];
        const float d_product = seen ? d_scores[i] * weight : 0;
        d_products_[i] += d_product * beta;
        written[own] += d_product * products[i];
        read[half] += d_product * products[i] * beta;
      }
    }
    return sum_over_rows(written);
  }

  TREEFOLD_DEVICE void share(const RowSums& sums, const Weights& weights) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float read = quad_sum(sums.read[half]);
      const float kept = quad_sum(sums.kept[half]) * weights.unit.at_row(half);
      if (lane() % 4 != 0) continue;
      shared().sums.read[side_][row(half)] = read;
      if (side_ == kKeys) shared().sums.kept[row(half)] = kept;
    }
    if (side_ == kKeys) return;
    float carried = sums.kept[0];
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      carried += __shfl_xor_sync(kAllLanes, carried, distance);
    }
    if (lane() == 0) shared().sums.carried[warp_] = carried;
  }

  // A token's g decays what it and the later tokens read, and what the earlier ones left.
  TREEFOLD_DEVICE void store_gates(int head, const PerToken<float>& beta, float carried_weight) {
    const GateSums& sums = shared().sums;
    PerToken<float> written = {};
    PerToken<float> d_decay;
    PerToken<float> kept;
    float carried = 0;
#pragma unroll
    for (const float part : sums.carried) carried += part * carried_weight;
#pragma unroll
    for (const auto& of_warp : sums.written) {
      written[0] += of_warp[lane()].x;
      written[1] += of_warp[lane()].y;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane() + i;
      d_decay[i] = sums.read[kQueries][token] + sums.read[kKeys][token] - beta[i] * written[i];
      kept[i] = beta[i] * sums.kept[token];
    }
    const PerToken<float> later = d_decay.sums_beside<true>();
    const PerToken<float> earlier = kept.sums_beside();
    const DeltaGradients& gradients = arguments_.job.gradients;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = chunk_.begin + 2 * lane() + i;
      if (token >= chunk_.end) break;
      const int64_t index = int64_t{token} * arguments_.job.rule.heads + head;
      gradients.g[index] = d_decay[i] + later[i] + earlier[i] + carried;
      gradients.beta[index] = written[i] + sums.kept[2 * lane() + i];
    }
  }

  TREEFOLD_DEVICE void add_products() {
    auto& d_products = shared().d_products;
    auto& readers = shared().readers;
    P::write(d_products[side_], P::round(d_products_));
    P::publish();
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      P::template multiply<true>(d_readers_[p], along_columns(d_products[side_]),
                                 along_rows(readers[kKeys][p]));
    }
    await_readers();
    if (side_ == kQueries) return;
#pragma unroll
    for (int i = 0; i < kSides * P::kKeyPanels; ++i) {
      const int side = i / P::kKeyPanels;
      const int p = i % P::kKeyPanels;
      P::template multiply<true>(d_readers_[p], along_rows(d_products[side]),
                                 along_rows(readers[side][p]));
    }
    await_readers();
  }

  // The products' gradients carry the factors of two vectors. For short or long vectors they would
  // leave fp16's range, so the vectors themselves take a power of two from each factor.
  TREEFOLD_DEVICE void add_products_in_range(PerToken<float>& factors, PerToken<float> k_factors) {
    const auto power_in = [](float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); };
    const float up[] = {power_in(factors.at_row(0)), power_in(factors.at_row(1))};
    const float down[] = {__fdividef(1, up[0]), __fdividef(1, up[1])};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors[i] = __fdividef(factors[i], power_in(factors[i]));
      k_factors[i] = __fdividef(1, power_in(k_factors[i]));
    }
    d_products_.scale_rows(down);
    scale_columns(d_products_, k_factors);
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      Sums vectors = widen<P>(P::read(shared().readers[side_][p]));
      vectors.scale_rows(up);
      P::write(shared().readers[side_][p], P::round(vectors));
      d_readers_[p].scale_rows(down);
    }
    add_products();
#pragma unroll
    for (Sums& panel : d_readers_) panel.scale_rows(up);
  }

  TREEFOLD_DEVICE void await_readers() {
#pragma unroll
    for (Sums& panel : d_readers_) P::wait(panel);
  }

  // So far the norms were constants. Through them, a gradient loses its part along its vector.
  TREEFOLD_DEVICE void store(const PerToken<float>& factors) {
    typename P::Panel* const own = shared().readers[side_];
    if (arguments_.job.rule.normalize) {
      float along[2] = {};
      for_values(own, [&](float value, float d, int half) { along[half] += value * d; });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor = factors.at_row(half);
        along[half] = quad_sum(along[half]) * factor * factor;
      }
      for_values(own, [&](float value, float& d, int half) { d -= value * along[half]; });
    }
    __syncthreads();
    const auto where = [&](int side, int p) {
      return Place<typename P::Source>{side == kKeys ? arguments_.d_k : arguments_.d_q,
                                       rows(key_head_), p};
    };
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p)
      P::write(own[p], P::round(d_readers_[p]), where(side_, p));
    P::publish();
#pragma unroll
    for (int i = 0; i < kSides * P::kKeyPanels; ++i) {
      P::send(shared().readers[i % kSides][i / kSides], where(i % kSides, i / kSides));
    }
    P::await_sent();
  }

  template <class Visit>
  TREEFOLD_DEVICE void for_values(const typename P::Panel* own, Visit visit) {
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      const auto values = P::read(own[p]);
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) {
        visit(values[i], d_readers_[p][i], Sums::half_of(i));
      }
    }
  }

  // Refills the stage of the last step.
  TREEFOLD_DEVICE void next_stage() {
    __syncthreads();
    load(step_ - 1 + kStages);
  }

  TREEFOLD_DEVICE void load(int step) {
    GradientStage<P>& in = shared().stages[step % kStages];
    P::load(shared().arrivals[step % kStages], [&](auto copy) {
      if (step >= arguments_.group() * arguments_.slices()) return;
      const int head = key_head_ * arguments_.group() + step / arguments_.slices();
      const int slice = step % arguments_.slices();
      copy(in.d_read[kQueries], {arguments_.d_out, rows(head), slice});
      copy(in.d_read[kKeys], {arguments_.d_v, rows(head), slice});
      copy(in.errors, {arguments_.errors, rows(head), slice});
      const Rows before = arguments_.rows_of_slot(chunk_.slot_before, head, slice);
      const Rows after = arguments_.rows_of_slot(chunk_.slot_after, head, slice);
#pragma unroll
      for (int p = 0; p < P::kKeyPanels; ++p) {
        copy(in.state[p], {arguments_.states, before, p});
        copy(in.d_state[p], {arguments_.d_states, after, p});
      }
    });
  }

  TREEFOLD_DEVICE PerToken<float> of_side(PerToken<float> queries, PerToken<float> keys) const {
    return {side_ == kKeys ? keys[0] : queries[0], side_ == kKeys ? keys[1] : queries[1]};
  }

  TREEFOLD_DEVICE Rows rows(int head) const { return {head, chunk_.begin, chunk_.end}; }
  static TREEFOLD_DEVICE int row(int half) { return warp_row() + fragment_row(half); }
  static TREEFOLD_DEVICE GradientShared<P>& shared() { return shared_memory<GradientShared<P>>(); }

  const Arguments<P>& arguments_;
  Chunk chunk_;
  int key_head_, warp_, side_;
  int step_ = 0;
  Sums d_readers_[P::kKeyPanels];
  Sums d_products_;
};

template <class P>
__global__ __launch_bounds__(kSides* kThreads,
                             1) void gradients(const __grid_constant__ Arguments<P> arguments) {
  auto& shared = shared_memory<GradientShared<P>>();
  if (threadIdx.x == 0) {
    P::init(shared.readers_arrival);
    for (auto& arrival : shared.arrivals) P::init(arrival);
  }
  __syncthreads();
  ChunkGradients<P>(arguments).run();
}

}  // namespace treefold::delta
