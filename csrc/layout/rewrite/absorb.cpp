// Copies that their reader can do in passing: padding, repeating, and ordering channels.
#include <algorithm>
#include <cmath>
#include <functional>

#include "layout/operators.h"
#include "layout/rewrite/copy_maps.h"
#include "layout/rewrite/frame.h"
#include "layout/rewrite/passes.h"
#include "layout/rewrite/regions.h"
#include "layout/rewrite/steps.h"

namespace treefold::layout::rewrite {
namespace {

// The bytes of the value with which a Pad fills its border, none of them if that is zero.
std::optional<std::vector<std::byte>> border_of(const Draft& draft, const Node& pad) {
  const double value = pad.attribute("value", 0.0);
  if (pad.attribute<std::string>("mode", "constant") != "constant" || value != 0)
    return std::nullopt;
  if (pad.input(2) == kAbsent) return std::vector<std::byte>{};
  const std::optional<Data>& data = draft.graph().tensors[pad.inputs[2]].data;
  if (!data) return std::nullopt;
  const auto bytes = data->bytes();
  if (std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes)) return std::vector<std::byte>{};
  return std::vector(bytes.begin(), bytes.end());
}

// MaxPool's own padding is no zero, and AveragePool's is one only if it is counted.
bool pad_window(Node& node, const std::vector<int64_t>& amounts) {
  const size_t rank = amounts.size() / 2;
  const auto mode = node.attribute<std::string>("auto_pad", "NOTSET");
  if (rank < 3 || (mode != "NOTSET" && mode != "VALID")) return false;
  if (amounts[0] + amounts[1] + amounts[rank] + amounts[rank + 1] != 0) return false;
  const std::vector<int64_t> none(2 * (rank - 2), 0);
  const auto before = node.attribute("pads", none);
  if (before.size() != none.size()) return false;
  std::vector<int64_t> pads = before;
  for (size_t k = 0; k < pads.size(); ++k) pads[k] += amounts[k + (k < rank - 2 ? 2 : 4)];
  node.attributes.erase("auto_pad");
  node.attributes["pads"] = pads;
  if (node.op == "Conv") return true;
  const auto kernel = node.attribute("kernel_shape", none);
  for (size_t k = 0; k < pads.size(); ++k)
    if (pads[k] >= kernel[k % kernel.size()]) return false;
  const bool counts = node.attribute<int64_t>("count_include_pad", 0) != 0 || before == none;
  node.attributes["count_include_pad"] = 1;
  return counts && node.attribute<int64_t>("ceil_mode", 0) == 0;
}

void absorb_pad(Draft& draft, const Node& reader, const Node& pad) {
  std::vector<int64_t> amounts = required(pad_amounts(draft.graph(), pad));
  const std::vector<std::byte> border = required(border_of(draft, pad));
  if (amounts.empty() || std::ranges::min(amounts) < 0 ||
      draft.shape(reader.inputs[0]) != draft.shape(pad.outputs[0]))
    throw Abandoned();
  // ONNX Runtime pools the border of an empty image, but not the image itself.
  const Shape image = draft.shape(pad.inputs[0]);
  for (size_t axis = 2; reader.op == "AveragePool" && axis < image.size(); ++axis)
    if (!image[axis].fixed() || image[axis] == 0) throw Abandoned();
  Variant variant{reader, {}, {{}, draft.shape(reader.outputs[0])}, {}, {}};
  variant.node.inputs[0] = pad.inputs[0];
  if (reader.op == "Pad") {
    const std::vector<int64_t> more = required(pad_amounts(draft.graph(), reader));
    if (border_of(draft, reader) != border || std::ranges::min(more) < 0) throw Abandoned();
    std::ranges::transform(amounts, more, amounts.begin(), std::plus());
    set_pads(variant, amounts);
  } else if (!border.empty() || !pad_window(variant.node, amounts)) {
    throw Abandoned();
  }
  draft.substitute(reader.outputs[0], build(draft, variant), variant.node.inputs);
}

void absorb_repeat(Draft& draft, NodeId id, int32_t slot, const Origin& origin) {
  Variant variant = required(vary_to_broadcast(draft, id, slot, origin.map));
  if (variant.is_slow) throw Abandoned();
  Layout layout = required(variant.inputs[slot]);
  layout.map = required(then(origin.map.without_repeats(), layout.map));
  variant.inputs[slot] = layout;
  variant.node.inputs[slot] = origin.root;
  const TensorId built = build(draft, variant);
  const TensorId output = draft.node(id).outputs[0];
  const IndexMap back = required(then(variant.output.map.inverse(), variant.refill));
  draft.substitute(output, emit(draft, built, back, draft.shape(output)), variant.node.inputs,
                   variant.swapped);
  simplify_around(draft, {origin.root, built});
}

// If a sink is the root's SpaceToDepth but for its order: the map that would put that right.
std::optional<IndexMap> to_blocks(const Shape& root, const IndexMap& map, const Shape& sink) {
  const auto block = sink.size() == 4 ? divide(root[2], sink[2]) : std::nullopt;
  if (!block || !block->fixed() || *block == 1 || sink[3] * *block != root[3] ||
      !map.is_bijective())
    return std::nullopt;
  return then(map.inverse(), space_to_depth(root, block->factor()));
}

// In two claims with a Gather of channels between them, for isl takes minutes over a Transpose.
void absorb_order(Draft& draft, TensorId root, const Member& sink, const IndexMap& order) {
  const Shape shape = draft.shape(sink.tensor);
  const Digit channels = required(order.inverse().by_axis(shape))[1];
  if (!channels.size.fixed() || draft.is_exposed(sink.tensor)) throw Abandoned();
  const TensorId blocks = emit(draft, root, required(then(sink.map, order)), shape);
  const Node gather{"", "Gather",      {blocks, draft.add(channels.indices().values())},
                    {}, {{"axis", 1}}, {}};
  draft.substitute(sink.tensor, draft.add(gather, draft.type(root), shape), {root});
  for (const NodeId reader : sink.readers) {
    const Node& node = draft.node(reader);
    if (node.op != "Conv" || node.inputs[0] != sink.tensor) throw Abandoned();
    Variant variant = required(vary(draft, reader, 0, {order, shape}));
    if (!variant.output.map.is_identity()) throw Abandoned();
    variant.node.inputs[0] = blocks;
    variant.inputs[0].reset();
    draft.substitute(node.outputs[0], build(draft, variant), variant.node.inputs);
  }
}

}  // namespace

