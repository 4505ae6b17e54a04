// Defects in the use of tensor cores. All multiply A by the transpose of B, in bfloat16.
#include <mma.h>

#include <cstdio>

#include "gpu/sm90/product.cuh"
#include "pair.cuh"

namespace planted {

namespace wmma = nvcuda::wmma;
namespace sm90 = treefold::sm90;
using Half = __nv_bfloat16;
using FragmentA = wmma::fragment<wmma::matrix_a, 16, 16, 16, Half, wmma::row_major>;
using FragmentB = wmma::fragment<wmma::matrix_b, 16, 16, 16, Half, wmma::col_major>;
using Sums = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

constexpr int kSize = 4096;

// A tidy product on the float32 cores: 128 by 128 a block, 8 by 8 a thread.
__global__ void __launch_bounds__(256, 2) product_by_fma(const Half* a, const Half* b, float* out) {
  __shared__ __align__(16) float tiles[2][32][128];
  const int x = threadIdx.x % 16 * 4;
  const int y = threadIdx.x / 16 * 4;
  const Half* rows[2] = {a + blockIdx.y * 128 * kSize, b + blockIdx.x * 128 * kSize};
  float sums[8][8] = {};
  for (int first = 0; first < kSize; first += 32) {
    for (int side = 0; side < 2; ++side) {
      const int row = threadIdx.x % 128;
      const int depth = threadIdx.x / 128 * 16;
      struct alignas(16) Sector {
        Half values[16];
      };
      const Sector sector =
          *reinterpret_cast<const Sector*>(rows[side] + row * kSize + first + depth);
      for (int k = 0; k < 16; ++k) tiles[side][depth + k][row] = sector.values[k];
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < 32; ++k) {
      for (int i = 0; i < 8; ++i) {
        for (int j = 0; j < 8; ++j) {
          sums[i][j] += tiles[0][k][y + i / 4 * 64 + i % 4] * tiles[1][k][x + j / 4 * 64 + j % 4];
        }
      }
    }
    __syncthreads();
  }
  out += (blockIdx.y * 128 + y) * kSize + blockIdx.x * 128 + x;
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; j += 4) {
      *reinterpret_cast<float4*>(out + (i / 4 * 64 + i % 4) * kSize + j * 16) = {
          sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
    }
  }
}

// The same tiles on the tensor cores, 64 by 32 a warp.
__global__ void __launch_bounds__(256, 2) product_by_mma(const Half* a, const Half* b, float* out) {
  constexpr int kPitch = 64 + 8;
  __shared__ __align__(32) Half tiles[2][128][kPitch];
  const int y = threadIdx.x / 128 * 64;
  const int x = threadIdx.x / 32 % 4 * 32;
  const Half* rows[2] = {a + blockIdx.y * 128 * kSize, b + blockIdx.x * 128 * kSize};
  Sums sums[4][2];
  for (int i = 0; i < 8; ++i) wmma::fill_fragment(sums[i / 2][i % 2], 0);
  for (int first = 0; first < kSize; first += 64) {
    for (int i = 0; i < 8; ++i) {
      const int row = i % 4 * 32 + threadIdx.x / 8;
      const int depth = threadIdx.x % 8 * 8;
      *reinterpret_cast<uint4*>(&tiles[i / 4][row][depth]) =
          *reinterpret_cast<const uint4*>(rows[i / 4] + row * kSize + first + depth);
    }
    __syncthreads();
    for (int k = 0; k < 64; k += 16) {
      FragmentB right[2];
      for (int j = 0; j < 2; ++j)
        wmma::load_matrix_sync(right[j], &tiles[1][x + 16 * j][k], kPitch);
      for (int i = 0; i < 4; ++i) {
        FragmentA left;
        wmma::load_matrix_sync(left, &tiles[0][y + 16 * i][k], kPitch);
        for (int j = 0; j < 2; ++j) wmma::mma_sync(sums[i][j], left, right[j], sums[i][j]);
      }
    }
    __syncthreads();
  }
  out += (blockIdx.y * 128 + y) * kSize + blockIdx.x * 128 + x;
  for (int i = 0; i < 8; ++i) {
    wmma::store_matrix_sync(out + i / 2 * 16 * kSize + i % 2 * 16, sums[i / 2][i % 2], kSize,
                            wmma::mem_row_major);
  }
}

