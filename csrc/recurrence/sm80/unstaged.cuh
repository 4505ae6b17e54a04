// Panels that stay in global memory, for what shared memory cannot hold: float32, and the gradients
// of wide keys on cards other than Hopper. Products run in tf32, three for one in float32, and far
// more slowly. See gpu/panel.cuh.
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
  TREEFOLD_DEVICE bool empty() const { return rows <= 0 || columns <= 0; }
  // Not for an empty window. Without a branch, many loads can be in flight.
  TREEFOLD_DEVICE float get(int row, int column) const {
    const T value =
        first[min(row, rows - 1) * row_stride + min(column, columns - 1) * column_stride];
    return row < rows && column < columns ? static_cast<float>(value) : 0;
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
  if (window.empty()) return {};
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

template <bool kExact, class T>
__device__ __noinline__ Sums multiply_window(Sums a, Window<T> b) {
  if (b.empty()) return {};
  return sm80::float_product<kExact>(a, [&](int term, int column) { return b.get(term, column); });
}

template <class T>
struct UnstagedPanels : Synchronous {
  using Element = T;
  using Operand = Sums;

  static constexpr int kSharedBytes = sm80::kSharedBytes;

  struct Panel {
    Window<T> place;

    // Each thread asks for half a row, so that the panel's cache misses overlap.
    TREEFOLD_DEVICE Window<T> window() const {
      const int row = threadIdx.x % kChunk;
      const int column = threadIdx.x % kThreads / kChunk * (kPanel / 2);
      if (row < place.rows && column < place.columns) {
        asm volatile(
            "prefetch.global.L1 [%0];" ::"l"(place.first + row * place.row_stride + column));
      }
      return place;
    }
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

  template <bool kTransposed = false, class Any>
  static TREEFOLD_DEVICE Operand read(const Any& panel) {
    return read_window(panel.window().transposed_if(kTransposed));
  }

  template <bool kAdd, class Any, bool kAlongRows>
  static TREEFOLD_DEVICE void multiply(Sums& d, const Operand& a, Factor<Any, kAlongRows> b) {
    const Sums product =
        multiply_window<std::is_same_v<T, float>>(a, b.panel.window().transposed_if(!kAlongRows));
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
