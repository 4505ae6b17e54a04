// Copies that their reader can do in passing: padding and repeating.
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

}  // namespace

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
