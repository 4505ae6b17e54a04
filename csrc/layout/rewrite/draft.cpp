#include "layout/rewrite/draft.h"

#include <algorithm>
#include <utility>

#include "layout/operators.h"
#include "layout/rewrite/copy_maps.h"
#include "layout/rewrite/fusion.h"
#include "layout/rewrite/regions.h"
#include "layout/rewrite/views.h"

namespace treefold::layout::rewrite {
namespace {

// The tensors of which some node reads the elements, or that are outputs.
std::vector<bool> read_in_full(const Graph& graph) {
  std::vector<bool> read(graph.tensors.size());
  for (const TensorId output : graph.outputs) read[output] = true;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_read = [&](TensorId output) { return output != kAbsent && read[output]; };
    if (node->op == "Shape" || std::ranges::none_of(node->outputs, is_read)) continue;
    for (const TensorId input : node->inputs)
      if (input != kAbsent) read[input] = true;
  }
  return read;
}

std::set<Symbol> symbols_of(const Graph& graph, TensorId tensor) {
  std::set<Symbol> symbols;
  if (tensor == kAbsent) return symbols;
  for (const Size& size : graph.tensors[tensor].shape.value_or(Shape{}))
    symbols.insert(size.symbols().begin(), size.symbols().end());
  return symbols;
}

// Those that a Shape asks for, or that any node but a Pad writes.
std::set<Symbol> wanted_symbols(const Graph& graph) {
  std::set<Symbol> wanted;
  for (const Node& node : graph.nodes) {
    if (node.op == "Pad") continue;
    for (const TensorId tensor : node.op == "Shape" ? node.inputs : node.outputs)
      wanted.merge(symbols_of(graph, tensor));
  }
  return wanted;
}

}  // namespace

Draft::Draft(const Graph& graph, Options options)
    : graph_(graph),
      options_(std::move(options)),
      links_(graph.tensors.size()),
      originals_(static_cast<NodeId>(graph.nodes.size())),
      spare_packing_(affordable_packing(graph, options_.symbols)),
      prover_(options_.operation_limit) {
  graph_.nodes.clear();
  for (const Tensor& tensor : graph.tensors)
    known_.push_back(tensor.data ? Known::kStored : Known::kByShapes);
  for (const TensorId input : graph.inputs) known_[input] = Known::kAtRunTime;
  const std::vector<bool> read = read_in_full(graph);
  for (const Node& original : graph.nodes) {
    const NodeId id = enter(original);
    // Should the tensor go, its shape can be had from others.
    if (original.op == "Shape" && read[original.inputs[0]] && is_movable(original.inputs[0]))
      entries_[id].reads.clear();
    for (const TensorId output : original.outputs) {
      if (output == kAbsent) continue;
      links_[output].writer = id;
      known_[output] = known_after(original, known_);
    }
  }
  for (const TensorId output : graph.outputs) expose(output);
  for (NodeId id = 0; id < originals_; ++id)
    if (may_have_effects(node(id))) count_use(id, 1);
  expose_sources_of_symbols(graph);
  for (NodeId id = 0; id < originals_; ++id) {
    if (!is_present(id) || is_view(id)) continue;
    if (is_fusable(*this, id)) fusable_.insert(node(id).origin);
    if (copies_integers(*this, id)) fusable_copies_.push_back(id);
  }
}

// The first tensor with a symbol is where later nodes can read its value. Its writer may be
// rewritten even so if it hands on its sizes, or is a Pad whose size nothing else has or asks for.
void Draft::expose_sources_of_symbols(const Graph& original) {
  std::set<Symbol> unseen = wanted_symbols(original);
  const auto has_new_symbol = [&](TensorId tensor) {
    size_t found = 0;
    for (const Symbol symbol : symbols_of(graph_, tensor)) found += unseen.erase(symbol);
    return found > 0;
  };
  for (const TensorId input : graph_.inputs) has_new_symbol(input);
  for (NodeId id = 0; id < originals_; ++id) {
    for (const TensorId output : node(id).outputs) {
      if (output == kAbsent || !is_needed(output) || !has_new_symbol(output)) continue;
      if (!hands_on_sizes(node(id))) expose(output);
      entries_[id].maps.emplace();  // a new Expand would have to be told the size that this finds
    }
  }
}

