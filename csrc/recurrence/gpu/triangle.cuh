// Inverts I + L for a chunk's strictly lower triangle L, in shared memory.
//
// Neighbouring keys are often nearly equal, and then the powers of L that a series would take grow
// huge and cancel. So each half of the diagonal is inverted by substitution, and then
//
//   | A    |^-1   |  A^-1              |
//   | B  C |    = | -C^-1 B A^-1  C^-1 |
#pragma once

#include "gpu/sm80/instructions.cuh"
#include "recurrence/gpu/panel.cuh"

namespace treefold::delta {

class alignas(16) Triangle {
 public:
  // The diagonal is ignored, and what lies above it must be zero.
  TREEFOLD_DEVICE void write(const Sums& lower) {
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 2)
      pair<Sums>(warp_row(), 0, i) = {lower[i], lower[i + 1]};
  }

  TREEFOLD_DEVICE Sums read() { return read_block<Sums>(warp_row(), 0); }

  // Two warps call this for each triangle, and all of the block's at once.
  template <class Element>
  TREEFOLD_DEVICE void invert() {
    const int warp = threadIdx.x / kWarpThreads % 2;
    __syncthreads();
    invert_half(warp * kHalf);
    __syncthreads();
    const int top = kHalf + warp * kWarpRows;
    const Block corner =
        multiply<Element>(multiply<Element>(read_block<Block>(top, kHalf), kHalf), 0);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Block::kSize; i += 2) pair<Block>(top, 0, i) = {-corner[i], -corner[i + 1]};
    __syncthreads();
  }

 private:
  static constexpr int kHalf = kChunk / 2;
  static_assert(kHalf == kWarpThreads);
  using Block = Fragment<kHalf>;

  // A row a thread. All read the same entries of L, four at a time.
  TREEFOLD_DEVICE void invert_half(int first) {
    float row[kHalf];
#pragma unroll
    for (int column = 0; column < kHalf; ++column) row[column] = column == lane() ? 1 : 0;
#pragma unroll
    for (int pivot = kHalf - 1; pivot > 0; --pivot) {
#pragma unroll
      for (int left = kHalf - 4; left >= 0; left -= 4) {
        if (left >= pivot) continue;
        const float4 four = reinterpret_cast<const float4&>(values_[first + pivot][first + left]);
        const float entries[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 3; i >= 0; --i) {
          if (left + i < pivot) row[left + i] -= row[pivot] * entries[i];
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int left = 0; left < kHalf; left += 4) {
      reinterpret_cast<float4&>(values_[first + lane()][first + left]) = {
          row[left], row[left + 1], row[left + 2], row[left + 3]};
    }
  }

  // `left` times the quarter that starts at row `top` of the first column. tf32 has no fewer bits
  // than a 16-bit result keeps.
  template <class Element>
  TREEFOLD_DEVICE Block multiply(const Block& left, int top) const {
    return sm80::float_product<std::is_same_v<Element, float>>(
        left, [&](int term, int column) { return values_[top + term][column]; });
  }

  template <class Shape>
  TREEFOLD_DEVICE float2& pair(int top, int left, int index) {
    return reinterpret_cast<float2&>(
        values_[top + fragment_row(Shape::half_of(index))][left + Shape::column_of(index)]);
  }

  template <class Shape>
  TREEFOLD_DEVICE Shape read_block(int top, int left) {
    Shape block;
#pragma unroll
    for (int i = 0; i < Shape::kSize; i += 2) {
      const float2 both = pair<Shape>(top, left, i);
      block[i] = both.x;
      block[i + 1] = both.y;
    }
    return block;
  }

  float values_[kChunk][kChunk + 4];  // padded, so that the rows of eight threads differ in bank
};

}  // namespace treefold::delta
