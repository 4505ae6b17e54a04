// How the GPU's delta rule divides a forest. Plain C++, so that it is tested without a GPU.
//
// Each stretch is cut into *chunks*. What is local to a chunk runs for all chunks at once. What
// passes from chunk to chunk is left to *walks*, each of which carries a state along one stretch.
#pragma once

#include <cstdint>
#include <vector>

#include "recurrence/stretches.h"

namespace treefold::delta {

inline constexpr int32_t kChunk = 64;

// The backward pass keeps the state between two chunks, and its gradient, in a numbered *slot*.
// Siblings share the slot before them and a leaf has none after it, so a short leaf costs none.
struct Chunk {
  int32_t begin;
  int32_t end;
  int32_t slot_before;  // kNone at a root
  int32_t slot_after;   // kNone at the end of a leaf
};

struct Walk {
  int32_t begin;
  int32_t end;
  int32_t from;  // forks, as in Stretch
  int32_t to;
  int32_t first_slot;  // after its first chunk; those of the others follow
  int32_t entry_slot;  // to fill with the caller's state at `from`, or kNone
  int32_t awaited;     // how many walks must have reached the fork that this one sets out from
  int32_t turn;        // among the reversed walks that add to the gradient at `from`
  int32_t reversed;    // carries the state's gradient, from the stretch's end to its start
};

// Walks are listed by when they can start, so each comes after all that it waits for.
struct Plan {
  explicit Plan(const Stretches& stretches);

  std::vector<Chunk> chunks;
  std::vector<Walk> forward;
  // Each stretch both ways. The two do not depend on each other, so while one direction is in a
  // long prompt, the other fills the card with responses.
  std::vector<Walk> backward;
  int32_t slots = 0;
};

}  // namespace treefold::delta
