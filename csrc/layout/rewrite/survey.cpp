#include "layout/rewrite/survey.h"

#include <algorithm>
#include <functional>

#include "layout/operators.h"
#include "layout/rewrite/copy_maps.h"
#include "layout/rewrite/cost.h"

namespace treefold::layout::rewrite {
namespace {

int64_t bytes_of(const Graph& graph, const Node& node, const std::vector<int64_t>& symbols) {
  int64_t bytes = 0;
  for (const TensorId output : node.outputs) {
    if (output == kAbsent) continue;
    const Tensor& tensor = graph.tensors[output];
    if (tensor.shape)
      bytes += value_of(product(*tensor.shape) * element_bytes(tensor.type), symbols);
  }
  return bytes;
}

class Explainer {
 public:
  Explainer(const Graph& graph, const std::vector<Known>& known)
      : graph_(graph),
        known_(known),
        writers_(graph.tensors.size(), kAbsent),
        readers_(graph.tensors.size()) {
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      const Node& node = graph.nodes[id];
      for (const TensorId output : node.outputs)
        if (output != kAbsent) writers_[output] = id;
      for (const auto* tensors : {&node.inputs, &node.captures})
        for (const TensorId input : *tensors)
          if (input != kAbsent && node.op != "Shape") readers_[input].push_back(id);
    }
  }

  [[nodiscard]] std::string blocker(const Node& copy) const {
    if (kind_of(copy) != Kind::kCopy || (copy.op == "Gather" && !moves(graph_, copy)))
      return "its indices have no affine relation";
    if (copy.op == "Concat") return "ONNX cannot write several results into one tensor";
    if (copy.op == "Pad") return "it is not the padding of " + name(nearest(copy, false));
    if (copy_maps(graph_, copy).empty())
      return "its type is not supported, or its sizes or operands are known only at run time";
    const Node* before = nearest(copy, true);
    const Node* after = nearest(copy, false);
    return "between " + (before != nullptr ? name(before) + need(*before) : "an input") + " and " +
           name(after) + (after != nullptr ? need(*after) : "");
  }

 private:
  static std::string name(const Node* node) { return node != nullptr ? node->op : "an output"; }

  static const char* need(const Node& node) {
    switch (kind_of(node)) {
      case Kind::kConvolution:
      case Kind::kPooling:
        return " (channels first)";
      case Kind::kProduct:
        return " (whole matrices, last)";
      case Kind::kSoftmax:
      case Kind::kNormalization:
        return " (fixed axes)";
      case Kind::kUnknown:
        return " (no relation known)";
      default:
        return "";
    }
  }

  // The nearest operator, upstream or downstream, that is not indifferent to layout.
  [[nodiscard]] const Node* nearest(const Node& start, bool upstream) const {
    const Node* at = &start;
    for (;;) {
      NodeId next = kAbsent;
      for (const TensorId tensor : upstream ? at->inputs : at->outputs) {
        if (tensor == kAbsent || known_[tensor] != Known::kAtRunTime) continue;
        if (upstream) next = std::max(next, writers_[tensor]);
        if (!upstream && !readers_[tensor].empty()) next = readers_[tensor].front();
      }
      if (next == kAbsent) return nullptr;
      at = &graph_.nodes[next];
      const Kind kind = kind_of(*at);
      if (kind != Kind::kView && kind != Kind::kElementwise && kind != Kind::kQuantization)
        return at;
    }
  }

  const Graph& graph_;
  const std::vector<Known>& known_;
  std::vector<NodeId> writers_;
  std::vector<std::vector<NodeId>> readers_;
};

// A lookup by indices that depend on the input is work, not a copy.
bool is_copy(const Node& node, const std::vector<Known>& known) {
  const bool is_indexed = node.op == "Gather" || node.op == "GatherND" ||
                          node.op == "GatherElements" || node.op == "ScatterND" ||
                          node.op == "ScatterElements";
  if (!is_indexed) return kind_of(node) == Kind::kCopy;
  return node.input(1) != kAbsent && known[node.inputs[1]] != Known::kAtRunTime;
}

}  // namespace

Survey survey(const Graph& graph, const std::vector<int64_t>& symbols,
              const std::set<TensorId>& unproved, size_t explained) {
  std::vector<Known> known(graph.tensors.size(), Known::kStored);
  for (const TensorId input : graph.inputs) known[input] = Known::kAtRunTime;
  Survey found;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    const Known when = known_after(node, known);
    for (const TensorId output : node.outputs)
      if (output != kAbsent) known[output] = when;
    if (when != Known::kAtRunTime || kind_of(node) == Kind::kView) continue;
    const int64_t bytes = bytes_of(graph, node, symbols);
    found.written_bytes += bytes;
    found.multiply_adds += value_of(multiply_adds(graph, node), symbols);
    if (is_copy(node, known)) found.copies.push_back({id, bytes, ""});
  }
  std::ranges::stable_sort(found.copies, std::greater(), &Copy::bytes);
  const Explainer explainer(graph, known);
  for (Copy& copy : std::span(found.copies).first(std::min(explained, found.copies.size()))) {
    const Node& node = graph.nodes[copy.node];
    copy.blocker = unproved.contains(node.outputs[0])
                       ? "isl did not prove a cheaper form within its limits"
                       : explainer.blocker(node);
  }
  return found;
}

}  // namespace treefold::layout::rewrite
