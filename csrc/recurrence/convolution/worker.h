// The arithmetic of the convolution, which the CPU and the GPU share. See plan.h for the words.
//
// A worker owns a few neighbouring channels. `Lanes` says which, and gives:
//
//   Element, Real, Raw     x's type; a Pack of the channels' values; the same before widening
//   fetch, widen, put      to read and write them in a row of Elements
//   load, store, add       and in a row of floats
//   sigmoid                of one part of a Real
//
// All code here depends on it, so that no two instruction sets share a function.
#pragma once

#include <cstdint>

#include "recurrence/convolution/plan.h"

#ifdef __CUDACC__
#define TREEFOLD_WORKER_FUNCTION __device__ __forceinline__
#define TREEFOLD_UNROLL _Pragma("unroll")
#else
#define TREEFOLD_WORKER_FUNCTION [[gnu::always_inline]] inline
#define TREEFOLD_UNROLL _Pragma("GCC unroll 8")
#endif

namespace treefold::convolution {

// A part is a float on a GPU, and a vector of them on the CPU.
template <class Part, int kParts>
struct Pack {
  Part parts[kParts];

  TREEFOLD_WORKER_FUNCTION void add(const Pack& other) {
    TREEFOLD_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] += other.parts[i];
  }

  TREEFOLD_WORKER_FUNCTION void add_product(const Pack& a, const Pack& b) {
    TREEFOLD_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] += a.parts[i] * b.parts[i];
  }

  static constexpr int kSize = kParts;
};

// Finds rows, and does the two steps that need no window.
template <class Lanes>
struct Rows {
  using Element = Lanes::Element;
  using Real = Lanes::Real;

  Lanes lanes;
  const Inputs& inputs;
  const Tables& tables;

  template <class Number>
  [[nodiscard]] TREEFOLD_WORKER_FUNCTION Number* at(Number* tensor, int64_t index) const {
    return tensor + index * inputs.channels;
  }

  [[nodiscard]] TREEFOLD_WORKER_FUNCTION float* share(int32_t index) const {
    return at(tables.shares, index);
  }

  [[nodiscard]] TREEFOLD_WORKER_FUNCTION Real read(Row row) const {
    if (row.home == Home::kX) {
      const auto* x = static_cast<const Element*>(inputs.x);
      return Lanes::widen(lanes.fetch(x + row.index * inputs.x_stride));
    }
    if (row.home == Home::kEntering) return lanes.load(at(inputs.entering, row.index));
    return {};
  }

  TREEFOLD_WORKER_FUNCTION void copy_leaving(int64_t index, const Results& results) const {
    lanes.store(at(results.leaving, index), read(tables.leaving[index]));
  }

  TREEFOLD_WORKER_FUNCTION void sum(int64_t index, const Gradients& d) const {
    const auto [total, terms] = tables.sums[index];
    Real value{};
    for (int32_t i = terms.begin; i < terms.end; ++i) {
      const Row term = tables.terms[i];
      value.add(lanes.load(at(term.home == Home::kShares ? tables.shares : d.leaving, term.index)));
    }
    if (total.home == Home::kX) {
      lanes.put(at(static_cast<Element*>(d.x), total.index), value);
    } else {
      lanes.store(at(total.home == Home::kTaps ? d.taps : d.entering, total.index), value);
    }
  }
};

// The taps, and the inputs that they meet. Index b is for the token b places up the path.
// With kMaxWidth taps it serves any width, and else that width alone.
template <class Lanes, int kTaps>
struct Window {
  using Real = Lanes::Real;

  int32_t width;
  Real bias;
  Real taps[kTaps] = {};
  Real x[kTaps] = {};

  TREEFOLD_WORKER_FUNCTION explicit Window(const Rows<Lanes>& rows)
      : width(rows.inputs.width), bias(rows.lanes.load(rows.at(rows.inputs.taps, width))) {
    TREEFOLD_UNROLL
    for (int b = 0; b < kTaps; ++b) {
      if (has(b)) taps[b] = rows.lanes.load(rows.at(rows.inputs.taps, width - 1 - b));
    }
  }

  // Other taps are skipped, for a tap of zero would let NaN through.
  [[nodiscard]] TREEFOLD_WORKER_FUNCTION bool has(int b) const {
    return kTaps < kMaxWidth || b < width;
  }

