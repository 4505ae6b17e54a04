// Launches kernels once each. A line of input is: cubin, name, grid's x and y, threads, shared
// bytes.
#include <cuda.h>

#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr size_t kCount = 1 << 24;

void check(CUresult result, const std::string& doing) {
  if (result == CUDA_SUCCESS) return;
  std::cerr << doing << ": CUDA error " << result << "\n";
  std::exit(1);
}

CUdeviceptr random_floats(unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<float> values(kCount);
  for (float& value : values) value = static_cast<float>(random() >> 7) * 0x1p-24F;
  CUdeviceptr array = 0;
  check(cuMemAlloc(&array, kCount * sizeof(float)), "allocating");
  check(cuMemcpyHtoD(array, values.data(), kCount * sizeof(float)), "copying");
  return array;
}

}  // namespace

int main() {
  CUcontext context = nullptr;
  check(cuInit(0), "starting");
  check(cuDevicePrimaryCtxRetain(&context, 0), "starting");
  check(cuCtxSetCurrent(context), "starting");
  CUdeviceptr a = random_floats(1);
  CUdeviceptr b = random_floats(2);
  CUdeviceptr out = random_floats(3);
  size_t side = 1024;  // Triton's kernels find it in the place of two scratch pointers, unused
  void* arguments[] = {&a, &b, &out, &side, &side};
  std::string cubin;
  std::string name;
  for (unsigned x = 0, y = 0, threads = 0, shared = 0;
       std::cin >> cubin >> name >> x >> y >> threads >> shared;) {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    check(cuModuleLoad(&module, cubin.c_str()), cubin);
    check(cuModuleGetFunction(&kernel, module, name.c_str()), name);
    check(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                             static_cast<int>(shared)),
          name);
    check(cuLaunchKernel(kernel, x, y, 1, threads, 1, 1, shared, nullptr, arguments, nullptr),
          name);
    check(cuCtxSynchronize(), name);
  }
}
