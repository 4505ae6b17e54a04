// A Slice along an axis of symbolic size has no index map, for it is cut short where the axis is.
// Two of them along different axes are still one Slice.
#include <algorithm>
#include <array>
#include <set>

#include "layout/rewrite/passes.h"
#include "layout/rewrite/regions.h"

namespace treefold::layout::rewrite {
namespace {

using Bounds = std::array<std::vector<int64_t>, 4>;  // starts, ends, axes and steps

Bounds bounds_of(const Draft& draft, const Node& node) {
  const auto list = [&](const std::string& key, size_t slot) {
    return required(draft.graph().list(node, key, slot));
  };
  Bounds bounds = {list("starts", 1), list("ends", 2), list("axes", 3), list("steps", 4)};
  auto& [starts, ends, axes, steps] = bounds;
  while (axes.size() < starts.size()) axes.push_back(std::ssize(axes));
  steps.resize(starts.size(), 1);
  for (int64_t& axis : axes) axis += axis < 0 ? std::ssize(draft.shape(node.inputs[0])) : 0;
  return bounds;
}

void merge_slice(Draft& draft, const Node& first, const Node& second) {
  if (draft.shape(first.outputs[0]) != draft.shape(second.inputs[0])) throw Abandoned();
  Bounds all = bounds_of(draft, first);
  const Bounds more = bounds_of(draft, second);
  if (std::ranges::find_first_of(all[2], more[2]) != all[2].end()) throw Abandoned();
  for (size_t k = 0; k < all.size(); ++k)
    all[k].insert(all[k].end(), more[k].begin(), more[k].end());
  Node both = second;
  both.inputs = {first.inputs[0]};
  if (draft.graph().opset < 10) {
    both.attributes = {{"starts", all[0]}, {"ends", all[1]}, {"axes", all[2]}};
  } else {
    for (const auto& list : all) both.inputs.push_back(draft.add(list));
  }
  const TensorId output = second.outputs[0];
  draft.substitute(output, draft.add(both, draft.type(output), draft.shape(output)),
                   {first.inputs[0]});
}

}  // namespace

bool merge_slices(Draft& draft) {
  bool changed = false;
  for (const NodeId id : draft.order()) {
    if (draft.node(id).op != "Slice" || !draft.is_present(id)) continue;
    const TensorId source = viewed(draft, draft.node(id).inputs[0]);
    if (!draft.is_written_by(source, "Slice")) continue;
    const NodeId first = draft.writer(source);
    // The first goes only if all that read it take it over.
    changed |= draft.attempt([&] {
      for (const NodeId reader : std::set(draft.readers(draft.node(id).inputs[0])))
        if (draft.node(reader).op == "Slice" &&
            draft.node(reader).inputs[0] == draft.node(id).inputs[0])
          merge_slice(draft, draft.node(first), draft.node(reader));
    });
  }
  return changed;
}

}  // namespace treefold::layout::rewrite
