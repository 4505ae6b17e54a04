#include "layout/rewrite/steps.h"

#include <algorithm>
#include <array>
#include <utility>

#include "layout/rewrite/copy_maps.h"

namespace treefold::layout::rewrite {
namespace {

Shape without_ones(Shape shape) {
  std::erase(shape, Size(1));
  return shape;
}

// A Slice with a negative step could swap two blocks, but few accelerators have one.
bool is_swap(const Digit& digit) {
  return digit.size == 2 && digit.picks && digit.picks->step() < 0;
}

Shape extents_of(const Digits& digits) {
  Shape extents;
  for (const Digit& digit : digits) extents.push_back(digit.extent);
  return extents;
}

// Puts digits of size 1 where the shape has such axes. The others must be its other axes.
Digits with_ones(Digits digits, const Shape& shape) {
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
    if (shape[axis] == 1) digits.insert(digits.begin() + axis, Digit::repeat(1));
  return digits;
}

// Digits that read, in order, the result of an earlier step.
IndexMap in_order(Digits digits) {
  const Shape strides = strides_of(extents_of(digits));
  for (size_t i = 0; i < digits.size(); ++i)
    if (digits[i].extent != 1) digits[i].stride = strides[i];
  return IndexMap(digits);
}

Step transpose(const Digits& source, const Digits& result) {
  std::vector<int64_t> perm;
  for (const Digit& digit : result) {
    int64_t axis = 0;
    while (source.at(axis) != digit || std::ranges::count(perm, axis) > 0) ++axis;
    perm.push_back(axis);
  }
  return {{"", "Transpose", {}, {}, {{"perm", perm}}, {}}, {}, sizes_of(source), sizes_of(result)};
}

class Planner {
 public:
  Planner(const Draft& draft, const Options& options, Shape to)
      : options_(options), opset_(draft.graph().opset), fuses_(draft.fuses), to_(std::move(to)) {}

  // Shrinks first, then reorders, and repeats last. At each point one Gather may do all the rest.
  [[nodiscard]] std::optional<Steps> plan(IndexMap rest, Shape from, ElementType type) const {
    std::optional<Steps> best;
    const auto consider = [&best](Steps steps, const std::optional<Step>& last) {
      if (last) steps.push_back(*last);
      if (!best || effort_of(steps) <= effort_of(*best)) best = std::move(steps);
    };
    Steps steps;
    while (!rest.is_identity()) {
      const auto next = next_step(rest, from, type);
      const bool is_forced = !next || next->is_detour;
      if (const auto all = gather(rest, from); all && (is_forced || is_worth_fusing(rest, *all)))
        consider(steps, all);
      if (!next) return best;
      steps.push_back(next->step);
      from = next->step.to;
      rest = next->rest;
    }
    consider(steps, std::nullopt);
    return best;
  }

 private:
  struct Next {
    Step step;
    IndexMap rest;
    bool is_detour = false;  // one step would do, but for its rank
  };

  [[nodiscard]] bool allows(const std::string& op) const { return !options_.avoid.contains(op); }
  [[nodiscard]] bool fits(const Shape& shape) const {
    return std::ssize(shape) <= options_.max_rank;
  }

  [[nodiscard]] bool is_worth_fusing(const IndexMap& map, const Step& step) const {
    const Digits& digits = map.digits();
    if (digits.back().is_table()) return true;
    return slowness(step.node, step.from) == 1 &&
           (fuses_ || std::ranges::any_of(digits, &Digit::is_table));
  }

  [[nodiscard]] std::optional<Next> next_step(const IndexMap& map, const Shape& from,
                                              ElementType type) const {
    const Digits& digits = map.digits();
    std::vector<bool> ranges;
    for (const Digit& digit : digits)
      ranges.push_back(digit.picks && !digit.is_table() && !is_swap(digit));
    if (const Stages both = picks_first(digits, ranges); !both.first.is_identity())
      if (auto step = slice(both.first, from)) return Next{*step, both.rest};
    const auto picked = std::ranges::find_if(digits, [](const Digit& d) { return !!d.picks; });
    if (picked != digits.end()) {
      std::vector<bool> one(digits.size());
      one[picked - digits.begin()] = true;
      const Stages both = picks_first(digits, one);
      auto step = is_swap(*picked) ? gather(both.first, from) : std::nullopt;
      if (!step) step = slice(both.first, from);
      if (!step) step = gather(both.first, from);
      return step ? std::optional(Next{*step, both.rest}) : std::nullopt;
    }
    const IndexMap order = map.without_repeats();
    if (order.is_identity()) return repeat(map);
    if (auto step = reorder(order, from, type)) return Next{*step, in_order(digits)};
    return rotate(map, order);
  }

