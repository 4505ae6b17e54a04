// Panels from Ampere on: cp.async copies them, and mma.sync multiplies them. See gpu/panel.cuh.
#pragma once

#include "recurrence/gpu/staged.cuh"

namespace treefold::delta {

template <class T>
struct AmperePanels : Staged<T>, Synchronous {
  using typename Staged<T>::Operand;
  using typename Staged<T>::Panel;

  static constexpr int kSharedBytes = sm80::kSharedBytes;

  template <class Copies>
  static TREEFOLD_DEVICE void load(Arrival& /*arrival*/, Copies copies) {
    copies([](Panel& panel, const Place<Source>& place) {
      for_own_vectors(place, [&](int row, int vector, T* global, bool exists) {
        sm80::start_copy(&panel.at(row, vector), global, exists);
      });
    });
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <int kLaterLoads>
  static TREEFOLD_DEVICE void await(Arrival& /*arrival*/, uint32_t /*parity*/) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLaterLoads) : "memory");
    __syncthreads();
  }

  template <bool kAdd, bool kAlongRows>
  static TREEFOLD_DEVICE void multiply(Sums& d, const Operand& a, Factor<Panel, kAlongRows> b) {
    if constexpr (!kAdd) d.clear();
#pragma unroll
    for (int depth = 0; depth < kPanel; depth += 16) {
#pragma unroll
      for (int column = 0; column < kPanel; column += 16) {
        uint32_t right[4];
        sm80::read_matrices<kAlongRows>(
            right, kAlongRows ? b.panel.template quarters<false>(depth, column)
                              : b.panel.template quarters<true>(column, depth));
        sm80::multiply_blocks<T>(d, column, a.pairs + depth / 4, right);
      }
    }
  }

  template <bool kAdd, bool kAlongRows, class B>
  static TREEFOLD_DEVICE void multiply(Sums& d, Factor<Panel, kAlongRows> a, B b) {
    multiply<kAdd>(d, Staged<T>::template read<kAlongRows>(a.panel), b);
  }

  template <bool kTransposed = false, class... Destination>
  static TREEFOLD_DEVICE void write(Panel& panel, const Operand& rows,
                                    const Destination&... /*unused*/) {
#pragma unroll
    for (int i = 0; i < kPanel / 4; ++i) {
      uint32_t pair = rows.pairs[i];
      const int top = warp_row() + i % 2 * 8;
      const int left = i / 2 * 8;
      if constexpr (kTransposed) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      }
      uint4& vector =
          panel.at((kTransposed ? left : top) + lane() / 4, (kTransposed ? top : left) / 8);
      reinterpret_cast<uint32_t*>(&vector)[lane() % 4] = pair;
    }
  }

  static TREEFOLD_DEVICE void send(const Panel& panel, const Place<Source>& place) {
    for_own_vectors(place, [&](int row, int vector, T* global, bool exists) {
      if (exists) *reinterpret_cast<uint4*>(global) = panel.at(row, vector);
    });
  }

 private:
  // A thread loads the vectors that it sends, so a load needs no barrier after a send.
  template <class Visit>
  static TREEFOLD_DEVICE void for_own_vectors(const Place<Source>& place, Visit visit) {
    const auto [head, begin, end] = place.rows;
    const int vector = threadIdx.x % 8;
    const int column = place.panel * kPanel + 8 * vector;
    for (int row = threadIdx.x / 8; row < kChunk; row += blockDim.x / 8) {
      visit(row, vector, row_of<T>(place.source.tensor, begin + row, head) + column,
            begin + row < end && column < place.source.size);
    }
  }
};

}  // namespace treefold::delta