template <bool kDefect>
void tensor_cores_idle(const Buffers& b) {
  (kDefect ? product_by_fma : product_by_mma)<<<dim3(kSize / 128, kSize / 128), 256>>>(
      b.halves, b.halves + kSize * kSize, b.out);
}

// The kernels below add up one product of 64 by 128 by 64 many times: a main loop without loads.
constexpr int kRounds = 1024;
constexpr int kDepth = 64;

template <int kRows>
__device__ void fill(sm90::Tile<kRows, kDepth>& tile, const Half* rows) {
  for (int chunk = threadIdx.x; chunk < kRows * 8; chunk += blockDim.x) {
    reinterpret_cast<uint4*>(&tile)[chunk ^ (chunk / 8 % 8)] =
        reinterpret_cast<const uint4*>(rows)[chunk];
  }
}

// A forgotten printf, though it never runs, makes ptxas wait after every wgmma.
template <bool kDefect>
__global__ void __launch_bounds__(128)
    repeat_by_wgmma(const Half* in, float* out, int rounds, int traced_round) {
  __shared__ sm90::Tile<64, kDepth> a;
  __shared__ sm90::Tile<128, kDepth> b;
  fill(a, in);
  fill(b, in + 64 * kDepth);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  treefold::gpu::Fragment<128> sums;
  sums.clear();
  sm90::pin(sums);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    sm90::start_steps<Half, kDepth, true>(sums, sm90::along_columns(a), sm90::along_columns(b));
    if (kDefect && round == traced_round) printf("round %d\n", round);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }
  sm90::wait_products<0>(sums);
  out += (blockIdx.x * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * 128;
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 2) {
    *reinterpret_cast<float2*>(out + sums.half_of(i) * 8 * 128 + sums.column_of(i)) = {sums[i],
                                                                                       sums[i + 1]};
  }
}

template <bool kDefect>
void serialised_wgmma(const Buffers& b) {
  repeat_by_wgmma<kDefect><<<b.multiprocessors, 128>>>(b.halves, b.out, kRounds, -1);
}

// The instruction of earlier GPUs, with its operands already in registers.
__global__ void __launch_bounds__(256) repeat_by_mma(const Half* in, float* out, int rounds) {
  const int y = threadIdx.x / 128 * 32;
  const int x = threadIdx.x / 32 % 4 * 32;
  FragmentA left[2][4];
  FragmentB right[2][4];
  Sums sums[2][2];
  for (int i = 0; i < 8; ++i) {
    const int offset = i / 4 * 16 * kDepth + i % 4 * 16;
    wmma::load_matrix_sync(left[i / 4][i % 4], in + y * kDepth + offset, kDepth);
    wmma::load_matrix_sync(right[i / 4][i % 4], in + (64 + x) * kDepth + offset, kDepth);
  }
  for (int i = 0; i < 4; ++i) wmma::fill_fragment(sums[i / 2][i % 2], 0);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      Sums& sum = sums[i / 2 % 2][i % 2];
      wmma::mma_sync(sum, left[i / 2 % 2][i / 4], right[i % 2][i / 4], sum);
    }
  }
  out += (blockIdx.x * 64 + y) * 128 + x;
  for (int i = 0; i < 4; ++i) {
    wmma::store_matrix_sync(out + i / 2 * 16 * 128 + i % 2 * 16, sums[i / 2][i % 2], 128,
                            wmma::mem_row_major);
  }
}

void older_mma(const Buffers& b) {
  repeat_by_mma<<<b.multiprocessors, 256>>>(b.halves, b.out, kRounds);
}

std::vector<Pair> tensor_core_pairs() {
  return {{"tensor-cores-idle", tensor_cores_idle<true>, tensor_cores_idle<false>},
          {"serialised-wgmma", serialised_wgmma<true>, serialised_wgmma<false>},
          {"older-mma", older_mma, serialised_wgmma<false>}};
}

}  // namespace planted
