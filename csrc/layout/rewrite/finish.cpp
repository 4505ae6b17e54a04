#include "layout/rewrite/finish.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "layout/operators.h"
#include "layout/rewrite/regions.h"
#include "layout/rewrite/views.h"

namespace treefold::layout::rewrite {
namespace {

// A constant may grow to this many elements by being repeated; past it, the copy stays.
constexpr double kLargestRepeated = 1 << 16;

class Finisher {
 public:
  explicit Finisher(const Draft& draft)
      : draft_(draft),
        graph_(draft.graph()),
        aliases_(graph_.tensors.size()),
        is_exposed_(graph_.tensors.size()),
        is_fixed_(graph_.tensors.size()) {
    std::iota(aliases_.begin(), aliases_.end(), 0);
    for (TensorId tensor = 0; tensor < std::ssize(aliases_); ++tensor)
      is_fixed_[tensor] = is_exposed_[tensor] = draft.is_exposed(tensor);
    for (const TensorId input : graph_.inputs) is_fixed_[input] = is_exposed_[input] = true;
  }

  Graph run() {
    const std::vector<NodeId> order = draft_.order();
    for (const NodeId id : order) fix_names(draft_.node(id));
    for (const NodeId id : order) place(id);
    for (Node& node : graph_.nodes)
      for (auto* tensors : {&node.inputs, &node.outputs})
        for (TensorId& tensor : *tensors) tensor = alias(tensor);
    add_shape_operands(graph_, is_exposed_);
    sort_nodes(graph_);
    return std::move(graph_);
  }

 private:
  struct Folded {
    Origin origin;
    TensorId tensor;
  };

  [[nodiscard]] TensorId alias(TensorId tensor) const {
    while (tensor != kAbsent && tensor < std::ssize(aliases_) && aliases_[tensor] != tensor)
      tensor = aliases_[tensor];
    return tensor;
  }

  void fix_names(const Node& node) {
    for (const TensorId captured : node.captures) is_fixed_[captured] = true;
    if (!draft_.options().keep.contains(node.origin)) return;
    for (const auto* tensors : {&node.inputs, &node.outputs})
      for (const TensorId tensor : *tensors)
        if (tensor != kAbsent) is_fixed_[tensor] = true;
  }

  void place(NodeId id) {
    Node node = draft_.node(id);
    // A Split goes on writing the parts that now come from elsewhere, to no one.
    for (TensorId& output : node.outputs)
      if (output != kAbsent && draft_.writer(output) != id)
        output = graph_.add({"", draft_.type(output), draft_.shape(output), {}});
    const bool is_view = draft_.is_view(id);
    if (is_view && !is_expressible(draft_, node.outputs[0])) return;  // only views read it
    const bool is_changed = draft_.is_new(id) || (is_view && must_change(node));
    const bool is_unwanted = node.outputs.size() == 1 && is_breach(graph_, node, draft_.options());
    if ((is_changed || is_unwanted) && fold(node.outputs[0])) return;
    if (is_changed && is_view) {
      place_view(node);
      return;
    }
    graph_.nodes.push_back(std::move(node));
  }

  // Whether one of the model's own views is to be joined with the one before it, or replaced.
  [[nodiscard]] bool must_change(const Node& view) const {
    if (view_source(draft_, view.outputs[0]) == kAbsent) return false;
    if (!is_expressible(draft_, view.inputs[0])) return true;
    const NodeId before = draft_.writer(view.inputs[0]);
    const Options& options = draft_.options();
    return options.avoid.contains(view.op) || views_.contains(view.inputs[0]) ||
           (draft_.is_view(before) &&
            std::ssize(draft_.shape(view.inputs[0])) > options.max_rank) ||
           (before == kAbsent && std::ssize(draft_.shape(view.inputs[0])) > options.max_rank);
  }

