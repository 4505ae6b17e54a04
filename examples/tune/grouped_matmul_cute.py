"""The best candidate for grouped_matmul.py. A coding model wrote it. It needs a Hopper GPU.

treefold tune check examples/tune/grouped_matmul.py examples/tune/grouped_matmul_cute.py \\
    --no-compile
"""

import ctypes

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
// y = x weight[e]^T for the rows of each expert e, on Hopper, in CuTe.
//
// The weights are wgmma's A and the tokens its B, because B's width can follow a group's size in
// steps of 32 where A's height is always 64: uneven groups cost almost no padding. A cluster of two
// blocks takes up to 256 tokens, which it loads once, and 128 features a block. Clusters draw tiles
// from a counter, since tiles differ in cost.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // else a width of 160 is five of 32
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/numeric_conversion.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/tensor.hpp>

using namespace cute;
using Element = bfloat16_t;
using Full = cutlass::arch::ClusterTransactionBarrier;
using Empty = cutlass::arch::ClusterBarrier;

constexpr int kFeatures = 128, kTokens = 256, kDepth = 128 / sizeof(Element), kStages = 4;
constexpr int kStep = 32, kStagedTokens = 128;
constexpr int kMaxExperts = 256, kMaxRows = 1 << 23;  // chunks are counted in 16 bits

template <int kRows>
using TileLayout =
    decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<kRows>, Int<kDepth>>{}));

struct Problem {
  TmaDescriptor weight, x;
  const int* offsets;
  Element* y;
  unsigned* drawn;  // zero before and after a launch
  int experts, n, k;
};

struct alignas(16) Work {
  int expert, feature, token, tokens;  // no tokens: the end
};

struct Shared {
  alignas(1024) Element weight[kStages][kFeatures * kDepth];
  Element x[kStages][kTokens * kDepth];
  uint128_t staged[2][kStagedTokens][8];
  Full full[kStages], next_full;
  Empty empty[kStages], next_wanted;
  Work next;
  int offsets[kMaxExperts + 1];
  ushort2 chunks_before[kMaxExperts + 1];  // of small experts, and of large ones
};

struct Slot {
  int stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

struct Block {
  const Problem& problem;
  Shared& shared;
  const int rank = block_rank_in_cluster();
  const int columns = problem.n / (2 * kFeatures);

  __device__ int chunks_of(int tokens) const { return ceil_div(tokens, +kTokens); }

  // An expert's tokens are cut into chunks of nearly equal size. An expert of one chunk waits for
  // DRAM and a larger one for the tensor cores, so the two kinds are dealt out evenly mixed.
  __device__ Work tile_at(int index) const {
    const ushort2 all = shared.chunks_before[problem.experts];
    const int total = all.x + all.y, place = index / columns;
    if (place >= total) return {};
    const int small_before = place * all.x / total;
    const bool small = (place + 1) * all.x / total > small_before;
    const int chunk = small ? small_before : place - small_before;
    const auto before = [&](int expert) -> int {
      return small ? shared.chunks_before[expert].x : shared.chunks_before[expert].y;
    };
    int expert = 0;
    for (int step = kMaxExperts / 2; step > 0; step /= 2) {
      if (expert + step < problem.experts && before(expert + step) <= chunk) expert += step;
    }
    const int begin = shared.offsets[expert], end = shared.offsets[expert + 1];
    const int chunks = chunks_of(end - begin), own = chunk - before(expert);
    const int steps = ceil_div(end - begin, +kStep);
    const int first = begin + steps * own / chunks * kStep;
    const int last = ::min(begin + steps * (own + 1) / chunks * kStep, end);
    return {expert, index % columns * 2 * kFeatures, first, last - first};
  }

  __device__ void count_chunks() const {
    const int lane = threadIdx.x % 32;
    for (int expert = lane; expert <= problem.experts; expert += 32)
      shared.offsets[expert] = problem.offsets[expert];
    __syncwarp();
    unsigned total = 0;  // both counts, as its halves
    for (int expert = lane; expert - lane <= problem.experts; expert += 32) {
      const int tokens =
          expert < problem.experts ? shared.offsets[expert + 1] - shared.offsets[expert] : 0;
      const unsigned own = chunks_of(tokens) << (tokens <= kTokens ? 0 : 16);
      unsigned upto = own;
      for (int lanes = 1; lanes < 32; lanes *= 2) {
        const unsigned below = __shfl_up_sync(~0u, upto, lanes);
        if (lane >= lanes) upto += below;
      }
      const unsigned before = total + upto - own;
      if (expert <= problem.experts)
        shared.chunks_before[expert] = make_ushort2(before, before >> 16);
      total += __shfl_sync(~0u, upto, 31);
    }
  }

