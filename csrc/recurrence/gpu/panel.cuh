// The kernels of this folder are written once, for a warpgroup that works on panels. A family
// supplies the panels, as a struct P with these members:
//
//   Element, Operand       a value in memory; a panel in registers, ready to be multiplied
//   Source, describe       a [rows, heads, size] tensor
//   Panel, Buffer          a panel of a Source, or one that a kernel computed, in shared memory
//   Arrival, load, await   start copies of several panels; wait until they have landed
//   multiply, wait         start d = a b or d += a b; wait for the products
//   round, read            make an Operand of sums, or of a Panel
//   write, publish, send   put an Operand in shared memory; let all see it; copy it to its Place
//   await_sent             wait until what was sent has left shared memory
#pragma once

#include "gpu/fragment.cuh"
#include "recurrence/gpu/kernel.h"

namespace treefold::delta {

using namespace gpu;

inline constexpr int kWarps = 4;  // of a warpgroup
inline constexpr int kThreads = kWarps * kWarpThreads;

using Sums = Fragment<kPanel>;

// The first of the warp's 16 rows of a panel.
TREEFOLD_DEVICE int warp_row() { return threadIdx.x / kWarpThreads % kWarps * kWarpRows; }

// Up to kChunk rows of one head.
struct Rows {
  int head, begin, end;
};

// Where a panel lies. What is past the rows' end or the tensor's size loads as zeros and is not
// stored, so nothing of a neighbouring stretch ever enters a product.
template <class Source>
struct Place {
  const Source& source;
  Rows rows;
  int panel;
};

// A panel as a factor of a product, summed along its columns (as Q and K are in Q K^T) or along
// its rows (as K is in errors^T K).
template <class Panel, bool kAlongRows>
struct Factor {
  const Panel& panel;
};

template <class Panel>
TREEFOLD_DEVICE Factor<Panel, false> along_columns(const Panel& panel) {
  return {panel};
}

template <class Panel>
TREEFOLD_DEVICE Factor<Panel, true> along_rows(const Panel& panel) {
  return {panel};
}

// What the families without TMA share. Their products and stores are over when they return.
struct Synchronous {
  struct Source {
    Tensor tensor;
    int size;
  };
  struct Arrival {};

  static Source describe(const Tensor& tensor, int64_t /*rows*/, int /*heads*/, int size) {
    return {tensor, size};
  }
  static TREEFOLD_DEVICE void init(Arrival& /*arrival*/) {}
  template <int kLaterProducts = 0, class... Results>
  static TREEFOLD_DEVICE void wait(Results&... /*results*/) {}
  static TREEFOLD_DEVICE void publish() { __syncthreads(); }
  static TREEFOLD_DEVICE void await_sent() {}
};

}  // namespace treefold::delta