  TREEFOLD_WORKER_FUNCTION void start(const Rows<Lanes>& rows, const Segment& segment) {
    TREEFOLD_UNROLL
    for (int b = 0; b < kTaps - 1; ++b) x[b] = rows.read(segment.before[b]);
  }

  // Takes the next token, and returns its output before the activation.
  TREEFOLD_WORKER_FUNCTION Real slide(const Real& next) {
    Real z = bias;
    TREEFOLD_UNROLL
    for (int b = kTaps - 1; b >= 0; --b) {
      x[b] = b == 0 ? next : x[b - 1];
      if (has(b)) z.add_product(taps[b], x[b]);
    }
    return z;
  }
};

// Both passes take kBatch tokens at a time, and only at a segment's edge do they check any bounds.
// Their inner loops end with the fetch for the next turn: if they began with it, ptxas would spread
// the loads over the arithmetic, and leave few in flight.
template <class Lanes, int kBatch>
struct Batch {
  Lanes::Raw rows[kBatch] = {};

  TREEFOLD_WORKER_FUNCTION void fetch(const Lanes& lanes, const void* tensor, int64_t stride,
                                      Range tokens) {
    const auto* row = static_cast<const Lanes::Element*>(tensor) + tokens.begin * stride;
    TREEFOLD_UNROLL
    for (int i = 0; i < kBatch; ++i, row += stride) {
      rows[i] = i < tokens.end - tokens.begin ? lanes.fetch(row) : typename Lanes::Raw{};
    }
  }
};

template <class Lanes, int kTaps, int kBatch, bool kSilu>
class Forward {  // NOLINT(*.Padding): a thread has only one
 public:
  TREEFOLD_WORKER_FUNCTION Forward(const Rows<Lanes>& rows, const Results& results)
      : rows_(rows), out_(static_cast<Element*>(results.out)), window_(rows) {}

  TREEFOLD_WORKER_FUNCTION void run(const Span span) {
    for (int32_t index = span.segments.begin; index < span.segments.end; ++index) {
      const Segment& segment = rows_.tables.segments[index];
      const int32_t end = segment.end;
      for (int32_t first = segment.begin; first < end; first += kBatch) {
        fetch({first, end});
        if (first == segment.begin) window_.start(rows_, segment);
        while (first + 2 * kBatch <= end) {
          take_batch(first, kBatch);
          first += kBatch;
          fetch({first, first + kBatch});
        }
        take_batch(first, end - first);
      }
    }
  }

 private:
  using Element = Lanes::Element;
  using Real = Lanes::Real;

  TREEFOLD_WORKER_FUNCTION void fetch(Range tokens) {
    x_.fetch(rows_.lanes, rows_.inputs.x, rows_.inputs.x_stride, tokens);
  }

  TREEFOLD_WORKER_FUNCTION void take_batch(int32_t first, int32_t count) {
    Element* to = rows_.at(out_, first);
    TREEFOLD_UNROLL
    for (int i = 0; i < kBatch; ++i, to += rows_.inputs.channels) {
      if (i < count) rows_.lanes.put(to, activate(window_.slide(Lanes::widen(x_.rows[i]))));
    }
  }

  TREEFOLD_WORKER_FUNCTION static Real activate(Real z) {
    if constexpr (kSilu) {
      TREEFOLD_UNROLL
      for (int i = 0; i < Real::kSize; ++i) z.parts[i] *= Lanes::sigmoid(z.parts[i]);
    }
    return z;
  }

  Rows<Lanes> rows_;
  Element* out_;
  Window<Lanes, kTaps> window_;
  Batch<Lanes, kBatch> x_;
};

// Each token adds to the gradients of the rows in its window. A row's gradient is written when the
// row leaves the window, kLag tokens later.
template <class Lanes, int kTaps, int kBatch, bool kSilu>
class Backward {
 public:
  TREEFOLD_WORKER_FUNCTION Backward(const Rows<Lanes>& rows, const Gradients& gradients)
      : rows_(rows), d_(gradients), window_(rows) {}