bool Draft::is_movable(TensorId tensor) const { return rewrite::is_movable(graph_, tensor); }

bool Draft::is_written_by(TensorId tensor, const std::string& op) const {
  return writer(tensor) != kAbsent && node(writer(tensor)).op == op;
}

bool Draft::is_view(NodeId id) const {
  return id != kAbsent && kind_of(node(id)) == Kind::kView && !maps(id).empty();
}

const std::vector<IndexMap>& Draft::maps(NodeId id) const {
  const Entry& entry = entries_[id];
  if (!entry.maps) {
    entry.maps = copy_maps(graph_, entry.node);
    // Indices without a relation would spoil every proof that they got into.
    const bool has_table = entry.node.op == "Gather" && !is_new(id) && !entry.maps->empty() &&
                           std::ranges::any_of(entry.maps->front().digits(), &Digit::is_table);
    if (has_table && !moves(graph_, entry.node)) entry.maps->clear();
  }
  return *entry.maps;
}

std::vector<NodeId> Draft::order() const {
  const auto needs = [this](NodeId id) {
    std::vector<NodeId> writers;
    for (const TensorId input : entries_[id].reads) writers.push_back(writer(input));
    return writers;
  };
  std::set<NodeId> seen;
  std::vector<NodeId> found;
  for (NodeId id = 0; id < std::ssize(entries_); ++id)
    if (is_present(id)) visit(id, needs, seen, found);
  return found;
}

TensorId Draft::add(Tensor constant) {
  links_.emplace_back();
  known_.push_back(Known::kStored);
  return graph_.add(std::move(constant));
}

TensorId Draft::add(const std::vector<int64_t>& integers) {
  links_.emplace_back();
  known_.push_back(Known::kStored);
  return graph_.add_integers(integers);
}

TensorId Draft::add(Node node, ElementType type, Shape shape) {
  const bool symbolic = !product(shape).fixed();
  const TensorId output = add(Tensor{"", type, std::move(shape), {}});
  node.outputs = {output};
  known_[output] =
      std::max(known_after(node, known_), symbolic ? Known::kByShapes : Known::kStored);
  links_[output].writer = enter(std::move(node));
  return output;
}

TensorId Draft::reshape(TensorId tensor, const Shape& shape) {
  if (shape == this->shape(tensor)) return tensor;
  if (!is_movable(tensor)) throw Abandoned();
  return add({"", "Reshape", {tensor}, {}, {}, {}}, type(tensor), shape);
}

void Draft::claim(TensorId before, TensorId after, std::vector<TensorId> leaves, bool swapped) {
  Expression old_form = expression(before, leaves);
  Expression new_form = expression(reshape(after, shape(before)), leaves);
  claims_.push_back({std::move(leaves), std::move(old_form), std::move(new_form), swapped});
}

void Draft::redefine(TensorId tensor, TensorId equal) {
  if (!is_movable(tensor)) throw Abandoned();
  edits_.push_back({tensor, writer(tensor)});
  set_writer(tensor, enter({"", "Reshape", {equal}, {tensor}, {}, {}}));
}

void Draft::substitute(TensorId tensor, TensorId equal, std::vector<TensorId> leaves,
                       bool swapped) {
  claim(tensor, equal, std::move(leaves), swapped);
  redefine(tensor, equal);
}

