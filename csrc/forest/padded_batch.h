// The sequences in a padded batch. The mask alone says which slots hold tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "forest/pack.h"

namespace treefold {

class PaddedBatch {
 public:
  // `ids` and `mask` are [rows, width]. The mask holds 0 and 1; without one, nothing is padding.
  PaddedBatch(const int64_t* ids, const uint8_t* mask, size_t rows, size_t width);

  PaddedBatch(const PaddedBatch&) = delete;
  PaddedBatch& operator=(const PaddedBatch&) = delete;

  // These point into `ids`, except where a row's mask has holes.
  [[nodiscard]] std::span<const Sequence> sequences() const { return sequences_; }

 private:
  Sequence unmasked(Sequence ids, std::span<const uint8_t> mask);

  std::vector<Sequence> sequences_;
  std::vector<std::vector<int64_t>> compacted_;
};

}  // namespace treefold
