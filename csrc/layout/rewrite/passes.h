// Each pass goes over the graph once, and says whether it changed anything.
#pragma once

#include "layout/rewrite/draft.h"

namespace treefold::layout::rewrite {

// Keeps one of several nodes that do the same to the same inputs.
bool merge_duplicates(Draft& draft);

// Replaces each region of copies by the cheapest that has the same relations.
bool compose_copies(Draft& draft);

// Makes one Slice of two along different axes, where a symbolic size keeps them out of a region.
bool merge_slices(Draft& draft);

// Takes a Neg out from between the parts of one tensor, and puts it in the factor that follows.
bool move_signs(Draft& draft);

// Makes a Pad the padding of the convolution, pooling or Pad that reads it.
bool absorb_pads(Draft& draft);

// Lets an operator broadcast an operand, where a copy repeated it.
bool absorb_repeats(Draft& draft);

// Turns a slow copy into SpaceToDepth, where its reader can take the channels in that order.
bool absorb_block_orders(Draft& draft);

// Where only parts of a result are read, computes each part on its own, from part of the weights.
bool narrow_writers(Draft& draft);

// Builds what is read from nested Concats directly from their inputs.
bool bypass_concats(Draft& draft);

// Chooses which operators work in another layout, so that the copies around them cost least.
bool choose_layouts(Draft& draft);

// Merges the axes of operators whose rank is too high.
bool lower_ranks(Draft& draft);

}  // namespace treefold::layout::rewrite
