// Kernels with one planted bottleneck each, and a few with none. planted.toml says which.
// All take the same arguments: two inputs and an output of kCount floats, the inputs in [0, 1).
#include <cuda_fp16.h>

#define KERNEL(name)                                                                        \
  extern "C" __global__ void name(const float* __restrict__ a, const float* __restrict__ b, \
                                  float* __restrict__ out)

constexpr int kCount = 1 << 24;
constexpr int kSide = 1 << 12;

__device__ int Thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL(particle_energy) {
  constexpr int kFields = 16;
  const float* particle = a + Thread() * kFields;
  out[Thread()] = 0.5F * particle[0] * particle[8] * particle[8];
}

KERNEL(row_sum_by_thread) {
  constexpr int kWidth = 128;
  float sum = 0;
  for (int column = 0; column < kWidth; ++column) sum += a[Thread() * kWidth + column];
  out[Thread()] = sum;
}

KERNEL(channels_last) {
  constexpr int kChannels = 64;
  constexpr int kPixels = kCount / kChannels;
  out[Thread() * kChannels + blockIdx.y] = a[blockIdx.y * kPixels + Thread()];
}

KERNEL(tile_column_scan) {
  __shared__ float tile[128][64];
  const int first = blockIdx.x * 128 * 64;
  for (int i = threadIdx.x; i < 128 * 64; i += 128) tile[i / 64][i % 64] = a[first + i];
  __syncthreads();
  float sum = 0;
#pragma unroll 1
  for (int column = 0; column < 64; ++column) {
    sum += tile[threadIdx.x][column];
    tile[threadIdx.x][column] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 128 * 64; i += 128) out[first + i] = tile[i / 64][i % 64];
}

KERNEL(squared_error) {
  const float difference = a[Thread()] - b[Thread()];
  atomicAdd(out, difference * difference);
}

KERNEL(class_weights) {
  __shared__ float sums[2];
  if (threadIdx.x < 2) sums[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&sums[a[Thread()] < 0.5F], b[Thread()]);
  __syncthreads();
  if (threadIdx.x < 2) out[blockIdx.x * 2 + threadIdx.x] = sums[threadIdx.x];
}

KERNEL(gelu_with_double_literals) {
  float x = a[Thread()];
  for (int layer = 0; layer < 8; ++layer) {
    x = 0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * x * x * x))) + 0.25;
  }
  out[Thread()] = x;
}

KERNEL(private_buckets) {
  float buckets[128] = {};
  for (int i = 0; i < 32; ++i) {
    const float x = a[i * (kCount / 32) + Thread()];
    buckets[static_cast<int>(x * 127)] += x;
  }
  float largest = 0;
  for (const float bucket : buckets) largest = fmaxf(largest, bucket);
  out[Thread()] = largest;
}

KERNEL(branch_by_lane) {
  float x = a[Thread()];
  const float y = b[Thread()];
  const int steps = threadIdx.x % 32 == 0 ? 2048 : 8;
  for (int i = 0; i < steps; ++i) x = x * y + 0.125F;
  out[Thread()] = x;
}

KERNEL(scale_in_four_blocks) {
  for (int i = Thread(); i < kCount / 8; i += gridDim.x * blockDim.x) out[i] = 2 * a[i];
}

KERNEL(add_in_tiny_blocks) { out[Thread()] = a[Thread()] + b[Thread()]; }

KERNEL(blur_with_large_tile) {
  extern __shared__ float line[];
  line[threadIdx.x] = a[Thread()];
  __syncthreads();
  out[Thread()] = line[threadIdx.x] + line[(threadIdx.x + 1) % 128];
}

KERNEL(block_sum_by_one_thread) {
  __shared__ float values[512];
  __shared__ float total;
  values[threadIdx.x] = a[Thread()];
  __syncthreads();
  if (threadIdx.x == 0) {
    float sum = 0;
    for (const float value : values) sum += value;
    total = sum;
  }
  __syncthreads();
  out[Thread()] = values[threadIdx.x] / total;
}

KERNEL(invert_bytes) {
  reinterpret_cast<unsigned char*>(out)[Thread()] =
      255 - reinterpret_cast<const unsigned char*>(a)[Thread()];
}

KERNEL(half_product_without_tensor_cores) {
  constexpr int kSize = 1024;
  __shared__ __half left[32][32];
  __shared__ __half right[32][32];
  const int x = threadIdx.x % 32;
  const int y = threadIdx.x / 32;
  const int row = blockIdx.y * 32 + y;
  const int column = blockIdx.x * 32 + x;
  float sum = 0;
  for (int first = 0; first < kSize; first += 32) {
    left[y][x] = reinterpret_cast<const __half*>(a)[row * kSize + first + x];
    right[y][x] = reinterpret_cast<const __half*>(b)[(first + y) * kSize + column];
    __syncthreads();
    for (int k = 0; k < 32; ++k) sum += __half2float(left[y][k]) * __half2float(right[k][x]);
    __syncthreads();
  }
  out[row * kSize + column] = sum;
}

KERNEL(convolve_from_global) {
  const int row = blockIdx.y;
  float sum = 0;
  for (int y = 0; y < 15; ++y) {
    for (int x = 0; x < 15; ++x) sum += a[(row + y) * kSide + Thread() + x] * b[y * 15 + x];
  }
  out[row * kSide + Thread()] = sum;
}

KERNEL(sum_of_waves) {
  const float x = a[Thread()];
  float sum = 0;
  for (int k = 1; k <= 256; ++k) sum += __sinf(k * x) * __cosf(k + x);
  out[Thread()] = sum;
}

KERNEL(vector_add) {
  const float4 x = reinterpret_cast<const float4*>(a)[Thread()];
  const float4 y = reinterpret_cast<const float4*>(b)[Thread()];
  reinterpret_cast<float4*>(out)[Thread()] = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
}

KERNEL(padded_transpose) {
  __shared__ float tile[32][33];
  const int x = threadIdx.x % 32;
  const int first = threadIdx.x / 32;
  for (int i = 0; i < 32; i += 8) {
    tile[first + i][x] = a[(blockIdx.y * 32 + first + i) * kSide + blockIdx.x * 32 + x];
  }
  __syncthreads();
  for (int i = 0; i < 32; i += 8) {
    out[(blockIdx.x * 32 + first + i) * kSide + blockIdx.y * 32 + x] = tile[x][first + i];
  }
}