bool Draft::attempt(const std::function<void()>& change) {
  const size_t edits = edits_.size();
  const size_t claims = claims_.size();
  Cost outer = std::exchange(change_, {});
  bool kept = false;
  if (depth_++ == 0) first_attempted_ = static_cast<NodeId>(entries_.size());
  try {
    change();
    kept = change_.is_gain();
  } catch (const Abandoned&) {
    kept = false;
  }
  --depth_;
  kept = kept && (depth_ > 0 || (suits_runtimes() && prove_claims()));
  if (kept) outer.add(change_);
  for (; !kept && edits_.size() > edits; edits_.pop_back())
    set_writer(edits_.back().tensor, edits_.back().writer);
  if (!kept || depth_ == 0) claims_.resize(claims);
  if (depth_ == 0) edits_.clear();
  if (depth_ == 0 && kept) {
    std::erase_if(fusable_copies_, [this](NodeId id) { return !is_present(id); });
    spare_packing_ = std::max(spare_packing_ - change_.packed, 0.0);
  }
  change_ = depth_ > 0 ? std::move(outer) : Cost{};
  return kept;
}

// What the attempt's nodes read and write, with all views of those.
std::set<TensorId> Draft::touched() const {
  std::vector<TensorId> pending;
  for (NodeId id = first_attempted_; id < std::ssize(entries_); ++id) {
    if (!is_present(id)) continue;
    pending.insert(pending.end(), entries_[id].reads.begin(), entries_[id].reads.end());
    pending.push_back(node(id).outputs[0]);
  }
  std::set<TensorId> found;
  while (!pending.empty()) {
    const TensorId tensor = pending.back();
    pending.pop_back();
    if (!found.insert(tensor).second) continue;
    for (const NodeId reader : readers(tensor))
      if (is_view(reader)) pending.push_back(node(reader).outputs[0]);
  }
  return found;
}

// Runtimes copy quantised tensors as integers, and move their Transposes on. So such a copy may
// go, or join others in fewer Transposes or Slices. Any other change is slower, or breaks a fusion.
bool Draft::unfuses_copies() const {
  if (std::ranges::all_of(fusable_copies_, [this](NodeId id) { return is_present(id); }))
    return false;
  for (NodeId id = first_attempted_; id < std::ssize(entries_); ++id) {
    const Node& added = node(id);
    if (!is_present(id) || kind_of(added) != Kind::kCopy) continue;
    if (added.op == "Concat" || added.op == "Pad") continue;  // the model's own, in another layout
    if (known(added.outputs[0]) != Known::kAtRunTime) continue;
    if ((added.op != "Transpose" && added.op != "Slice") || change_.copies >= 0) return true;
  }
  return false;
}

bool Draft::suits_runtimes() const {
  const auto is_unfused = [this](NodeId id) {
    return id != kAbsent && is_present(id) && fusable_.contains(node(id).origin) &&
           !is_fusable(*this, id);
  };
  const auto unfuses = [&](TensorId tensor) {
    return is_unfused(writer(viewed(*this, tensor))) ||
           std::ranges::any_of(readers(tensor), is_unfused);
  };
  const auto can_be_written = [this](TensorId tensor) {
    const auto only_views = [&](NodeId id) { return is_view(id) && node(id).inputs[0] == tensor; };
    const bool must_exist = is_exposed(tensor) || !std::ranges::all_of(readers(tensor), only_views);
    return !must_exist || is_expressible(*this, tensor);
  };
  const std::set<TensorId> tensors = touched();
  if (!std::ranges::all_of(tensors, can_be_written)) return false;
  // What the user asks for comes before speed.
  return change_.mends_breach() || (change_.packed <= spare_packing_ && !unfuses_copies() &&
                                    std::ranges::none_of(tensors, unfuses));
}

bool Draft::prove_claims() {
  const auto proved = [this](const Claim& claim) { return prover_.proves(graph_, claim); };
  if (std::ranges::all_of(claims_, proved)) {
    proofs_ += std::ssize(claims_);
    return true;
  }
  ++failed_proofs_;
  for (const Claim& claim : claims_)
    for (const Node* replaced : claim.before.nodes) unproved_.insert(replaced->outputs[0]);
  return false;
}

