// What the families share whose panels are 16-bit copies in shared memory.
#pragma once

#include "gpu/sm80/instructions.cuh"
#include "recurrence/gpu/panel.cuh"

namespace treefold::delta {

template <class T>
struct Staged {
  using Element = T;
  using Operand = gpu::Operand<T, kPanel>;

  // Swizzled as TMA and wgmma expect, which also spares ldmatrix any bank conflict.
  struct alignas(1024) Panel {
    uint4 vectors[kChunk][kPanel / 8];

    TREEFOLD_DEVICE const uint4& at(int row, int vector) const {
      return vectors[row][vector ^ (row % 8)];
    }
    TREEFOLD_DEVICE uint4& at(int row, int vector) { return vectors[row][vector ^ (row % 8)]; }

    // This lane's row of the four 8x8 quarters of a 16x16 block, down first or across first.
    template <bool kAcross>
    TREEFOLD_DEVICE const uint4* quarters(int top, int left) const {
      const int first = lane() / 8 % 2;
      const int second = lane() / 16;
      return &vectors[top + 8 * (kAcross ? second : first) + lane() % 8]
                     [(left / 8 + (kAcross ? first : second)) ^ (lane() % 8)];
    }

    // Those that make the 16 columns from `column` of the warp's rows.
    template <bool kTransposed>
    TREEFOLD_DEVICE const uint4* of_warp(int column) const {
      return kTransposed ? quarters<true>(column, warp_row()) : quarters<false>(warp_row(), column);
    }
  };
  using Buffer = Panel;

  static TREEFOLD_DEVICE Operand round(const Sums& sums) {
    Operand operand;
    operand.round_from(sums);
    return operand;
  }

  template <bool kTransposed = false>
  static TREEFOLD_DEVICE Operand read(const Panel& panel) {
    Operand operand;
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      sm80::read_matrices<kTransposed>(operand.pairs + column / 4,
                                       panel.template of_warp<kTransposed>(column));
    }
    return operand;
  }
};

}  // namespace treefold::delta
