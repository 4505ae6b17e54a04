// Chooses the kernels for a call.
#pragma once

#include "attention/gpu/kernel.h"

namespace treefold {

namespace sm80 {
template <int kHeadSize>
gpu::Kernels kernels(DType dtype);
}

namespace sm90 {
template <int kHeadSize>
gpu::Kernels kernels(DType dtype);
}

namespace gpu {

// Those of the smallest head size that holds `heads`. Throws std::invalid_argument if none does.
Kernels find_kernels(Family family, DType dtype, Heads heads);

}  // namespace gpu
}  // namespace treefold
