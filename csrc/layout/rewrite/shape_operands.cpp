#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "layout/operators.h"
#include "layout/rewrite/finish.h"
#include "layout/rewrite/views.h"

namespace treefold::layout::rewrite {
namespace {

class Completer {
 public:
  Completer(Graph& graph, const std::vector<bool>& is_exposed) : graph_(graph) {
    for (const TensorId input : graph.inputs) note_symbols(input, earlier_homes_);
    for (const Node& node : graph.nodes) {
      const bool slides = hands_on_sizes(node);
      for (const TensorId output : node.outputs)
        if (output != kAbsent && output < std::ssize(is_exposed) && (slides || is_exposed[output]))
          note_symbols(output, homes_);
    }
  }

  void run() {
    std::set<TensorId> present(graph_.inputs.begin(), graph_.inputs.end());
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const bool lacks_operand = node.inputs.size() == 1 && node.origin == kAbsent;
      if (node.op == "Shape" && !present.contains(node.inputs[0]) && is_computed(node.inputs[0]))
        restate_shape(node);
      else if (lacks_operand && node.op == "Reshape")
        complete_reshape(node);
      else if (lacks_operand && (node.op == "Expand" || node.op == "Tile"))
        complete_repeat(node);
      present.insert(node.outputs.begin(), node.outputs.end());
      for (const TensorId output : node.outputs)
        if (output != kAbsent) note_symbols(output, earlier_homes_);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  using Homes = std::map<Symbol, std::pair<TensorId, int64_t>>;  // a tensor, and its axis

  [[nodiscard]] Shape shape(TensorId id) const {
    return graph_.tensors[id].shape.value_or(Shape{});
  }

  [[nodiscard]] bool is_computed(TensorId id) const {
    return graph_.tensors[id].shape && !graph_.tensors[id].data;
  }

  void note_symbols(TensorId tensor, Homes& homes) const {
    const Shape sizes = shape(tensor);
    for (int64_t axis = 0; axis < std::ssize(sizes); ++axis)
      if (sizes[axis].symbols().size() == 1)
        homes.try_emplace(sizes[axis].symbols()[0], tensor, axis);
  }

  void restate_shape(Node& node) {
    const Shape sizes = shape(node.inputs[0]);
    const int64_t rank = std::ssize(sizes);
    const auto bound = [&](const std::string& key, int64_t fallback) {
      const int64_t given = node.attribute(key, fallback);
      return std::clamp<int64_t>(given < 0 ? given + rank : given, 0, rank);
    };
    const int64_t start = bound("start", 0);
    const Shape part(sizes.begin() + start, sizes.begin() + std::max(start, bound("end", rank)));
    node = {"", "Identity", {integers(part)}, node.outputs, {}, {}};
  }

  void complete_reshape(Node& node) {
    const auto [from, to, unsqueezed, squeezed] =
        required(align_symbols(shape(node.inputs[0]), shape(node.outputs[0]), graph_.opset));
    const ElementType type = graph_.tensors[node.inputs[0]].type;
    const TensorId output = node.outputs[0];
    if (!unsqueezed.empty()) {
      const TensorId padded = graph_.add({"", type, from, {}});
      graph_.nodes.push_back(unit_axes("Unsqueeze", node.inputs[0], padded, unsqueezed));
      node.inputs[0] = padded;
    }
    node.inputs.push_back(integers(reshape_operand(node, from, to)));
    if (squeezed.empty()) return;
    const TensorId padded = node.outputs[0] = graph_.add({"", type, to, {}});
    graph_.nodes.push_back(std::exchange(node, unit_axes("Squeeze", padded, output, squeezed)));
  }

  // A lone symbolic size is -1. Of several, one that the input has at the same axis is 0.
  Shape reshape_operand(Node& node, const Shape& from, const Shape& to) const {
    const bool is_lone = std::ranges::count(to, false, &Size::fixed) == 1;
    Shape sizes = to;
    for (size_t axis = 0; axis < to.size(); ++axis) {
      if (to[axis].fixed()) continue;
      if (is_lone)
        sizes[axis] = -1;
      else if (axis < from.size() && to[axis] == from[axis])
        sizes[axis] = 0;
    }
    if (fixed_sizes(sizes) || graph_.opset < 14) return sizes;
    node.attributes["allowzero"] = 1;
    return to;
  }

  Node unit_axes(const std::string& op, TensorId input, TensorId output,
                 const std::vector<int64_t>& axes) {
    if (graph_.opset < 13) return {"", op, {input}, {output}, {{"axes", axes}}, {}};
    return {"", op, {input, constant(axes)}, {output}, {}, {}};
  }

  void complete_repeat(Node& node) {
    const Shape from = shape(node.inputs[0]);
    Shape times = shape(node.outputs[0]);
    for (size_t axis = 0; axis < times.size(); ++axis)
      times[axis] = quotient(times[axis], from[axis]);
    node.inputs.push_back(integers(times));
  }

  TensorId integers(const Shape& sizes) {
    if (const auto numbers = fixed_sizes(sizes)) return constant(*numbers);
    std::vector<TensorId> parts;
    for (const Size& size : sizes) {
      TensorId part = size.fixed() || size.factor() != 1 ? constant({size.factor()}) : kAbsent;
      for (const Symbol symbol : size.symbols())
        part = part == kAbsent ? value(symbol) : compute("Mul", {value(symbol), part}, 1);
      parts.push_back(part);
    }
    return parts.size() == 1 ? parts[0] : compute("Concat", parts, std::ssize(parts));
  }

  TensorId value(Symbol symbol) {
    const Homes& homes = earlier_homes_.contains(symbol) ? earlier_homes_ : homes_;
    const auto home = homes.find(symbol);
    if (home == homes.end()) throw std::logic_error("no tensor has the size of a symbol");
    const auto [tensor, axis] = home->second;
    const TensorId sizes = compute("Shape", {tensor}, std::ssize(shape(tensor)));
    const TensorId size = compute("Gather", {sizes, constant({axis})}, 1);
    const int64_t factor = shape(tensor)[axis].factor();
    return factor == 1 ? size : compute("Div", {size, constant({factor})}, 1);
  }

  TensorId constant(const std::vector<int64_t>& values) {
    if (!constants_.contains(values)) constants_[values] = graph_.add_integers(values);
    return constants_[values];
  }

  TensorId compute(const std::string& op, const std::vector<TensorId>& inputs, int64_t length) {
    const auto [entry, is_new] = computed_.try_emplace({op, inputs});
    if (!is_new) return entry->second;
    entry->second = graph_.add({"", ElementType::kInt64, Shape{length}, {}});
    graph_.nodes.push_back({"", op, inputs, {entry->second}, {}, {}});
    if (op == "Concat") graph_.nodes.back().attributes["axis"] = 0;
    return entry->second;
  }

  Graph& graph_;
  Homes earlier_homes_;  // before the node in hand, so that none of them waits for it
  Homes homes_;
  std::map<std::vector<int64_t>, TensorId> constants_;
  std::map<std::pair<std::string, std::vector<TensorId>>, TensorId> computed_;
};

}  // namespace

void add_shape_operands(Graph& graph, const std::vector<bool>& is_exposed) {
  Completer(graph, is_exposed).run();
}

}  // namespace treefold::layout::rewrite
