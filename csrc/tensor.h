// How every operator is given its tensors.
#pragma once

#include <cstdint>

namespace treefold {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

// A [tokens, heads, size] tensor whose last axis is contiguous. Strides count elements.
struct Tensor {
  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

}  // namespace treefold
