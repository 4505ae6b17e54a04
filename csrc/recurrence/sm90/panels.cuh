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
  // one stride. The chunk starts so late on the first that it ends where that axis does, and the
  // second says where in the tensor that is. A third takes the first one's length off the address
  // again, by wrapping around 2^64. The tensor's own address must stay valid: TMA may touch it.
  static constexpr int32_t kFar = 1 << 30;

  static Source describe(const Tensor& tensor, int64_t rows, int heads, int size) {
    constexpr int64_t kWrap = (int64_t{1} << 34) / sizeof(T);
    const int64_t stride = rows > 1 ? tensor.token_stride : size;
    return sm90::map_panels(tensor.data, size,
                            {{heads, tensor.head_stride, 1},
                             {kFar, stride, kChunk},
                             {rows + 1, stride, 1},
                             {kFar + 1, kWrap - stride % kWrap, 1}});
  }

#define TREEFOLD_COORDINATES(place)                                    \
  "l"(&place.source), "r"(place.panel * kPanel), "r"(place.rows.head), \
      "r"(kFar - (place.rows.end - place.rows.begin)), "r"(place.rows.end), "r"(kFar)

  static TREEFOLD_DEVICE void init(Arrival& arrival) {
    arrival.init(kWarps);
    sm90::fence_shared_writes();
  }

  template <class Copies>
  static TREEFOLD_DEVICE void load(Arrival& arrival, Copies copies) {
    const int warp = warp_index();
    if (warp >= kWarps || !sm90::elected()) return;
    sm90::wait_stores_read<0>();
    int bytes = 0;
    copies([&](Panel& panel, const Place<Source>& place) {
      if (copier_of(panel) != warp) return;
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::TREEFOLD_COORDINATES(place),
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
  static TREEFOLD_DEVICE void write(Panel& panel, const Operand& rows,
                                    const Destination&... /*unused*/) {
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
    if (warp_index() != copier_of(panel) || !sm90::elected()) return;
    uint64_t evict_first;  // leaves L2 to the keys, which several blocks read
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%1, %2, %3, %4, %5}], [%6], %7;\n"
        "cp.async.bulk.commit_group;" ::TREEFOLD_COORDINATES(place),
        "r"(shared_address(&panel)), "l"(evict_first)
        : "memory");
  }

#undef TREEFOLD_COORDINATES

  // Until what was sent has left shared memory.
  static TREEFOLD_DEVICE void await_sent() {
    if (sm90::elected()) sm90::wait_stores_read<0>();
  }

 private:
  // Starting a copy holds a warp up, so the warps share that. Only the one that sent a panel can
  // tell when it may be loaded again.
  static TREEFOLD_DEVICE int copier_of(const Panel& panel) {
    return shared_address(&panel) / sizeof(Panel) % kWarps;
  }

  template <bool kAlongRows>
  static TREEFOLD_DEVICE auto operand(Factor<Panel, kAlongRows> factor) {
    return sm90::SharedOperand<sizeof(Panel), kAlongRows>{shared_address(&factor.panel)};
  }
};

}  // namespace treefold::delta
