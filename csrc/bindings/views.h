// Torch's tensors, which arrive as addresses and strides.
#pragma once

#include <cstdint>
#include <tuple>

#include "tensor.h"

namespace treefold {

using View = std::tuple<uintptr_t, int64_t, int64_t>;  // address, token stride, head stride

template <typename T>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): from torch
}

inline Tensor to_tensor(const View& view) {
  const auto [address, token_stride, head_stride] = view;
  return {to_pointer<void>(address), token_stride, head_stride};
}

}  // namespace treefold