  // One digit an axis, for a map that keeps the source's order.
  [[nodiscard]] Digits fewest_axes(const IndexMap& map, const Shape& from) const {
    const auto natural = map.by_axis(from);
    if (natural && fits(from) && std::ranges::none_of(*natural, &Digit::is_table)) return *natural;
    Digits axes;
    for (const Digit& digit : in_source_order(map.digits())) {
      const auto both = axes.empty() ? std::nullopt : merge(std::array{axes.back(), digit}, 0);
      if (both)
        axes.back() = *both;
      else
        axes.push_back(digit);
    }
    return axes;
  }

  [[nodiscard]] std::optional<Step> slice(const IndexMap& map, const Shape& from) const {
    const Digits axes = fewest_axes(map, from);
    Step step{{"", "Slice", {}, {}, {}, {}}, {{}, {}, {}, {}}, extents_of(axes), sizes_of(axes)};
    if (!allows("Slice") || !fits(step.from)) return std::nullopt;
    // A step along a symbolic last axis would come out as rows of one element, which are slow.
    if (!from.empty() && !from.back().fixed() && axes.back().is_pin()) return std::nullopt;
    for (int64_t axis = 0; axis < std::ssize(axes); ++axis) {
      if (axes[axis].is_whole()) continue;
      const Picks picks = axes[axis].indices();
      if (!picks.is_range() || (opset_ < 10 && picks.step() != 1)) return std::nullopt;
      const int64_t end = picks[picks.size() - 1] + (picks.step() > 0 ? 1 : -1);
      step.operands[0].push_back(picks[0]);
      step.operands[1].push_back(end >= 0 ? end : -axes[axis].extent.factor() - 1);
      step.operands[2].push_back(axis);
      step.operands[3].push_back(picks.step());
    }
    if (opset_ >= 10) return step;
    const auto lists = std::exchange(step.operands, {});
    step.node.attributes = {{"starts", lists[0]}, {"ends", lists[1]}, {"axes", lists[2]}};
    return step;
  }

  // Picks whole blocks, from the digits between an outer and an inner one that stay in place.
  [[nodiscard]] std::optional<Step> gather(const IndexMap& map, const Shape& from) const {
    if (!allows("Gather")) return std::nullopt;
    Digits core = map.digits();
    const Size elements = product(extents_of(core));
    Size inner;
    if (core.back().is_whole() && core.back().stride == 1) {
      inner = core.back().size;
      core.pop_back();
    }
    Size outer;
    const auto top = std::ranges::find_if_not(core, &Digit::is_pin);
    if (top != core.end() && top->is_whole() && top->stride * top->extent == elements) {
      outer = top->size;
      core.erase(top);
    }
    const auto all = merge(core);
    if (!all || !all->size.fixed() || all->size.factor() > kMostPicks) return std::nullopt;

    Shape shape = without_ones({outer});
    int64_t axis = std::ssize(shape);
    shape.push_back(all->extent);
    if (inner != 1) shape.push_back(inner);
    const Shape strides = strides_of(from);
    for (int64_t k = 0; k < std::ssize(from); ++k)
      if (fits(from) && from[k] == all->extent && strides[k] == inner)
        std::tie(shape, axis) = std::pair(from, k);
    if (!fits(shape)) return std::nullopt;
    Step step{
        {"", "Gather", {}, {}, {{"axis", axis}}, {}}, {all->indices().values()}, shape, shape};
    step.to[axis] = all->size;
    return step;
  }

  [[nodiscard]] std::optional<Step> reorder(const IndexMap& map, const Shape& from,
                                            ElementType type) const {
    auto turn = allows("Transpose") ? transposition(map, from) : std::nullopt;
    if (turn && slowness(turn->node, turn->from) == 1) return turn;
    const bool is_image = type == ElementType::kFloat && from.size() == 4 && fits(from);
    const auto step = is_image ? blocks(map, from) : std::nullopt;
    return step ? step : turn;
  }

