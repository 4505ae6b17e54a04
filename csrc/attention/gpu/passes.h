// A forest planned for one of attention's GPU kernels.
#pragma once

#include <cstddef>

#include "attention/gpu/kernel.h"
#include "gpu/pass.h"

namespace treefold::gpu {

// The mask as kernels read it. It depends on no tile shape, so all passes share one.
class MaskTables {
 public:
  MaskTables(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way = {});

  [[nodiscard]] const CompactMask& mask() const { return mask_; }
  [[nodiscard]] size_t table_bytes() const;
  void write_tables(std::byte* tables) const;

 private:
  CompactMask mask_;
  int32_t tokens_, context_;
};

// Where a run finds the uploaded tables and its scratch, and the stream that may use them.
struct Device {
  std::byte* mask;
  std::byte* tables;
  std::byte* scratch;
  Stream stream;
};

class ForwardPass : public Pass {
 public:
  ForwardPass(ForwardKernel kernel, const Forest& forest, const CompactMask& mask, Heads heads);

  void run(const Attention& attention, const Device& device) const;

 private:
  Rows rows_;
  ForwardKernel kernel_;
  bool causal_, windowed_;
  int32_t tile_count_;
  size_t tiles_, ranges_;
};

// Tasks in flight share the Q, dO and dQ of about this many query rows, which must stay in L2.
inline constexpr int32_t kTaskRows = 16384;

class BackwardPass : public Pass {
 public:
  BackwardPass(BackwardKernel kernel, const Forest& forest, const CompactMask& mask, Heads heads,
               bool deterministic, int32_t task_rows = kTaskRows);

  void run(const Attention& attention, const Gradients& gradients, const Device& device) const;

 private:
  Rows rows_;
  BackwardKernel kernel_;
  bool causal_, windowed_, deterministic_;
  int32_t task_count_, tile_count_;
  size_t tasks_, turns_, additions_;
  size_t part_counters_, turns_taken_, counter_bytes_, statistics_, dq_sums_, partial_sums_;
};

}  // namespace treefold::gpu