bool absorb_block_orders(Draft& draft) {
  bool changed = false;
  for (const TensorId root : tensors_in_order(draft)) {
    if (!draft.is_needed(root) || !draft.is_movable(root) || draft.shape(root).size() != 4)
      continue;
    for (const Member& sink : trace(draft, root)) {
      const Shape shape = draft.shape(sink.tensor);
      const auto order =
          sink.is_sink ? to_blocks(draft.shape(root), sink.map, shape) : std::nullopt;
      if (!order || order->is_identity()) continue;
      const bool absorbed = draft.attempt([&] { absorb_order(draft, root, sink, *order); });
      changed |= absorbed;
      if (absorbed) break;
    }
  }
  return changed;
}

bool absorb_pads(Draft& draft) {
  bool changed = false;
  for (const NodeId id : draft.order()) {
    const Node& node = draft.node(id);
    if (node.op != "Conv" && node.op != "AveragePool" && node.op != "Pad") continue;
    if (draft.options().exact && !rounds_exactly(node)) continue;
    const TensorId padded = viewed(draft, node.inputs[0]);
    if (draft.is_present(id) && draft.is_written_by(padded, "Pad"))
      changed |= draft.attempt([&] { absorb_pad(draft, node, draft.node(draft.writer(padded))); });
  }
  return changed;
}

bool absorb_repeats(Draft& draft) {
  bool changed = false;
  for (const NodeId id : draft.order()) {
    const Node& node = draft.node(id);
    if (kind_of(node) != Kind::kElementwise && node.op != "MatMul") continue;
    const auto is_repeated = [&](TensorId input) {
      return draft.is_movable(input) && draft.known(input) == Known::kAtRunTime &&
             origin_of(draft, input).map.has_repeats();
    };
    for (int32_t slot = 0; slot < std::ssize(node.inputs) && draft.is_present(id); ++slot)
      if (is_repeated(node.inputs[slot]))
        changed |= draft.attempt(
            [&] { absorb_repeat(draft, id, slot, origin_of(draft, node.inputs[slot])); });
  }
  return changed;
}

}  // namespace treefold::layout::rewrite
