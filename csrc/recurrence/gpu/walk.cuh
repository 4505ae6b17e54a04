// Carries a state along a stretch, or its gradient back. See kernel.h for the mathematics, of
// which everything here is the transpose: tokens are columns.
//
// A block takes one walk of one slice of one head. It draws its number from a counter, so whatever
// it waits for is already running, and one launch serves a tree of any depth.
#pragma once

#include "recurrence/gpu/forks.cuh"

namespace treefold::delta {

enum class Purpose : uint8_t {
  kOutput,    // the forward pass
  kStates,    // the same again, to keep the errors and the states
  kGradient,  // reversed; keeps dV and the states' gradients
};

// One chunk's inputs. Results leave through `values`, and states through `q`.
template <class P>
struct WalkStage {
  typename P::Panel k[P::kKeyPanels], q[P::kKeyPanels], values, inverse, scores;
};

template <class P>
struct WalkShared {
  static constexpr int kStages = P::stages(sizeof(WalkStage<P>), 0, 2);

  WalkStage<P> stages[kStages];
  typename P::Arrival arrivals[kStages];
  int number;
};

template <class P, Purpose kPurpose>
class Walker {
 public:
  TREEFOLD_DEVICE Walker(const Arguments<P>& arguments, const Walk& walk, int head, int slice)
      : arguments_(arguments),
        walk_(walk),
        head_(head),
        key_head_(head / arguments.group()),
        slice_(slice),
        steps_((walk.end - walk.begin + kChunk - 1) / kChunk) {}

  TREEFOLD_DEVICE void run() {
    const Forks<P> forks(arguments_, head_, slice_, kReversed);
    if constexpr (kStages > 1) load(0);
    load_scalars(0);
    forks.take(state_, kReversed ? walk_.to : walk_.from, walk_.awaited);
    if (const int slot = slot_before(0); kKeepsStates && slot != kNone) {
      write_state(stage(kStages - 1), slot);
      P::publish();
      send_state(stage(kStages - 1), slot);
    }
    await_state();  // nothing is in flight, but without this ptxas adds waits to the loop
    for (int step = 0; step < steps_; ++step) {
      const Weights weights(scalars_, arguments_.job.rule);
      load_scalars(min(step + 1, steps_ - 1));
      if constexpr (kStages == 1) load(step);
      P::template await<0>(shared().arrivals[step % kStages], step / kStages % 2);
      if constexpr (kReversed) {
        finish(step, step_back(step, weights));
      } else {
        finish(step, step_on(step, weights));
      }
    }
    if constexpr (kReversed) {
      forks.add(state_, walk_.from, walk_.turn);
    } else {
      forks.put(state_, walk_.to);
    }
    P::await_sent();
  }

 private:
  using Operand = typename P::Operand;
  using Where = Place<typename P::Source>;

  static constexpr int kStages = WalkShared<P>::kStages;
  static constexpr bool kReversed = kPurpose == Purpose::kGradient;
  static constexpr bool kKeepsStates = kPurpose != Purpose::kOutput;
  static constexpr bool kReadsQueries = kPurpose != Purpose::kStates;

  // Returns the chunk's output, or its errors.
  TREEFOLD_DEVICE Operand step_on(int step, const Weights& weights) {
    WalkStage<P>& in = stage(step);
    Sums known;
    Sums errors;
    Sums out;
    for_rounded_panels([&]<bool kAdd>(Operand& state, int p) {
      P::template multiply<kAdd>(known, state, along_columns(in.k[p]));
      if constexpr (kReadsQueries) P::template multiply<kAdd>(out, state, along_columns(in.q[p]));
    });
    if constexpr (kStages > 1) load(step + 1);
    state_.scale(weights.carried);
    const Operand values = P::template read<true>(in.values);
    P::wait(known);
    if constexpr (kReadsQueries) P::wait(out);

    scale_columns(known, weights.key);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) known[i] += values[i];
    Operand residuals = P::round(known);
    P::template multiply<false>(errors, residuals, along_columns(in.inverse));
    if constexpr (kReadsQueries) scale_columns(out, weights.query);
    P::wait(errors);

    Operand result = P::round(errors);
    if constexpr (kReadsQueries) P::template multiply<true>(out, result, along_columns(in.scores));
    scale_columns(errors, weights.written);
    Operand written = P::round(errors);
    add_to_state(written, in.k);
    await_state();
    if constexpr (kReadsQueries) {
      P::wait(out);
      result = P::round(out);
    }
    return result;
  }

  // Returns the chunk's dV.
  TREEFOLD_DEVICE Operand step_back(int step, const Weights& weights) {
    WalkStage<P>& in = stage(step);
    Sums through_state;
    Sums d_errors;
    for_rounded_panels([&]<bool kAdd>(Operand& d_state, int p) {
      P::template multiply<kAdd>(through_state, d_state, along_columns(in.k[p]));
    });
    P::template multiply<false>(d_errors, along_rows(in.values), along_rows(in.scores));
    if constexpr (kStages > 1) load(step + 1);
    state_.scale(weights.carried);
    P::wait(through_state, d_errors);

    scale_columns(through_state, weights.written);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) d_errors[i] += through_state[i];
    Operand rounded = P::round(d_errors);
    Sums d_v;
    P::template multiply<false>(d_v, rounded, along_rows(in.inverse));
    Sums asked = widen<P>(P::template read<true>(in.values));
    scale_columns(asked, weights.query);
    Operand queried = P::round(asked);
    P::wait(d_v);

