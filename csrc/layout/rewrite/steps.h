// The cheapest sequence of ONNX's copies that has a given index map.
#pragma once

#include <optional>
#include <vector>

#include "layout/rewrite/draft.h"
#include "layout/rewrite/index_map.h"

namespace treefold::layout::rewrite {

struct Step {
  Node node;                                   // without tensors
  std::vector<std::vector<int64_t>> operands;  // its constant inputs
  Shape from;
  Shape to;
};

using Steps = std::vector<Step>;

// The elements that they write, each times the slowness of its step.
double effort_of(const Steps& steps);

// Steps within the draft's options. They keep the axes of `source` or `to` where they can.
std::optional<Steps> plan_steps(const Draft& draft, TensorId source, const IndexMap& map,
                                const Shape& to);

inline constexpr double kUnaffordable = 1e14;

// The effort, in bytes, of a copy of `source`; kUnaffordable if it cannot be made.
double price(const Draft& draft, TensorId source, const IndexMap& map);

TensorId emit(Draft& draft, TensorId source, const Steps& steps, const Shape& to);
// Breaches the options if it must, for the copy may yet cancel against another.
TensorId emit(Draft& draft, TensorId source, const IndexMap& map, const Shape& to);

}  // namespace treefold::layout::rewrite
