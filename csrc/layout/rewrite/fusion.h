// A quantised model stands each operator between DequantizeLinear and QuantizeLinear nodes, and
// runtimes fuse such a group into one that works on integers. Even a Reshape breaks it up.
#pragma once

#include "layout/rewrite/draft.h"

namespace treefold::layout::rewrite {

bool is_fusable(const Draft& draft, NodeId id);

// Runtimes do a copy on the integers too if only one of the two stands beside it.
bool copies_integers(const Draft& draft, NodeId id);

}  // namespace treefold::layout::rewrite
