// A warpgroup's matrix products: 64 rows, started now and awaited later.
#pragma once

#include "gpu/sm90/tile.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace treefold::sm90 {

// A product sums 16 terms a step.
inline constexpr int kStepDepth = 16;

// A tile as an operand, summed along its columns (as Q and K are in Q K^T) or along its rows (as V
// is in P V), which wgmma calls transposed.
template <int kPanelBytes, bool kAlongRows>
struct SharedOperand {
  static constexpr bool kTransposed = kAlongRows;
  uint32_t address;

  // The matrix descriptor: start, bytes between panels, bytes between groups of 8 rows, swizzle.
  TREEFOLD_DEVICE uint64_t step(int index) const {
    const int offset = kAlongRows ? index * kStepDepth * kPanelRowBytes
                                  : index / 4 * kPanelBytes + index % 4 * 2 * kStepDepth;
    const uint32_t low = address / 16 + (offset / 16 + (kAlongRows ? kPanelBytes / 16 << 16 : 0));
    constexpr uint32_t kHigh = 8 * kPanelRowBytes / 16 | 1U << 30;
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kHigh));
    return descriptor;
  }
};

// In a cluster, an address has the block's rank in its high bits, which a descriptor has no room
// for.
TREEFOLD_DEVICE uint32_t address_in_block(const void* pointer) {
  return shared_address(pointer) % (1 << 18);
}

template <int kRows, int kColumns>
TREEFOLD_DEVICE auto along_columns(const Tile<kRows, kColumns>& tile, int first_row = 0) {
  return SharedOperand<kRows * kPanelRowBytes, false>{address_in_block(&tile) +
                                                      first_row * kPanelRowBytes};
}

template <int kRows, int kColumns>
TREEFOLD_DEVICE auto along_rows(const Tile<kRows, kColumns>& tile, int first_panel = 0) {
  return SharedOperand<kRows * kPanelRowBytes, true>{address_in_block(tile.panels[first_panel])};
}

struct RegisterOperand {
  static constexpr bool kTransposed = false;
  const uint32_t* pairs;

  TREEFOLD_DEVICE const uint32_t* step(int index) const { return pairs + 4 * index; }
};

// Keeps the compiler from moving work on these registers across a product's start or end.
template <int kColumns>
TREEFOLD_DEVICE void pin(Fragment<kColumns>& fragment) {
#pragma unroll
  for (int i = 0; i < fragment.kSize; ++i) asm volatile("" : "+f"(fragment[i])::"memory");
}

template <class T, int kColumns>
TREEFOLD_DEVICE void pin(Operand<T, kColumns>& operand) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(operand.pairs[i])::"memory");
}

template <class... Registers>
TREEFOLD_DEVICE void pin(Registers&... registers) {
  (pin(registers), ...);
}

template <class T, int kDepth, bool kAdd, int kColumns, class A, class B>
TREEFOLD_DEVICE void start_steps(Fragment<kColumns>& d, A a, B b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<T, kAdd, A::kTransposed, B::kTransposed>(d, a.step(0), b.step(0));
#pragma unroll
  for (int step = 1; step < kDepth / kStepDepth; ++step) {
    wgmma<T, true, A::kTransposed, B::kTransposed>(d, a.step(step), b.step(step));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// d = a b, summed over kDepth terms.
template <class T, int kDepth, int kColumns, class A, class B>
TREEFOLD_DEVICE void start_product(Fragment<kColumns>& d, A a, B b) {
  start_steps<T, kDepth, false>(d, a, b);
}

// d += a b.
template <class T, int kDepth, int kColumns, class B>
TREEFOLD_DEVICE void start_adding_product(Fragment<kColumns>& d, Operand<T, kDepth>& a, B b) {
  pin(d, a);
  start_steps<T, kDepth, true>(d, RegisterOperand{a.pairs}, b);
}

// Until all but the last kPending products have finished, which must include those of `results`.
template <int kPending, class... Results>
TREEFOLD_DEVICE void wait_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(results...);
}

}  // namespace treefold::sm90
