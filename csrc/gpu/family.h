// The two families of GPU kernels, and the stream that they run on. Plain C++: no CUDA header.
#pragma once

#include <cstdint>

struct CUstream_st;

namespace treefold::gpu {

using Stream = CUstream_st*;

// mma.sync and cp.async on any card from Ampere on; wgmma and TMA on Hopper.
enum class Family : uint8_t { kSm80, kSm90 };

}  // namespace treefold::gpu
