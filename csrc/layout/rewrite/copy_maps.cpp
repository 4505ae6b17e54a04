#include "layout/rewrite/copy_maps.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>

#include "layout/operators.h"
#include "layout/operators/operands.h"

namespace treefold::layout::rewrite {
namespace {

using operators::fixed;
using operators::NoRelation;
using operators::Operands;
using operators::rank;
using operators::require;
using Maps = std::vector<IndexMap>;

Maps transpose(const Operands& of) {
  std::vector<int64_t> reversed(of.input().size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const auto perm = of.node.attribute("perm", reversed);
  require(std::ranges::is_permutation(perm, reversed));
  return {IndexMap::transposition(of.input(), perm)};
}

Maps slice(const Operands& of) {
  const Shape& input = of.input();
  const auto starts = of.list("starts", 1);
  const auto axes = of.list("axes", 3);
  const auto steps = of.list("steps", 4);
  require(of.output().size() == input.size() && of.graph.list(of.node, "ends", 2));
  require((axes.empty() || axes.size() == starts.size()) &&
          (steps.empty() || steps.size() == starts.size()));
  // Each axis counts as two, so that a step along a symbolic size can be a pick from the second.
  Shape source;
  for (const Size& size : input) source.insert(source.end(), {1, size});
  std::vector<std::optional<Picks>> picks(source.size());
  for (int64_t k = 0; k < std::ssize(starts); ++k) {
    const int32_t axis = operators::axis_of(axes.empty() ? k : axes[k], rank(input));
    const int64_t step = steps.empty() ? 1 : steps[k];
    if (step == 1 && input[axis] == of.output()[axis]) continue;
    const size_t inner = 2 * static_cast<size_t>(axis) + 1;
    if (!input[axis].fixed()) {
      require(0 <= starts[k] && starts[k] < step && divide(input[axis], step) == of.output()[axis]);
      source[inner - 1] = of.output()[axis];
      source[inner] = step;
      picks[inner] = Picks(starts[k], 1, 1);
      continue;
    }
    const int64_t size = input[axis].factor();
    const int64_t count = fixed(of.output()[axis]);
    const int64_t start =
        std::clamp<int64_t>(starts[k] < 0 ? starts[k] + size : starts[k], 0, size - 1);
    require(count == 1 || (-size < step && step < size));
    const Picks taken(start, step, count);
    require(taken.least() >= 0 && taken.most() < size);
    picks[inner] = taken;
  }
  return {IndexMap::selection(source, picks)};
}

Maps split(const Operands& of) {
  const int32_t axis = operators::axis_of(of.number("axis", 0), rank(of.input()));
  Maps maps;
  int64_t start = 0;
  for (int32_t slot = 0; slot < of.outputs(); ++slot) {
    require(of.output(slot).size() == of.input().size());
    const int64_t count = fixed(of.output(slot)[axis]);
    require(start + count <= fixed(of.input()[axis]));
    maps.push_back(IndexMap::selection(of.input(), axis, {start, 1, count}));
    start += count;
  }
  return maps;
}

// Tile and Expand: each axis of the input is repeated whole.
Maps repeat(const Operands& of) {
  Shape input = of.input();
  require(input.size() <= of.output().size());
  input.insert(input.begin(), of.output().size() - input.size(), 1);
  const Shape strides = strides_of(input);
  Digits digits;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    const auto times = divide(of.output()[axis], input[axis]);
    if (!times) throw NoRelation();
    digits.push_back(Digit::repeat(*times));
    digits.push_back(Digit::whole(input[axis], strides[axis]));
  }
  return {IndexMap(digits)};
}

Maps gather(const Operands& of) {
  const int32_t axis = operators::axis_of(of.number("axis", 0), rank(of.input()));
  const int64_t size = fixed(of.input()[axis]);
  require(of.has(1) && fixed(product(of.input(1))) <= kMostPicks);
  std::vector<int64_t> indices = of.list("", 1);
  for (int64_t& index : indices) {
    require(-size <= index && index < size);
    if (index < 0) index += size;
  }
  return {IndexMap::selection(of.input(), axis, Picks(indices))};
}

int64_t border_index(const std::string& mode, int64_t index, int64_t size) {
  if (mode == "edge") return std::clamp<int64_t>(index, 0, size - 1);
  require(-size < index && index < 2 * size - 1);
  if (mode == "wrap") return (index + size) % size;
  require(mode == "reflect");
  return index < size ? std::abs(index) : 2 * (size - 1) - index;
}

Maps pad(const Operands& of) {
  const Shape& input = of.input();
  const auto amounts = pad_amounts(of.graph, of.node);
  if (!amounts) throw NoRelation();
  std::vector<std::optional<Picks>> picks(input.size());
  for (size_t axis = 0; axis < input.size(); ++axis) {
    const int64_t before = (*amounts)[axis];
    const int64_t after = (*amounts)[axis + input.size()];
    if (before == 0 && after == 0) continue;
    const int64_t size = fixed(input[axis]);
    require(size + before + after > 0);
    const Picks plain(-before, 1, size + before + after);
    picks[axis] = plain;
    if (before <= 0 && after <= 0) continue;
    require(before >= 0 && after >= 0 && plain.size() <= kMostPicks);
    std::vector<int64_t> indices = plain.values();
    const std::string mode = of.word("mode", "constant");
    for (int64_t& index : indices) index = border_index(mode, index, size);
    picks[axis] = Picks(indices);
  }
  return {IndexMap::selection(input, picks)};
}

Maps blocks(const Operands& of) {
  const int64_t block = of.number("blocksize", 0);
  const Shape& input = of.input();
  const bool channel_first = of.word("mode", "DCR") == "CRD";
  require(block > 0 && rank(input) == 4);
  if (of.node.op == "DepthToSpace") {
    require(divides(Size(block) * block, input[1]));
    return {depth_to_space(input, block, channel_first)};
  }
  require(!channel_first && divides(block, input[2]) && divides(block, input[3]));
  return {space_to_depth(input, block)};
}

Maps maps_of(const Operands& of) {
  static const std::map<std::string, Maps (*)(const Operands&)> kCopies = {
      {"DepthToSpace", blocks}, {"Expand", repeat},       {"Gather", gather}, {"Pad", pad},
      {"Slice", slice},         {"SpaceToDepth", blocks}, {"Split", split},   {"Tile", repeat},
      {"Transpose", transpose}};
  const auto copy = kCopies.find(of.node.op);
  if (copy == kCopies.end() && kind_of(of.node) != Kind::kView) return {};
  const auto movable = [&](TensorId tensor) { return is_movable(of.graph, tensor); };
  require(movable(of.node.input(0)) && std::ranges::all_of(of.node.outputs, movable));
  const Maps maps =
      copy == kCopies.end() ? Maps{IndexMap::identity(product(of.input()))} : copy->second(of);
  require(std::ssize(maps) == of.outputs());
  for (int32_t slot = 0; slot < of.outputs(); ++slot)
    require(maps[slot].size() == product(of.output(slot)));
  return maps;
}

}  // namespace

bool is_movable(const Graph& graph, TensorId tensor) {
  if (tensor == kAbsent) return false;
  const Tensor& found = graph.tensors[tensor];
  const bool plain = found.type <= ElementType::kUint64 ||
                     (found.type == ElementType::kBfloat16 && graph.opset >= 13);
  return plain && element_bytes(found.type) > 0 && found.shape && product(*found.shape) != 0;
}

std::vector<IndexMap> copy_maps(const Graph& graph, const Node& node) {
  try {
    return maps_of({graph, node});
  } catch (const NoRelation&) {
    return {};
  }
}

std::optional<std::vector<int64_t>> pad_amounts(const Graph& graph, const Node& node) {
  const auto& shape = graph.tensors[node.inputs[0]].shape;
  auto given = graph.list(node, "pads", 1);
  const auto axes = graph.list(node, "", 3);
  if (!shape || !given || !axes) return std::nullopt;
  const int64_t axis_count = std::ssize(*shape);
  if (given->size() != 2 * (axes->empty() ? shape->size() : axes->size())) return std::nullopt;
  if (axes->empty()) return given;
  std::vector<int64_t> amounts(2 * axis_count);
  for (size_t k = 0; k < axes->size(); ++k) {
    const int64_t axis = (*axes)[k] < 0 ? (*axes)[k] + axis_count : (*axes)[k];
    if (axis < 0 || axis >= axis_count) return std::nullopt;
    amounts[axis] = (*given)[k];
    amounts[axis + axis_count] = (*given)[k + axes->size()];
  }
  return amounts;
}

IndexMap depth_to_space(const Shape& source, int64_t block, bool channel_first) {
  const Size channels = quotient(source[1], Size(block) * block);
  if (channel_first)
    return IndexMap::transposition({source[0], channels, block, block, source[2], source[3]},
                                   std::array<int64_t, 6>{0, 1, 4, 2, 5, 3});
  return IndexMap::transposition({source[0], block, block, channels, source[2], source[3]},
                                 std::array<int64_t, 6>{0, 3, 4, 1, 5, 2});
}

IndexMap space_to_depth(const Shape& source, int64_t block) {
  return IndexMap::transposition(
      {source[0], source[1], quotient(source[2], block), block, quotient(source[3], block), block},
      std::array<int64_t, 6>{0, 3, 5, 1, 2, 4});
}

}  // namespace treefold::layout::rewrite