  // One thread of the cluster draws each tile and hands it to both blocks.
  __device__ void schedule() const {
    const ushort2 all = shared.chunks_before[problem.experts];
    const int tiles = (all.x + all.y) * columns;
    for (int index = blockIdx.x / 2, turn = 0;; ++turn) {
      const Work tile = tile_at(index);
      for (int block = 0; block < 2; ++block) {
        shared.next_full.arrive_and_expect_tx(sizeof(Work), block);
        int field = 0;
        for (int value : {tile.expert, tile.feature + block * kFeatures, tile.token, tile.tokens}) {
          store_shared_remote(value, cast_smem_ptr_to_uint(&shared.next) + 4 * field++,
                              cast_smem_ptr_to_uint(&shared.next_full), block);
        }
      }
      if (!tile.tokens) return;
      shared.next_wanted.wait(turn % 2);
      index = gridDim.x / 2 + atomicInc(problem.drawn, tiles - 1);
    }
  }

  __device__ Work next_tile(int turn) const {
    shared.next_full.wait(turn % 2);
    return shared.next;
  }

  __device__ void load() const {
    const int steps = problem.k / kDepth;
    const auto policy = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
    Slot slot{0, 1};
    for (int turn = 0;; ++turn) {
      const Work tile = next_tile(turn);
      if (!tile.tokens) return;
      const int boxes = ceil_div(tile.tokens, +kStep);
      for (int step = 0; step < steps; ++step, slot.advance()) {
        shared.empty[slot.stage].wait(slot.phase);
        shared.full[slot.stage].arrive_and_expect_tx((kFeatures + boxes * kStep) * 128);
        auto* full = reinterpret_cast<uint64_t*>(&shared.full[slot.stage]);
        SM90_TMA_LOAD_2D::copy(&problem.weight, full, policy, shared.weight[slot.stage],
                               step * kDepth, tile.expert * problem.n + tile.feature);
        for (int box = rank; box < boxes; box += 2) {
          SM90_TMA_LOAD_MULTICAST_2D::copy(&problem.x, full, 0b11, policy,
                                           shared.x[slot.stage] + box * kStep * kDepth,
                                           step * kDepth, tile.token + box * kStep);
        }
        // Late, to balance the blocks. From step kStages on, all warps have read `shared.next`.
        if (rank == 0 && step == ::max(kStages, steps - 8)) shared.next_wanted.arrive();
      }
    }
  }

  template <int kWidth>
  __device__ void multiply(const Work& tile, Slot& slot, int group) const {
    using Product = Shape<_64, Int<kWidth>, Int<kDepth>>;
    TiledMMA mma = make_tiled_mma(GMMA::ss_op_selector<Element, Element, float, Product>());
    ThrMMA own = mma.get_slice(0);
    Tensor sums = partition_fragment_C(mma, take<0, 2>(Product{}));
    const auto release = [&](int stage) {
      shared.empty[stage].arrive(threadIdx.x % 2, threadIdx.x % 32 < 2);
    };

    mma.accumulate_ = GMMA::ScaleOut::Zero;
    int last_stage = 0;
    warpgroup_fence_operand(sums);
    CUTE_NO_UNROLL
    for (int depth = 0; depth < problem.k; depth += kDepth, slot.advance()) {
      Tensor a = own.partition_fragment_A(make_tensor(
          make_smem_ptr(shared.weight[slot.stage] + group * 64 * kDepth), TileLayout<64>{}));
      Tensor b = own.partition_fragment_B(
          make_tensor(make_smem_ptr(&shared.x[slot.stage][0]), TileLayout<kWidth>{}));
      shared.full[slot.stage].wait(slot.phase);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < size<2>(a); ++step) {
        gemm(mma, a(_, _, step), b(_, _, step), sums);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (depth > 0) release(last_stage);
      last_stage = slot.stage;
    }
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    release(last_stage);
    store<kWidth>(sums, tile, group);
  }

  // Transposes through shared memory, so that each token's 64 features leave as one line.
  template <int kWidth, class Sums>
  __device__ void store(const Sums& sums, const Work& tile, int group) const {
    const int thread = threadIdx.x % 128, lane = thread % 32;
    auto& staged = shared.staged[group];
    const auto pair = [&](int i) {
      const __nv_bfloat162 rounded = __floats2bfloat162_rn(sums(i), sums(i + 1));
      return reinterpret_cast<const uint32_t&>(rounded);
    };
    CUTE_UNROLL
    for (int first = 0; first < kWidth; first += kStagedTokens) {
      cutlass::arch::NamedBarrier::sync(128, group);
      CUTE_UNROLL
      for (int token = 0; token < kStagedTokens && first + token < kWidth; token += 16) {
        const int i = (first + token) / 2;
        SM90_U16x8_STSM_T::copy(
            pair(i), pair(i + 2), pair(i + 4), pair(i + 6),
            staged[token + lane / 16 * 8 + lane % 8][(thread / 32 * 2 + lane / 8 % 2) ^ lane % 8]);
      }
      cutlass::arch::NamedBarrier::sync(128, group);
      CUTE_UNROLL
      for (int token = 0; token < kStagedTokens && first + token < kWidth; token += 16) {
        const int row = token + thread / 8;
        const uint4 line = reinterpret_cast<const uint4&>(staged[row][thread % 8 ^ row % 8]);
        Element* out =
            problem.y + size_t(tile.token + first + row) * problem.n + tile.feature + group * 64;
        if (first + row < tile.tokens) __stcs(reinterpret_cast<uint4*>(out) + thread % 8, line);
      }
    }
  }

