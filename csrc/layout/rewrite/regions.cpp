#include "layout/rewrite/regions.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "layout/rewrite/passes.h"
#include "layout/rewrite/steps.h"

namespace treefold::layout::rewrite {
namespace {

constexpr size_t kMostMembers = 256;
constexpr size_t kMostBases = 4;
constexpr int32_t kTanglingDepth = 5;

class RegionTracer {
 public:
  RegionTracer(const Draft& draft, TensorId root, int32_t deepest)
      : draft_(draft), deepest_(deepest) {
    add({root, IndexMap::identity(product(draft.shape(root))), {}, 0, {}});
    for (int32_t index = 0; index < std::ssize(members_); ++index)
      for (const NodeId reader : draft.readers(members_[index].tensor))
        if (members_.size() < kMostMembers && !inside_.contains(reader) && enter(reader, index))
          inside_.insert(reader);
    for (Member& member : members_) {
      for (const NodeId reader : draft.readers(member.tensor))
        if (!inside_.contains(reader) || !moves(reader, member.tensor))
          member.readers.push_back(reader);
      member.is_sink = !member.readers.empty() || draft.is_exposed(member.tensor);
    }
  }

  std::vector<Member> take() { return std::move(members_); }

 private:
  // Whether the node copies the tensor, and takes no other operand from it.
  [[nodiscard]] bool moves(NodeId id, TensorId tensor) const {
    const Node& node = draft_.node(id);
    return node.op == "Concat" ||
           (node.input(0) == tensor && std::ranges::count(node.inputs, tensor) == 1);
  }

  void add(Member member) {
    indices_[member.tensor] = static_cast<int32_t>(members_.size());
    members_.push_back(std::move(member));
  }

  bool enter(NodeId id, int32_t parent) {
    const Node& node = draft_.node(id);
    if (node.op == "Concat") return enter_concat(node);
    const int32_t depth = members_[parent].depth + (draft_.is_view(id) ? 0 : 1);
    if (draft_.maps(id).empty() || !moves(id, members_[parent].tensor) || depth > deepest_)
      return false;
    std::vector<Member> outputs;
    for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
      const TensorId output = node.outputs[slot];
      if (draft_.writer(output) != id || !draft_.is_needed(output)) continue;
      auto map = then(members_[parent].map, draft_.maps(id)[slot]);
      if (!map) return false;
      // Axes that are cut across one another nest divisions in the proof, which isl finds hard.
      const bool tangles = (node.op == "Transpose" || node.op == "Gather") &&
                           std::ranges::any_of(map->digits(), &Digit::is_table);
      const int32_t reached = depth + (tangles ? kTanglingDepth : 0);
      if (reached > deepest_) return false;
      outputs.push_back({output, *std::move(map), {parent}, reached, {}});
    }
    for (Member& output : outputs) add(std::move(output));
    return true;
  }

  bool enter_concat(const Node& node) {
    Member joined{node.outputs[0], {}, {}, 0, {}};
    std::vector<IndexMap> maps;
    for (const TensorId input : node.inputs) {
      const auto found = indices_.find(input);
      if (found == indices_.end()) return false;
      joined.parents.push_back(found->second);
      joined.depth = std::max(joined.depth, members_[found->second].depth + 1);
      maps.push_back(members_[found->second].map);
    }
    const auto axis = concat_axis(draft_, node);
    if (!axis || joined.depth > deepest_) return false;
    auto map = concatenation(maps, axis->outer, axis->inner);
    if (!map) return false;
    joined.map = *std::move(map);
    add(std::move(joined));
    return true;
  }

  const Draft& draft_;
  int32_t deepest_;
  std::vector<Member> members_;
  std::map<TensorId, int32_t> indices_;
  std::set<NodeId> inside_;
};

class Simplifier {
 public:
  Simplifier(Draft& draft, std::vector<Member> members)
      : draft_(draft), members_(std::move(members)), spent_(members_.size()) {}

  void run() {
    // What cannot be made from the root keeps its writer, and so needs its parents.
    for (auto member = members_.rbegin(); member + 1 != members_.rend(); ++member)
      if (member->is_sink && !from(members_[0], *member))
        for (const int32_t parent : member->parents) members_[parent].is_sink = true;
    for (size_t index = 1; index < members_.size(); ++index) {
      spent_[index] = spent_on(members_[index]);
      if (members_[index].is_sink) improve(index);
    }
  }

 private:
  struct Way {
    TensorId base;
    Steps steps;
  };

  [[nodiscard]] std::optional<Way> from(const Member& base, const Member& sink) const {
    std::optional<IndexMap> map;
    if (base.map == sink.map)
      map = IndexMap::identity(sink.map.size());
    else if (base.map.is_bijective())
      map = then(base.map.inverse(), sink.map);
    if (!map) return std::nullopt;
    auto steps = plan_steps(draft_, base.tensor, *map, draft_.shape(sink.tensor));
    return steps ? std::optional(Way{base.tensor, *std::move(steps)}) : std::nullopt;
  }