    add_to_state(queried, in.q);
    const Operand result = P::round(d_v);
    scale_columns(d_v, weights.key);
    Operand read = P::round(d_v);
    add_to_state(read, in.k);
    await_state();
    return result;
  }

  template <class Start>
  TREEFOLD_DEVICE void for_rounded_panels(Start start) {
    Operand first = P::round(state_.panels[0]);
    start.template operator()<false>(first, 0);
#pragma unroll
    for (int p = 1; p < P::kKeyPanels; ++p) {
      if (P::kKeyPanels > 2) P::wait();  // a wide state leaves registers for one operand
      Operand next = P::round(state_.panels[p]);
      start.template operator()<true>(next, p);
    }
  }

  TREEFOLD_DEVICE void add_to_state(Operand& rows, const typename P::Panel* keys) {
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      P::template multiply<true>(state_.panels[p], rows, along_rows(keys[p]));
    }
  }

  TREEFOLD_DEVICE void await_state() {
#pragma unroll
    for (Sums& panel : state_.panels) P::wait(panel);
  }

  TREEFOLD_DEVICE void finish(int step, const Operand& result) {
    const auto& forward = kKeepsStates ? arguments_.errors : arguments_.out;
    const Where where = {kReversed ? arguments_.d_v : forward, rows(step, head_), slice_};
    const int slot = slot_before(step + 1);
    const bool keeps = kKeepsStates && slot != kNone;
    if constexpr (kReversed) __syncthreads();  // all have read q
    P::template write<true>(stage(step).values, result, where);
    if (keeps) write_state(stage(step), slot);
    P::publish();
    P::send(stage(step).values, where);
    if (keeps) send_state(stage(step), slot);
  }

  // The slot that this walk fills before a step, or after its last one. A slot at a fork is filled
  // from the side that has one walk, which is the parent's.
  TREEFOLD_DEVICE int slot_before(int step) const {
    const int chunks_before = kReversed ? steps_ - step : step;
    if (chunks_before == 0) return kReversed ? kNone : walk_.entry_slot;
    if (chunks_before == steps_ && walk_.to == kNone) return kNone;
    return walk_.first_slot + chunks_before - 1;
  }

  TREEFOLD_DEVICE Where place_of_slot(int slot, int p) const {
    return {kReversed ? arguments_.d_states : arguments_.states,
            arguments_.rows_of_slot(slot, head_, slice_), p};
  }

  TREEFOLD_DEVICE void write_state(WalkStage<P>& via, int slot) {
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) {
      P::write(via.q[p], P::round(state_.panels[p]), place_of_slot(slot, p));
    }
  }

  TREEFOLD_DEVICE void send_state(WalkStage<P>& via, int slot) {
#pragma unroll
    for (int p = 0; p < P::kKeyPanels; ++p) P::send(via.q[p], place_of_slot(slot, p));
  }

  TREEFOLD_DEVICE void load(int step) {
    P::load(shared().arrivals[step % kStages], [&](auto copy) {
      if (step >= steps_) return;
      WalkStage<P>& in = stage(step);
#pragma unroll
      for (int p = 0; p < P::kKeyPanels; ++p) {
        copy(in.k[p], {arguments_.k, rows(step, key_head_), p});
        if (kReadsQueries) copy(in.q[p], {arguments_.q, rows(step, key_head_), p});
      }
      copy(in.values, {kReversed ? arguments_.d_out : arguments_.v, rows(step, head_), slice_});
      copy(in.inverse, {arguments_.inverse, rows(step, head_), 0});
      if (kReadsQueries) copy(in.scores, {arguments_.scores, rows(step, head_), 0});
    });
  }

  TREEFOLD_DEVICE void load_scalars(int step) {
    const auto [head, begin, end] = rows(step, head_);
    scalars_.load(arguments_.scalars_of(head), begin, end);
  }

  TREEFOLD_DEVICE Rows rows(int step, int head) const {
    const int begin = walk_.begin + kChunk * (kReversed ? steps_ - 1 - step : step);
    return {head, begin, min(begin + kChunk, walk_.end)};
  }

  static TREEFOLD_DEVICE WalkShared<P>& shared() { return shared_memory<WalkShared<P>>(); }
  static TREEFOLD_DEVICE WalkStage<P>& stage(int step) { return shared().stages[step % kStages]; }

  const Arguments<P>& arguments_;
  Walk walk_;
  int head_, key_head_, slice_, steps_;
  State<P> state_;
  Scalars<typename P::Element> scalars_;
};

template <class P, bool kBackward>
__global__ __launch_bounds__(kThreads,
                             2) void walk(const __grid_constant__ Arguments<P> arguments) {
  auto& shared = shared_memory<WalkShared<P>>();
  if (threadIdx.x == 0) {
    shared.number = atomicAdd(arguments.job.next_walk, 1);
    for (auto& arrival : shared.arrivals) P::init(arrival);
  }
  __syncthreads();
  const int number = uniform(shared.number);
  const int slice = number % arguments.slices();
  const int head = number / arguments.slices() % arguments.job.rule.heads;
  const Walk walk = arguments.job.walks[number / arguments.slices() / arguments.job.rule.heads];
  if constexpr (!kBackward) {
    Walker<P, Purpose::kOutput>(arguments, walk, head, slice).run();
  } else if (uniform(walk.reversed)) {
    Walker<P, Purpose::kGradient>(arguments, walk, head, slice).run();
  } else {
    Walker<P, Purpose::kStates>(arguments, walk, head, slice).run();
  }
}

}  // namespace treefold::delta
