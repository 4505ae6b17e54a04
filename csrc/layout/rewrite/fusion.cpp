#include "layout/rewrite/fusion.h"

#include <algorithm>

#include "layout/operators.h"
#include "layout/rewrite/regions.h"

namespace treefold::layout::rewrite {
namespace {

// Whether it is a view that will be gone from the finished graph.
bool vanishes(const Draft& draft, NodeId id) { return draft.is_view(id) && draft.is_new(id); }

bool is_dequantized(const Draft& draft, TensorId tensor) {
  TensorId source = tensor;
  while (vanishes(draft, draft.writer(source))) source = draft.node(draft.writer(source)).inputs[0];
  return draft.is_written_by(source, "DequantizeLinear") &&
         draft.graph().tensors[source].shape == draft.graph().tensors[tensor].shape;
}

bool is_only_quantized(const Draft& draft, TensorId output) {
  const std::vector<Tensor>& tensors = draft.graph().tensors;
  for (std::vector<TensorId> views = {output}; !views.empty();) {
    const TensorId view = views.back();
    views.pop_back();
    if (draft.is_exposed(view)) return false;
    for (const NodeId id : draft.readers(view)) {
      if (vanishes(draft, id))
        views.push_back(draft.node(id).outputs[0]);
      else if (draft.node(id).op != "QuantizeLinear" ||
               tensors[view].shape != tensors[output].shape)
        return false;
    }
  }
  return true;
}

}  // namespace

bool is_fusable(const Draft& draft, NodeId id) {
  const Node& node = draft.node(id);
  if (node.input(0) == kAbsent || node.outputs.empty() || node.outputs[0] == kAbsent) return false;
  const auto fits = [&](TensorId input) {
    return input == kAbsent || draft.known(input) == Known::kStored ||
           draft.type(input) == ElementType::kInt64 || is_dequantized(draft, input);
  };
  return is_dequantized(draft, node.inputs[0]) && std::ranges::all_of(node.inputs, fits) &&
         is_only_quantized(draft, node.outputs[0]);
}

bool copies_integers(const Draft& draft, NodeId id) {
  const Node& node = draft.node(id);
  if (kind_of(node) != Kind::kCopy || node.input(0) == kAbsent || node.op == "Concat") return false;
  const auto quantizes = [&](NodeId reader) { return draft.node(reader).op == "QuantizeLinear"; };
  const auto is_quantized = [&](TensorId output) {
    return output != kAbsent && std::ranges::any_of(draft.readers(output), quantizes);
  };
  return draft.known(node.inputs[0]) == Known::kAtRunTime &&
         (draft.is_written_by(viewed(draft, node.inputs[0]), "DequantizeLinear") ||
          std::ranges::any_of(node.outputs, is_quantized));
}

}  // namespace treefold::layout::rewrite