  template <int kWidth = kTokens>
  __device__ void multiply_narrowest(const Work& tile, Slot& slot, int group) const {
    if constexpr (kWidth > kStep) {
      if (__shfl_sync(~0u, tile.tokens, 0) <= kWidth - kStep)
        return multiply_narrowest<kWidth - kStep>(tile, slot, group);
    }
    multiply<kWidth>(tile, slot, group);
  }

  __device__ void run() const {
    const int warp = cutlass::canonical_warp_idx_sync();
    if (warp == 1) count_chunks();
    if (threadIdx.x == 0) {
      for (Full& barrier : shared.full) barrier.init(1);
      shared.next_full.init(1);
      shared.next_wanted.init(1);
      for (Empty& barrier : shared.empty)
        barrier.init(2 * 8);  // the computing warps of both blocks
      cutlass::arch::fence_barrier_init();
    }
    cluster_sync();
    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == 0 && elect_one_sync()) load();
      if (warp == 1 && rank == 0 && elect_one_sync()) schedule();
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      Slot slot;
      for (int turn = 0;; ++turn) {
        const Work tile = next_tile(turn);
        if (!__shfl_sync(~0u, tile.tokens, 0)) break;
        multiply_narrowest(tile, slot, warp / 4 - 1);
      }
    }
    __syncwarp();
    cluster_sync();
  }
};

__global__ void __cluster_dims__(2) __launch_bounds__(384, 1)
    grouped_matmul(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char bytes[];
  Block{problem, *reinterpret_cast<Shared*>(bytes)}.run();
}

// CuTe's make_tma_atom would have L2 fetch 128 bytes at a time, and 256 are faster.
bool describe(TmaDescriptor& map, const Element* matrix, int rows, int k, uint32_t box_rows) {
  const uint64_t sizes[] = {uint64_t(k), uint64_t(rows)}, stride = k * sizeof(Element);
  const uint32_t box[] = {kDepth, box_rows}, ones[] = {1, 1};
  return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                             &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2,
                             const_cast<Element*>(matrix), sizes, &stride, box, ones,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

extern "C" int run(const Element* x, const Element* weight, const int* offsets, Element* y,
                   unsigned* drawn, int rows, int experts, int n, int k, int blocks,
                   cudaStream_t stream) {
  if (rows > kMaxRows || experts > kMaxExperts || n % (2 * kFeatures) || k % kDepth ||
      k <= kStages * kDepth)
    return cudaErrorInvalidValue;
  Problem problem{{}, {}, offsets, y, drawn, experts, n, k};
  if (!describe(problem.weight, weight, experts * n, k, kFeatures) ||
      !describe(problem.x, x, rows, k, kStep))
    return cudaErrorInvalidValue;
  cudaFuncSetAttribute(grouped_matmul, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  grouped_matmul<<<blocks / 2 * 2, 384, sizeof(Shared), stream>>>(problem);
  return cudaGetLastError();
}
"""

library = ctypes.CDLL(
    load_inline(
        "grouped_matmul",
        cpp_sources="",
        cuda_sources=SOURCE,
        extra_cuda_cflags=[
            "-O3",
            "-lineinfo",
            "-gencode=arch=compute_90a,code=sm_90a",
            "-DNDEBUG",
            "--expt-relaxed-constexpr",
            "-std=c++17",
        ],
        no_implicit_headers=True,
        is_python_module=False,
    )
)


def launch(entry, *arguments):
    def convert(value):
        if isinstance(value, torch.Tensor):
            return ctypes.c_void_p(value.data_ptr())
        return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int(value)

    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := getattr(library, entry)(*map(convert, arguments), stream):
        raise RuntimeError(f"{entry} failed with CUDA error {error}")


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.drawn = torch.zeros(1, dtype=torch.int32, device="cuda")
        self.blocks = torch.cuda.get_device_properties().multi_processor_count

    def forward(self, x, weight, offsets):
        assert x.is_contiguous()
        assert weight.is_contiguous()
        assert offsets.dtype == torch.int32
        y = x.new_empty(len(x), weight.shape[1])
        launch("run", x, weight, offsets, y, self.drawn, len(x), *weight.shape, self.blocks)
        return y
