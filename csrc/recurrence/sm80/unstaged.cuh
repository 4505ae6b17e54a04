// Panels that stay in global memory, for what shared memory cannot hold: float32, and wide keys on
// cards before Hopper. Products keep float32's precision, and are far slower. See gpu/panel.cuh.
#pragma once

#include "gpu/sm80/instructions.cuh"
#include "recurrence/gpu/panel.cuh"

namespace treefold::delta {

template <class T>
struct Window {
  T* first;
  int64_t row_stride, column_stride;
  int rows, columns;

  TREEFOLD_DEVICE Window transposed_if(bool transposed) const {
    return transposed ? Window{first, column_stride, row_stride, columns, rows} : *this;
  }
  TREEFOLD_DEVICE float get(int row, int column) const {
    if (row >= rows || column >= columns) return 0;
    return static_cast<float>(first[row * row_stride + column * column_stride]);
  }
  TREEFOLD_DEVICE void set(int row, int column, float value) const {
    if (row < rows && column < columns) {
      first[row * row_stride + column * column_stride] = static_cast<T>(value);
    }
  }
};

// These three are called, not inlined: unrolled at every use, they would take minutes to compile.
template <class T>
__device__ __noinline__ Sums read_window(Window<T> window) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    sums[i] = window.get(warp_row() + fragment_row(Sums::half_of(i)), Sums::column_of(i));
  }
  return sums;
}

template <class T>
__device__ __noinline__ void write_window(Window<T> window, Sums sums) {
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    window.set(warp_row() + fragment_row(Sums::half_of(i)), Sums::column_of(i), sums[i]);
  }
}

// mma.sync wants terms t and t + 4 of eight from a thread. It gets 2t and 2t + 1, which is what a
// fragment holds, on both sides.
template <class T>
__device__ __noinline__ Sums exact_product(Sums a, Window<T> b) {
  Sums d;
  d.clear();
#pragma unroll
  for (int depth = 0; depth < kPanel; depth += 8) {
    const float* const four = a.values + depth / 2;
    const int term = depth + lane() % 4 * 2;
#pragma unroll
    for (int column = 0; column < kPanel; column += 8) {
      const int own = column + lane() / 4;
      sm80::add_split_product(d.values + column / 2, {four[0], four[2], four[1], four[3]},
                              {b.get(term, own), b.get(term + 1, own)});
    }
  }
  return d;
}

template <class T>
struct UnstagedPanels : Synchronous {
  using Element = T;
  using Operand = Sums;

  static constexpr int kSharedBytes = sm80::kSharedBytes;

  struct Panel {
    Window<T> place;

    TREEFOLD_DEVICE Window<T> window() const { return place; }
  };

  struct Buffer {
    mutable float values[kChunk][kPanel + 4];

    TREEFOLD_DEVICE Window<float> window() const {
      return {values[0], kPanel + 4, 1, kChunk, kPanel};
    }
  };

  template <class Copies>
  static TREEFOLD_DEVICE void load(Arrival& /*arrival*/, Copies copies) {
    if (threadIdx.x != 0) return;
    copies([](Panel& panel, const Place<Source>& place) { panel.place = window_of(place); });
  }

  template <int kLaterLoads>
  static TREEFOLD_DEVICE void await(Arrival& /*arrival*/, uint32_t /*parity*/) {
    __syncthreads();
  }

  static TREEFOLD_DEVICE Operand round(const Sums& sums) { return sums; }
  static TREEFOLD_DEVICE float value(const Operand& operand, int index) { return operand[index]; }

  template <bool kTransposed = false, class Any>
  static TREEFOLD_DEVICE Operand read(const Any& panel) {
    return read_window(panel.window().transposed_if(kTransposed));
  }

  template <bool kAdd, class Any, bool kAlongRows>
  static TREEFOLD_DEVICE void multiply(Sums& d, const Operand& a, Factor<Any, kAlongRows> b) {
    const Sums product = exact_product(a, b.panel.window().transposed_if(!kAlongRows));
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) d[i] = kAdd ? d[i] + product[i] : product[i];
  }

  template <bool kAdd, class Any, bool kAlongRows, class B>
  static TREEFOLD_DEVICE void multiply(Sums& d, Factor<Any, kAlongRows> a, B b) {
    multiply<kAdd>(d, read<kAlongRows>(a.panel), b);
  }

  static TREEFOLD_DEVICE void write(Buffer& buffer, const Operand& rows) {
    write_window(buffer.window(), rows);
  }

  template <bool kTransposed = false>
  static TREEFOLD_DEVICE void write(Panel& /*panel*/, const Operand& rows,
                                    const Place<Source>& place) {
    write_window(window_of(place).transposed_if(kTransposed), rows);
  }

  static TREEFOLD_DEVICE void send(const Panel& /*panel*/, const Place<Source>& /*place*/) {}

 private:
  static TREEFOLD_DEVICE Window<T> window_of(const Place<Source>& place) {
    const auto& [tensor, size] = place.source;
    const auto [head, begin, end] = place.rows;
    const int column = place.panel * kPanel;
    return {row_of<T>(tensor, begin, head) + column, tensor.token_stride, 1, end - begin,
            size - column};
  }
};

}  // namespace treefold::delta
