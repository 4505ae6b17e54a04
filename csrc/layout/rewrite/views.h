// Reshapes that stay right when an axis is empty.
//
// Before opset 14, a size of 0 tells Reshape to take its input's size at that axis, and -1 fails
// beside a 0. So where several sizes have symbols, each must face an axis that is empty with it.
#pragma once

#include <optional>
#include <vector>

#include "layout/rewrite/draft.h"

namespace treefold::layout::rewrite {

// Two shapes with axes of size 1 put in, so that their symbolic axes face each other.
struct Alignment {
  Shape from;
  Shape to;
  std::vector<int64_t> unsqueezed;  // the axes put into `from`
  std::vector<int64_t> squeezed;    // and into `to`
};

std::optional<Alignment> align_symbols(const Shape& from, const Shape& to, int64_t opset);

// The furthest tensor up a chain of views from which a new Reshape can make `view`, or kAbsent.
TensorId view_source(const Draft& draft, TensorId view);

// Whether the tensor is no view, or one that ONNX can express.
bool is_expressible(const Draft& draft, TensorId tensor);

}  // namespace treefold::layout::rewrite
