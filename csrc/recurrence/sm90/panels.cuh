// Panels on Hopper: TMA copies them, and wgmma multiplies them. See gpu/panel.cuh.
#pragma once

#include "gpu/sm90/product.cuh"
#include "recurrence/gpu/staged.cuh"

namespace treefold::delta {

template <class T>
struct HopperPanels : Staged<T> {
  using typename Staged<T>::Operand;
  using typename Staged<T>::Panel;
  using Source = CUtensorMap;
  using Arrival = sm90::Barrier;

  static constexpr int kSharedBytes = sm90::kSharedBytes;

  // TMA stops only at the end of an axis, and a chunk may end anywhere. So rows get two axes with
  // one stride: where the chunk ends, and the kChunk rows before that. A short chunk starts late
  // on the second, and overhangs it.
  static Source describe(const Tensor& tensor, int64_t rows, int heads, int size) {
    return sm90::map_panels(static_cast<T*>(tensor.data) - kChunk * tensor.token_stride, size,
                            {{heads, tensor.head_stride, 1},
                             {kChunk, tensor.token_stride, kChunk},
                             {rows + 1, tensor.token_stride, 1}});
  }

#define TREEFOLD_COORDINATES(place)                                    \
  "l"(&place.source), "r"(place.panel * kPanel), "r"(place.rows.head), \
      "r"(kChunk - (place.rows.end - place.rows.begin)), "r"(place.rows.end)

  static TREEFOLD_DEVICE void init(Arrival& arrival) {
    arrival.init(1);
    sm90::fence_shared_writes();
  }

  template <class Copies>
  static TREEFOLD_DEVICE void load(Arrival& arrival, Copies copies) {
    if (!is_copier()) return;
    sm90::wait_stores_read<0>();
    int bytes = 0;
    copies([&](Panel& panel, const Place<Source>& place) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%5], [%0, {%1, %2, %3, %4}], [%6];" ::TREEFOLD_COORDINATES(place),
          "r"(shared_address(&panel)), "r"(arrival.address())
          : "memory");
      bytes += sizeof(Panel);
    });
    arrival.arrive_expecting(bytes);
  }

  template <int kLaterLoads>
  static TREEFOLD_DEVICE void await(Arrival& arrival, uint32_t parity) {
    arrival.wait(parity);
  }

  template <bool kAdd, class B>
  static TREEFOLD_DEVICE void multiply(Sums& d, Operand& a, B b) {
    if constexpr (kAdd) sm90::pin(d);
    sm90::pin(a);
    sm90::start_steps<T, kPanel, kAdd>(d, sm90::RegisterOperand{a.pairs}, operand(b));
  }

  template <bool kAdd, bool kAlongRows, class B>
  static TREEFOLD_DEVICE void multiply(Sums& d, Factor<Panel, kAlongRows> a, B b) {
    if constexpr (kAdd) sm90::pin(d);
    sm90::start_steps<T, kPanel, kAdd>(d, operand(a), operand(b));
  }

  template <int kLaterProducts = 0, class... Results>
  static TREEFOLD_DEVICE void wait(Results&... results) {
    sm90::wait_products<kLaterProducts>(results...);
  }

  template <bool kTransposed = false, class... Destination>
  static TREEFOLD_DEVICE void write(Panel& panel, const Operand& rows, const Destination&...) {
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      sm90::write_matrices<kTransposed>(shared_address(panel.template of_warp<kTransposed>(column)),
                                        rows.pairs + column / 4);
    }
  }

  static TREEFOLD_DEVICE void publish() {
    sm90::fence_shared_writes();
    __syncthreads();
  }

  static TREEFOLD_DEVICE void send(const Panel& panel, const Place<Source>& place) {
    if (!is_copier()) return;
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "cp.async.bulk.commit_group;" ::TREEFOLD_COORDINATES(place),
        "r"(shared_address(&panel))
        : "memory");
  }

#undef TREEFOLD_COORDINATES

  // Until what was sent has left shared memory. The other threads learn of it at a barrier.
  static TREEFOLD_DEVICE void await_sent() {
    if (is_copier()) sm90::wait_stores_read<0>();
  }

 private:
  static TREEFOLD_DEVICE bool is_copier() { return warp_index() == 0 && sm90::elected(); }

  template <bool kAlongRows>
  static TREEFOLD_DEVICE auto operand(Factor<Panel, kAlongRows> factor) {
    return sm90::SharedOperand<sizeof(Panel), kAlongRows>{shared_address(&factor.panel)};
  }
};

}  // namespace treefold::delta