  // The effort on the way from the nearest sinks above. A way that must not stay, and
  // one through a Split, which can only go as a whole, cost more than any other.
  [[nodiscard]] double spent_on(const Member& member) const {
    const NodeId id = draft_.writer(member.tensor);
    const Node& node = draft_.node(id);
    if (node.op == "Split" || is_breach(draft_.graph(), node, draft_.options()))
      return kUnaffordable;
    // Of two ways that write as much, the one with fewer copies wins.
    const double effort = typical(member.map.size()) * slowness(node, draft_.shape(node.inputs[0]));
    double spent = draft_.is_view(id) ? 0 : effort + 0.25;
    for (const int32_t parent : member.parents)
      if (!members_[parent].is_sink) spent += spent_[parent];
    return spent;
  }

  static double cost(const Way& way) {
    return effort_of(way.steps) + 0.25 * static_cast<double>(way.steps.size());
  }

  void improve(size_t index) {
    const Member& sink = members_[index];
    if (spent_[index] == 0) return;
    auto best = from(members_[0], sink);
    size_t tried = 0;
    for (const size_t other : bases_) {
      const Member& base = members_[other];
      if (base.map != sink.map && (!base.map.is_bijective() || ++tried > kMostBases)) continue;
      auto way = from(base, sink);
      if (way && (!best || cost(*way) < cost(*best))) best = std::move(way);
    }
    bases_.push_back(index);
    if (!best || cost(*best) >= spent_[index]) return;
    const TensorId made = emit(draft_, best->base, best->steps, draft_.shape(sink.tensor));
    draft_.substitute(sink.tensor, made, {members_[0].tensor});
  }

  Draft& draft_;
  std::vector<Member> members_;
  std::vector<double> spent_;
  std::vector<size_t> bases_;
};

}  // namespace

std::optional<ConcatAxis> concat_axis(const Draft& draft, const Node& node) {
  if (node.op != "Concat" || !draft.is_movable(node.outputs[0])) return std::nullopt;
  const Shape shape = draft.shape(node.outputs[0]);
  auto axis = node.attribute<int64_t>("axis", 1);
  if (axis < 0) axis += std::ssize(shape);
  if (axis < 0 || axis >= std::ssize(shape) || !shape[axis].fixed()) return std::nullopt;
  for (const TensorId input : node.inputs) {
    Shape part = draft.is_movable(input) ? draft.shape(input) : Shape{};
    if (part.size() != shape.size() || !part[axis].fixed()) return std::nullopt;
    part[axis] = shape[axis];
    if (part != shape) return std::nullopt;
  }
  return ConcatAxis{axis, product(std::span(shape).first(axis)), shape[axis].factor(),
                    product(std::span(shape).subspan(axis + 1))};
}

std::vector<Member> trace(const Draft& draft, TensorId root, int32_t deepest) {
  return RegionTracer(draft, root, deepest).take();
}

Origin origin_of(const Draft& draft, TensorId tensor) {
  Origin found{tensor, IndexMap::identity(product(draft.shape(tensor)))};
  for (int32_t depth = 0; depth < kDeepest; ++depth) {
    found.root = viewed(draft, found.root);
    const NodeId id = draft.writer(found.root);
    if (id == kAbsent || draft.maps(id).empty()) break;
    const Node& node = draft.node(id);
    const auto slot = std::ranges::find(node.outputs, found.root) - node.outputs.begin();
    auto map = then(draft.maps(id)[slot], found.map);
    if (!map) break;
    found = {node.inputs[0], *std::move(map)};
  }
  return found;
}

TensorId viewed(const Draft& draft, TensorId tensor) {
  while (draft.is_view(draft.writer(tensor))) tensor = draft.node(draft.writer(tensor)).inputs[0];
  return tensor;
}

bool simplify(Draft& draft, TensorId root, int32_t deepest) {
  if (!draft.is_movable(root) || draft.known(root) == Known::kStored) return false;
  std::vector<Member> members = trace(draft, root, deepest);
  if (members.size() == 1) return false;
  return draft.attempt([&] { Simplifier(draft, std::move(members)).run(); });
}

void simplify_around(Draft& draft, const std::vector<TensorId>& tensors) {
  std::set<TensorId> roots;
  for (const TensorId tensor : tensors)
    if (draft.is_movable(tensor) && draft.is_needed(tensor))
      roots.insert(origin_of(draft, tensor).root);
  for (const TensorId root : roots) simplify(draft, root);
}

bool compose_copies(Draft& draft) {
  bool changed = false;
  for (const TensorId root : tensors_in_order(draft)) {
    if (!draft.is_needed(root) || draft.is_view(draft.writer(root))) continue;
    // Where the proof fails, that of a shallower part may not.
    for (int32_t deepest = kDeepest; deepest > 0; deepest /= 2) {
      const int64_t failures = draft.failed_proofs();
      changed |= simplify(draft, root, deepest);
      if (draft.failed_proofs() == failures) break;
    }
  }
  return changed;
}

std::vector<TensorId> tensors_in_order(const Draft& draft) {
  std::vector<TensorId> tensors = draft.graph().inputs;
  for (const NodeId id : draft.order())
    for (const TensorId output : draft.node(id).outputs)
      if (output != kAbsent && draft.writer(output) == id) tensors.push_back(output);
  return tensors;
}

}  // namespace treefold::layout::rewrite
