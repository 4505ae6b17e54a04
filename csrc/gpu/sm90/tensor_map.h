// Describes tensors to the copy engine (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace treefold::sm90 {

// Tiles lie in shared memory as panels of this many columns: one 128-byte swizzled row each.
inline constexpr int kPanelColumns = 64;

struct Axis {
  int64_t length;
  int64_t stride;  // in elements
  int32_t tile;    // how much of it one copy takes
};

// For copies of one panel of a 16-bit tensor with rows of `size`, and up to four more axes. What
// lies past an axis's end is neither read nor written, and arrives as zeros.
CUtensorMap map_panels(void* data, int32_t size, std::initializer_list<Axis> axes);

}  // namespace treefold::sm90
