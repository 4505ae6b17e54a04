#include "forest/padded_batch.h"

#include <cstring>

namespace treefold {
namespace {

// The first index from `begin` on that holds `value`, or the mask's size.
size_t find(std::span<const uint8_t> mask, size_t begin, uint8_t value) {
  if (begin == mask.size()) return begin;
  const void* found = std::memchr(&mask[begin], value, mask.size() - begin);
  return found == nullptr ? mask.size() : static_cast<const uint8_t*>(found) - mask.data();
}

}  // namespace

PaddedBatch::PaddedBatch(const int64_t* ids, const uint8_t* mask, size_t rows, size_t width) {
  sequences_.reserve(rows);
  for (size_t row = 0; row < rows; ++row) {
    const Sequence slots(ids + row * width, width);
    sequences_.push_back(mask == nullptr ? slots : unmasked(slots, {mask + row * width, width}));
  }
}

Sequence PaddedBatch::unmasked(Sequence ids, std::span<const uint8_t> mask) {
  const size_t begin = find(mask, 0, 1);
  const size_t end = find(mask, begin, 0);
  if (find(mask, end, 1) == mask.size()) return ids.subspan(begin, end - begin);

  std::vector<int64_t>& kept = compacted_.emplace_back();
  kept.reserve(ids.size() - begin);
  for (size_t slot = begin; slot < ids.size(); ++slot) {
    if (mask[slot] != 0) kept.push_back(ids[slot]);
  }
  return kept;
}

}  // namespace treefold