NodeId Draft::enter(Node node) {
  std::vector<TensorId> reads = node.inputs;
  reads.insert(reads.end(), node.captures.begin(), node.captures.end());
  std::erase(reads, kAbsent);
  entries_.push_back({std::move(node), std::move(reads), 0, {}});
  return static_cast<NodeId>(entries_.size() - 1);
}

void Draft::expose(TensorId tensor) {
  links_[tensor].exposed = true;
  if (links_[tensor].uses++ == 0) count_use(writer(tensor), 1);
}

// One more, or one fewer, of a node's outputs is needed.
void Draft::count_use(NodeId id, int32_t change) {
  const int32_t turning = change > 0 ? 1 : 0;
  for (std::vector<NodeId> pending = {id}; !pending.empty();) {
    const NodeId next = pending.back();
    pending.pop_back();
    if (next == kAbsent) continue;
    Entry& entry = entries_[next];
    entry.needed_outputs += change;
    if (entry.needed_outputs != turning) continue;
    if (depth_ > 0) {
      change_.add(graph_, entry.node, known_after(entry.node, known_), options_, change);
      change_.packed += change * packed_each_run(graph_, entry.node, known_);
    }
    for (const TensorId input : entry.reads) {
      Links& links = links_[input];
      if (change > 0)
        links.readers.insert(next);
      else
        links.readers.erase(next);
      links.uses += change;
      if (links.uses == turning) pending.push_back(links.writer);
    }
  }
}

void Draft::set_writer(TensorId tensor, NodeId id) {
  const NodeId before = std::exchange(links_[tensor].writer, id);
  if (!is_needed(tensor)) return;
  count_use(id, 1);
  count_use(before, -1);
}

Expression Draft::expression(TensorId result, const std::vector<TensorId>& leaves) const {
  const auto source = [&](TensorId tensor) {
    return tensor == kAbsent || std::ranges::count(leaves, tensor) > 0 ? kAbsent : writer(tensor);
  };
  std::set<NodeId> seen;
  const auto needs = [&](NodeId id) {
    if (seen.size() > 1024) throw Abandoned();
    const Node& found = node(id);
    const bool has_one_source =
        kind_of(found) == Kind::kView || (kind_of(found) == Kind::kCopy && found.op != "Concat");
    std::vector<NodeId> writers;
    for (const TensorId input :
         std::span(found.inputs).first(has_one_source ? 1 : found.inputs.size()))
      writers.push_back(source(input));
    return writers;
  };
  std::vector<NodeId> ids;
  visit(source(result), needs, seen, ids);
  Expression found{{}, result};
  for (const NodeId id : ids) found.nodes.push_back(&node(id));
  return found;
}

bool may_have_effects(const Node& node) { return node.op.find("::") != std::string::npos; }

bool hands_on_sizes(const Node& node) {
  return kind_of(node) == Kind::kConvolution || kind_of(node) == Kind::kPooling ||
         (node.op == "Slice" && node.origin != kAbsent);
}

void visit(NodeId start, const std::function<std::vector<NodeId>(NodeId)>& needs,
           std::set<NodeId>& seen, std::vector<NodeId>& order) {
  std::vector<std::pair<NodeId, bool>> stack = {{start, false}};  // and whether its needs are met
  while (!stack.empty()) {
    const auto [id, ready] = stack.back();
    stack.pop_back();
    if (ready) order.push_back(id);
    if (id == kAbsent || !seen.insert(id).second) continue;
    stack.emplace_back(id, true);
    const std::vector<NodeId> needed = needs(id);
    for (auto other = needed.rbegin(); other != needed.rend(); ++other)
      stack.emplace_back(*other, false);
  }
}

}  // namespace treefold::layout::rewrite
