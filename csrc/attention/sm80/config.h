// Tile shapes of the mma.sync kernels. They fit the least shared memory of any supported card.
#pragma once

namespace treefold::sm80 {

template <class T, int kSize>
struct ForwardConfig {
  using Element = T;
  static constexpr bool kFloat = sizeof(T) == 4;
  static constexpr int kHeadSize = kSize;
  static constexpr int kWarps = 4;

  // Blocks of 16 rows a warp. Two halve the reads of K and V, where registers allow.
  static constexpr int kBlocks = kFloat || kSize > 128 ? 1 : 2;
  static constexpr int kKeys = kFloat ? 16 : kSize == 256 ? 32 : 64;
};

// Half the warps, for float32's widest rows.
template <>
struct ForwardConfig<float, 256> : ForwardConfig<float, 192> {
  static constexpr int kHeadSize = 256;
  static constexpr int kWarps = 2;
};

template <class T, int kSize>
struct BackwardConfig {
  using Element = T;
  static constexpr bool kFloat = sizeof(T) == 4;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRows = kFloat || kSize == 256 ? 16 : kSize == 64 ? 64 : 32;
  static constexpr int kKeys = (kSize <= 128 ? 128 : 64) / (kFloat ? (kSize == 256 ? 4 : 2) : 1);
};

}  // namespace treefold::sm80
