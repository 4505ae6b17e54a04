// Textbook defects, and their cures. They were known when the rules were written, so they are not
// scored. They take the arguments that kernels.cu describes, and a side of 1,024.

#include <initializer_list>

#define KERNEL(name)                                                                        \
  extern "C" __global__ void name(const float* __restrict__ a, const float* __restrict__ b, \
                                  float* __restrict__ out, int side)

template <int kBins>
__device__ void count(const float* values, float* out) {
  const float value = values[blockIdx.x * blockDim.x + threadIdx.x];
  atomicAdd(reinterpret_cast<int*>(out) + static_cast<int>(value * kBins), 1);
}

KERNEL(histogram_of_four) { count<4>(a, out); }

KERNEL(histogram_by_blocks) {
  __shared__ int bins[4];
  if (threadIdx.x < 4) bins[threadIdx.x] = 0;
  __syncthreads();
  int own[4] = {};
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < side * side * 4;
       i += gridDim.x * blockDim.x) {
    const float4 values = reinterpret_cast<const float4*>(a)[i];
    for (const float value : {values.x, values.y, values.z, values.w}) {
      for (int bin = 0; bin < 4; ++bin) own[bin] += static_cast<int>(value * 4) == bin;
    }
  }
  for (int bin = 0; bin < 4; ++bin) {
    const int sum = __reduce_add_sync(~0U, own[bin]);
    if (threadIdx.x % 32 == 0) atomicAdd(bins + bin, sum);
  }
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(reinterpret_cast<int*>(out) + threadIdx.x, bins[threadIdx.x]);
}

KERNEL(textbook_product) {
  const int row = blockIdx.y;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < side; ++k) sum += a[row * side + k] * b[k * side + column];
  out[row * side + column] = sum;
}

KERNEL(strided_transpose) {
  const int row = blockIdx.y;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  out[column * side * 4 + row] = a[row * side * 4 + column];
}