  TREEFOLD_WORKER_FUNCTION void run(const Span span) {
    for (int32_t share = span.shares.begin + window_.width + 1; share < span.shares.end; ++share) {
      rows_.lanes.store(rows_.share(share), Real{});
    }
    for (int32_t index = span.segments.begin; index < span.segments.end; ++index) {
      run(rows_.tables.segments[index]);
    }
    const int32_t bias_share = span.shares.begin + window_.width;
    rows_.lanes.store(rows_.share(bias_share), d_bias_);
    TREEFOLD_UNROLL
    for (int b = 0; b < kTaps; ++b) {
      if (window_.has(b)) rows_.lanes.store(rows_.share(bias_share - 1 - b), d_taps_[b]);
    }
  }

 private:
  using Element = Lanes::Element;
  using Real = Lanes::Real;
  static constexpr int kLag = kTaps - 1;

  TREEFOLD_WORKER_FUNCTION void run(const Segment& segment) {
    const Range tokens{segment.begin, segment.end};
    TREEFOLD_UNROLL
    for (int b = 0; b < kTaps; ++b) dx_[b] = {};
    for (int32_t first = tokens.begin; first < tokens.end + kLag; first += kBatch) {
      fetch({first, tokens.end});
      if (first == tokens.begin) window_.start(rows_, segment);
      while (first >= tokens.begin + kLag && first + 2 * kBatch <= tokens.end) {
        take_batch(first, kBatch, [&](int32_t, Element* to) { rows_.lanes.put(to, dx_[kLag]); });
        first += kBatch;
        fetch({first, first + kBatch});
      }
      take_batch(first, tokens.end - first,
                 [&](int32_t token, Element* to) { write_at_edge(segment, tokens, token, to); });
    }
  }

  TREEFOLD_WORKER_FUNCTION void fetch(Range tokens) {
    x_.fetch(rows_.lanes, rows_.inputs.x, rows_.inputs.x_stride, tokens);
    d_out_.fetch(rows_.lanes, d_.out, d_.out_stride, tokens);
  }

  // After `count` tokens the window moves on empty. write(token, row of dx) is for dx_[kLag].
  template <class Write>
  TREEFOLD_WORKER_FUNCTION void take_batch(int32_t first, int32_t count, const Write& write) {
    Element* to = rows_.at(static_cast<Element*>(d_.x), first - kLag);
    TREEFOLD_UNROLL
    for (int i = 0; i < kBatch; ++i, to += rows_.inputs.channels) {
      TREEFOLD_UNROLL
      for (int b = kLag; b >= 0; --b) dx_[b] = b == 0 ? Real{} : dx_[b - 1];
      if (i < count) take(Lanes::widen(x_.rows[i]), Lanes::widen(d_out_.rows[i]));
      write(first + i - kLag, to);
    }
  }

  TREEFOLD_WORKER_FUNCTION void take(const Real& x, Real dz) {
    const Real z = window_.slide(x);
    if constexpr (kSilu) {
      TREEFOLD_UNROLL
      for (int i = 0; i < Real::kSize; ++i) {
        const auto sigmoid = Lanes::sigmoid(z.parts[i]);
        dz.parts[i] *= sigmoid + sigmoid * (z.parts[i] - z.parts[i] * sigmoid);
      }
    }
    d_bias_.add(dz);
    TREEFOLD_UNROLL
    for (int b = 0; b < kTaps; ++b) {
      if (!window_.has(b)) continue;
      d_taps_[b].add_product(dz, window_.x[b]);
      dx_[b].add_product(dz, window_.taps[b]);
    }
  }

  // `token` counts on beyond both ends of the segment.
  TREEFOLD_WORKER_FUNCTION void write_at_edge(const Segment& segment, Range tokens, int32_t token,
                                              Element* to) const {
    if (token >= tokens.end) return;
    int32_t share = kNone;
    if (token < tokens.begin) {
      share = segment.before_shares[tokens.begin - 1 - token];
    } else if (token >= tokens.end - kLag) {
      share = segment.last_shares[tokens.end - 1 - token];
    }
    if (share != kNone) {
      rows_.lanes.add(rows_.share(share), dx_[kLag]);
    } else if (token >= tokens.begin) {
      rows_.lanes.put(to, dx_[kLag]);
    }
  }

  Rows<Lanes> rows_;
  const Gradients& d_;
  Window<Lanes, kTaps> window_;
  Batch<Lanes, kBatch> x_;
  Batch<Lanes, kBatch> d_out_;
  Real dx_[kTaps] = {};
  Real d_taps_[kTaps] = {};
  Real d_bias_{};
};

}  // namespace treefold::convolution