  [[nodiscard]] std::optional<Step> transposition(const IndexMap& map, const Shape& from) const {
    const Shape sizes = without_ones(to_);
    Digits digits = map.digits();
    if (fits(from) && cut_source(digits, from) && digits.size() == without_ones(from).size()) {
      const bool reaches = from.size() == to_.size() && sizes_of(digits) == sizes;
      return transpose(with_ones(in_source_order(digits), from),
                       with_ones(digits, reaches ? to_ : from));
    }
    digits = map.digits();
    if (fits(to_) && map.size() == product(to_) && cut_result(digits, to_) &&
        digits.size() == sizes.size())
      return transpose(with_ones(in_source_order(digits), to_), with_ones(digits, to_));
    if (fits(sizes_of(map.digits()))) return transpose(in_source_order(map.digits()), map.digits());
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Step> blocks(const IndexMap& map, const Shape& from) const {
    for (int64_t block = 2; block <= 16; ++block) {
      const Size area = block * block;
      Step step{{"", "SpaceToDepth", {}, {}, {{"blocksize", block}}, {}}, {}, from, {}};
      if (allows(step.node.op) && divides(block, from[2]) && divides(block, from[3]) &&
          map == space_to_depth(from, block)) {
        step.to = {from[0], from[1] * area, quotient(from[2], block), quotient(from[3], block)};
        return step;
      }
      step.node.op = "DepthToSpace";
      if (!allows(step.node.op) || !divides(area, from[1])) continue;
      step.to = {from[0], quotient(from[1], area), from[2] * block, from[3] * block};
      if (map == depth_to_space(from, block, false)) return step;
      step.node.attributes["mode"] = "CRD";
      if (opset_ >= 11 && map == depth_to_space(from, block, true)) return step;
    }
    return std::nullopt;
  }

  // For a transposition of too high a rank: a step that brings one more digit to its place.
  [[nodiscard]] std::optional<Next> rotate(const IndexMap& map, const IndexMap& order) const {
    Digits digits = in_source_order(order.digits());
    const auto [place, wanted] = std::ranges::mismatch(digits, order.digits());
    const auto found = std::ranges::find(digits, *wanted);
    const Digits before(place, found);
    const auto moved = digits.erase(place, found);
    digits.insert(options_.max_rank >= 4 ? moved + 1 : digits.end(), before.begin(), before.end());
    const IndexMap turn(digits);
    const auto rest = then(turn.inverse(), map);
    if (!allows("Transpose") || !fits(sizes_of(turn.digits())) || !rest) return std::nullopt;
    return Next{transpose(in_source_order(turn.digits()), turn.digits()), *rest, true};
  }

  [[nodiscard]] std::optional<Next> repeat(const IndexMap& map) const {
    const std::string op = allows("Expand") && opset_ >= 8 ? "Expand" : "Tile";
    Digits axes = map.digits();
    if (fits(to_) && map.size() == product(to_) && cut_result(axes, to_) &&
        axes.size() == without_ones(to_).size())
      axes = with_ones(axes, to_);
    else
      axes = map.digits();
    Digits rest = map.digits();
    const bool is_detour = !fits(sizes_of(axes));
    for (Digit& digit : rest) {
      if (!digit.is_repeat()) continue;
      digit.extent = digit.size;
      if (is_detour) break;
    }
    if (is_detour) {
      const auto first = std::ranges::find_if(axes, &Digit::is_repeat);
      Digits later(first + 1, axes.end());
      std::erase_if(later, [](const Digit& digit) { return digit.is_repeat(); });
      axes.erase(first + 1, axes.end());
      axes.push_back(Digit::whole(size_of(later), 1));
    }
    if (!allows(op) || !fits(sizes_of(axes))) return std::nullopt;
    return Next{{{"", op, {}, {}, {}, {}}, {}, extents_of(axes), sizes_of(axes)},
                in_order(rest),
                is_detour};
  }

  const Options& options_;
  int64_t opset_;
  bool fuses_;
  Shape to_;
};

}  // namespace

double effort_of(const Steps& steps) {
  double total = 0;
  for (const Step& step : steps)
    total += typical(product(step.to)) * slowness(step.node, step.from);
  return total;
}

std::optional<Steps> plan_steps(const Draft& draft, TensorId source, const IndexMap& map,
                                const Shape& to) {
  if (!draft.is_movable(source)) return std::nullopt;
  return Planner(draft, draft.options(), to).plan(map, draft.shape(source), draft.type(source));
}

double price(const Draft& draft, TensorId source, const IndexMap& map) {
  if (map.is_identity() || draft.known(source) == Known::kStored) return 0;
  const auto steps = plan_steps(draft, source, map, {map.size()});
  if (!steps) return kUnaffordable;
  return effort_of(*steps) * static_cast<double>(element_bytes(draft.type(source)));
}

TensorId emit(Draft& draft, TensorId source, const Steps& steps, const Shape& to) {
  for (const Step& step : steps) {
    Node node = step.node;
    node.inputs = {draft.reshape(source, step.from)};
    for (const auto& operand : step.operands) node.inputs.push_back(draft.add(operand));
    source = draft.add(std::move(node), draft.type(source), step.to);
  }
  return draft.reshape(source, to);
}

TensorId emit(Draft& draft, TensorId source, const IndexMap& map, const Shape& to) {
  if (map.is_identity()) return draft.reshape(source, to);
  if (!draft.is_movable(source)) throw Abandoned();
  auto steps = plan_steps(draft, source, map, to);
  if (!steps) steps = Planner(draft, {}, to).plan(map, draft.shape(source), draft.type(source));
  return emit(draft, source, required(steps), to);
}

}  // namespace treefold::layout::rewrite