  bool fold(TensorId tensor) {
    if (!draft_.is_movable(tensor) || draft_.is_exposed(tensor)) return false;
    if (draft_.known(tensor) != Known::kStored) return false;
    const Origin origin = origin_of(draft_, tensor);
    const Tensor& source = graph_.tensors[origin.root];
    const double largest = std::max(typical(product(draft_.shape(origin.root))), kLargestRepeated);
    if (!source.data || !origin.map.size().fixed() || typical(origin.map.size()) > largest)
      return false;
    std::vector<Folded>& siblings = folded_[origin.root];
    if (siblings.empty()) siblings.push_back({origin_of(draft_, origin.root), origin.root});
    const auto same = std::ranges::find_if(siblings, [&](const Folded& other) {
      return other.origin.map == origin.map && draft_.shape(other.tensor) == draft_.shape(tensor);
    });
    if (same != siblings.end() && !is_fixed_[tensor]) {
      aliases_[tensor] = same->tensor;
    } else {
      graph_.tensors[tensor].data = copied(*source.data, element_bytes(source.type), origin.map);
      siblings.push_back({origin, tensor});
    }
    return true;
  }

  void place_view(const Node& view) {
    const TensorId output = view.outputs[0];
    const Shape shape = draft_.shape(output);
    const TensorId base = viewed(draft_, output);
    views_.insert(output);
    // The first tensor with these elements and this shape serves for all.
    std::vector<TensorId>& shapes = shapes_.try_emplace(base, 1, base).first->second;
    const auto same =
        std::ranges::find(shapes, shape, [this](TensorId t) { return draft_.shape(t); });
    if (same == shapes.end()) {
      shapes.push_back(output);
      const std::string name = view.op == "Reshape" ? view.name : "";
      graph_.nodes.push_back({name, "Reshape", {view_source(draft_, output)}, {output}, {}, {}});
      return;
    }
    const TensorId first = alias(*same);
    const bool is_stored = graph_.tensors[first].data || draft_.writer(first) == kAbsent;
    const bool gains_name =
        graph_.tensors[first].name.empty() && !graph_.tensors[output].name.empty();
    if (!is_fixed_[first] && !is_stored && (is_fixed_[output] || gains_name))
      aliases_[first] = output;
    else if (!is_fixed_[output])
      aliases_[output] = first;
    else
      graph_.nodes.push_back({"",
                              draft_.options().avoid.contains("Identity") ? "Reshape" : "Identity",
                              {first},
                              {output},
                              {},
                              {}});
  }

  const Draft& draft_;
  Graph graph_;
  std::vector<TensorId> aliases_;
  std::vector<bool> is_exposed_;
  std::vector<bool> is_fixed_;  // it must be there, under its own name
  std::set<TensorId> views_;    // the outputs of the views that changed
  std::map<TensorId, std::vector<TensorId>> shapes_;
  std::map<TensorId, std::vector<Folded>> folded_;
};

}  // namespace

Graph finish(const Draft& draft) { return Finisher(draft).run(); }

void sort_nodes(Graph& graph) {
  std::map<TensorId, NodeId> writers;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id)
    for (const TensorId output : graph.nodes[id].outputs)
      if (output != kAbsent) writers[output] = id;
  const auto writer = [&](TensorId t) { return writers.contains(t) ? writers.at(t) : kAbsent; };
  const auto needs = [&](NodeId id) {
    std::vector<NodeId> found;
    for (const auto* tensors : {&graph.nodes[id].inputs, &graph.nodes[id].captures})
      for (const TensorId tensor : *tensors) found.push_back(writer(tensor));
    return found;
  };
  std::set<NodeId> needed;
  std::vector<NodeId> order;
  for (const TensorId output : graph.outputs) visit(writer(output), needs, needed, order);
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id)
    if (may_have_effects(graph.nodes[id])) visit(id, needs, needed, order);
  order.clear();
  std::set<NodeId> seen;
  for (const NodeId id : needed) visit(id, needs, seen, order);
  std::vector<Node> sorted;
  sorted.reserve(order.size());
  for (const NodeId id : order) sorted.push_back(std::move(graph.nodes[id]));
  graph.nodes = std::move(sorted);
}

}  // namespace treefold::layout::rewrite
