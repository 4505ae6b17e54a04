#include "layout/rewrite/variant.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "layout/rewrite/frame.h"
#include "layout/rewrite/steps.h"

namespace treefold::layout::rewrite {
namespace {

bool is_variable(const Draft& draft, const Node& node) {
  const auto has_elements = [&](TensorId tensor) {
    if (tensor == kAbsent) return true;
    const std::optional<Shape>& shape = draft.graph().tensors[tensor].shape;
    return shape && product(*shape) != 0;
  };
  if (draft.options().exact && !rounds_exactly(node)) return false;
  return node.outputs.size() == 1 && draft.is_movable(node.outputs[0]) &&
         std::ranges::all_of(node.inputs, has_elements);
}

std::optional<Frame> frame_of(const Draft& draft, const Node& node) {
  return kind_of(node) == Kind::kProduct ? product_frame(draft, node)
                                         : pointwise_frame(draft, node);
}

std::optional<Variant> variant_in(const Draft& draft, const Node& node, const Frame& frame,
                                  int32_t slot, const Layout& layout) {
  const auto pieces = frame.arrange(slot, layout.map, layout.shape);
  if (!pieces) return std::nullopt;
  if (kind_of(node) == Kind::kProduct)
    return product_variant(draft, node, frame, slot, *pieces, layout.shape);
  for (const auto& [other, loops] : frame.operands())
    for (const int32_t loop : loops)
      if (!frame.has(slot, loop)) return std::nullopt;  // the layout leaves its place open
  return pointwise_variant(draft, node, frame, *pieces, layout.shape);
}

}  // namespace

bool rounds_exactly(const Node& node) {
  static const std::set<std::string_view> kExact = {
      "Abs",       "Add",   "And",         "ArgMax",  "ArgMin",
      "Cast",      "Ceil",  "Clip",        "Concat",  "DequantizeLinear",
      "Div",       "Equal", "Floor",       "Greater", "GreaterOrEqual",
      "LeakyRelu", "Less",  "LessOrEqual", "Mul",     "Neg",
      "Not",       "Or",    "PRelu",       "Pad",     "QuantizeLinear",
      "Relu",      "Round", "Sign",        "Sub",     "Where",
      "Xor"};
  return kExact.contains(node.op);
}

std::optional<Variant> vary(const Draft& draft, NodeId id, int32_t slot, const Layout& layout) {
  const Node& node = draft.node(id);
  if (!is_variable(draft, node)) return std::nullopt;
  if (node.op == "Pad" && slot == kOutput)
    if (auto cropped = cropped_pad(draft, node, layout.map)) return cropped;
  const auto frame = frame_of(draft, node);
  if (!frame) return image_variant(draft, node, slot, layout.map);
  if (!frame->operands().contains(slot)) return std::nullopt;
  auto variant = variant_in(draft, node, *frame, slot, layout);
  if (variant && std::ssize(variant->output.shape) > draft.options().max_rank)
    return variant_in(draft, node, *frame, slot, {layout.map, {}});
  return variant;
}

std::optional<Variant> vary_to_broadcast(const Draft& draft, NodeId id, int32_t slot,
                                         const IndexMap& operand) {
  const Node& node = draft.node(id);
  const bool broadcasts = kind_of(node) == Kind::kElementwise || node.op == "MatMul";
  if (!broadcasts || !is_variable(draft, node)) return std::nullopt;
  auto frame = frame_of(draft, node);
  if (!frame || !frame->drop_repeats(slot, operand)) return std::nullopt;
  const IndexMap all = IndexMap::identity(product(frame->shape(kOutput)));
  const Shape wish = frame->refill().is_identity() ? draft.shape(node.outputs[0]) : Shape{};
  auto variant = variant_in(draft, node, *frame, kOutput, {all, wish});
  if (variant && std::ssize(variant->output.shape) > draft.options().max_rank)
    variant = variant_in(draft, node, *frame, kOutput, {all, {}});
  if (variant) variant->refill = frame->refill();
  return variant;
}

TensorId build(Draft& draft, const Variant& variant) {
  Node node = variant.node;
  for (size_t slot = 0; slot < variant.inputs.size(); ++slot)
    if (const std::optional<Layout>& layout = variant.inputs[slot])
      node.inputs[slot] = emit(draft, node.inputs[slot], layout->map, layout->shape);
  if (variant.swapped) std::swap(node.inputs[0], node.inputs[1]);
  if (!variant.list.empty()) {
    node.inputs.resize(std::max<size_t>(node.inputs.size(), 2));
    node.inputs[1] = draft.add(variant.list);
  }
  const ElementType type = draft.type(node.outputs[0]);
  return draft.add(std::move(node), type, variant.output.shape);
}

std::vector<TensorId> replace(Draft& draft, NodeId id, const Variant& variant) {
  const Node& node = draft.node(id);
  const TensorId output = node.outputs[0];
  const TensorId built = build(draft, variant);
  const auto& [map, shape] = variant.output;
  const auto restore = [&](TensorId tensor) {
    return emit(draft, tensor, variant.output.map.inverse(), draft.shape(output));
  };
  if (std::ranges::none_of(map.digits(), &Digit::is_table)) {
    draft.substitute(output, restore(built), node.inputs, variant.swapped);
  } else {
    // In two steps, for the pieces of tables that meet in one proof multiply.
    const TensorId reordered = emit(draft, output, map, shape);
    draft.claim(reordered, built, node.inputs, variant.swapped);
    draft.claim(output, restore(reordered), {output});
    draft.redefine(output, restore(built));
  }
  std::vector<TensorId> around = {built};
  for (const TensorId input : node.inputs)
    if (input != kAbsent) around.push_back(input);
  return around;
}

}  // namespace treefold::layout::rewrite
