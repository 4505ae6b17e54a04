// Tile shapes of the Hopper kernels. Registers bound them all: a thread of one of two warpgroups
// has 240, and of one of three 160, of which ptxas keeps 24 out of the products' reach.
#pragma once

namespace treefold::sm90 {

template <class T, int kSize>
struct ForwardConfig {
  using Element = T;
  static constexpr int kHeadSize = kSize;

  // A third warpgroup shares each K and V among more rows, which saves L2 traffic and with it
  // power, the card's real limit. A thread holds (kSize + 1.5 kKeys) / 2 registers of products.
  static constexpr int kGroups = kSize <= 128 ? 3 : 2;
  static constexpr int kKeys = kSize == 64 ? 128 : kSize == 96 || kSize == 192 ? 96 : 80;

  // As many as shared memory holds.
  static constexpr int kStages = kSize <= 128 && kSize != 96 ? 3 : 2;
  static constexpr int kQueryStages = kSize <= 128 ? 2 : 1;

  // Weights computed before the last tile's P V is awaited: enough to last until it has finished.
  static constexpr int kEarlyWeights = kSize == 64 ? 0 : kSize <= 128 ? kKeys / 8 : 3 * kKeys / 8;
};

template <class T, int kSize>
struct BackwardConfig {
  using Element = T;
  static constexpr int kHeadSize = kSize;

  // A thread holds kRows registers of S and dP, beside at most 128 of dK and dV.
  static constexpr int kRows = kSize == 64 ? 96 : 64;
  static constexpr int kKeys = kSize <= 128 ? 128 : 64;
  static constexpr int kStages = kSize == 256 ? 2 : 3;
};

}  // namespace treefold::sm90
