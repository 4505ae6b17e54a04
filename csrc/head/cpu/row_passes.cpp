#include "head/cpu/row_passes.h"

#include <cmath>
#include <cstring>

#include "cpu/vector.h"
#include "head/row.h"

namespace treefold::cpu {
namespace {

using head::Chunk;

// A row is summed in blocks, and those in spans, for one long sum would round off a long tail.
constexpr int32_t kBlockVectors = 32;
constexpr int32_t kBlock = kBlockVectors * kLanes;
constexpr int32_t kSpan = 32 * kBlock;
constexpr head::Thread kAlone{.index = 0, .count = 1};

struct Math {
  using Real = Vector;
  static Vector splat(float x) { return cpu::splat(x); }
  static float first_lane(Vector x) { return x[0]; }
  static Vector exp2(Vector x) { return cpu::exp2(x); }
  static Vector tanh(Vector x) { return cpu::tanh(x); }
  static float log2(float x) { return log2f(x); }
};

using State = head::SoftmaxState<Math>;

template <class Format>
Vector read(const typename Format::Element* from, int64_t count) {
  typename Format::Elements elements{};
  std::memcpy(&elements, from, count * sizeof(*from));
  return Format::widen(elements);
}

template <class Format>
void write(typename Format::Element* to, int64_t count, Vector vector) {
  const typename Format::Elements elements = Format::narrow(vector);
  std::memcpy(to, &elements, count * sizeof(*to));
}

State swap_lanes(const State& state, int32_t distance) {
  State swapped;
  for (int32_t lane = 0; lane < kLanes; ++lane) {
    swapped.max[lane] = state.max[lane ^ distance];
    swapped.sum[lane] = state.sum[lane ^ distance];
    swapped.moment[lane] = state.moment[lane ^ distance];
  }
  return swapped;
}

template <class Format, bool kCapped>
void forward_row(const Chunk& chunk, int64_t index, const head::Scores& scores) {
  using Element = Format::Element;
  const head::Row<Math, kCapped> row(chunk, index);
  const Element* logits = static_cast<const Element*>(chunk.logits) + index * chunk.stride;

  Vector values[kBlockVectors];
  const auto read_block = [&](const Element* from) {
    for (int64_t i = 0; i < kBlockVectors; ++i) {
      values[i] = row.value(read<Format>(from + i * kLanes, kLanes));
    }
  };
  State state;
  const int32_t rest = chunk.vocabulary % kBlock;
  const int32_t whole = chunk.vocabulary - rest;
  for (int64_t first = 0; first < whole; first += kSpan) {
    State span;
    for (int64_t column = first; column < whole && column < first + kSpan; column += kBlock) {
      read_block(logits + column);
      row.add(span, values);
    }
    row.merge(state, span);
  }
  if (rest > 0) {
    Element padded[kBlock] = {};
    std::memcpy(padded, logits + whole, rest * sizeof(Element));
    read_block(padded);
    // Only now, since a cap would make -inf finite.
    for (int32_t i = rest; i < kBlock; ++i) values[i / kLanes][i % kLanes] = -INFINITY;
    row.add(state, values);
  }

  for (int32_t distance = 1; distance < kLanes; distance *= 2) {
    row.merge(state, swap_lanes(state, distance));
  }
  row.write_scores(state, scores, kAlone, [&](int64_t id) { return read<Format>(logits + id, 1); });
}

template <class Format, bool kCapped>
void backward_row(const Chunk& chunk, int64_t index, const head::Gradients& gradients) {
  using Element = Format::Element;
  const typename head::Row<Math, kCapped>::Gradient gradient({chunk, index}, gradients.scores);
  const Element* logits = static_cast<const Element*>(chunk.logits) + index * chunk.stride;
  Element* out = static_cast<Element*>(gradients.logits) + index * chunk.stride;

  const int32_t rest = chunk.vocabulary % kLanes;
  const int32_t whole = chunk.vocabulary - rest;
  for (int32_t column = 0; column < whole; column += kLanes) {
    write<Format>(out + column, kLanes, gradient.of(read<Format>(logits + column, kLanes)));
  }
  write<Format>(out + whole, rest, gradient.of(read<Format>(logits + whole, rest)));
  gradient.write_targets(kAlone, [&](int64_t id, Vector x) { write<Format>(out + id, 1, x); });
}

// Calls function<Format, kCapped>().
template <class Function>
void dispatch(const Chunk& chunk, const Function& function) {
  const auto with_cap = [&]<class Format>(Format) {
    if (chunk.cap > 0) return function.template operator()<Format, true>();
    return function.template operator()<Format, false>();
  };
  switch (chunk.dtype) {
    case DType::kFloat32:
      return with_cap(Float32{});
    case DType::kBFloat16:
      return with_cap(BFloat16{});
    case DType::kFloat16:
      return with_cap(Float16{});
  }
}

void forward(const Chunk& chunk, int64_t row, const head::Scores& scores) {
  dispatch(chunk,
           [&]<class Format, bool kCapped> { forward_row<Format, kCapped>(chunk, row, scores); });
}

void backward(const Chunk& chunk, int64_t row, const head::Gradients& gradients) {
  dispatch(chunk, [&]<class Format, bool kCapped> {
    backward_row<Format, kCapped>(chunk, row, gradients);
  });
}

}  // namespace

const RowPasses RowPasses::TREEFOLD_INSTRUCTION_SET = {.forward = cpu::forward,
                                                       .backward = cpu::backward};

}  // namespace treefold::cpu
