#include "layout/rewrite/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "layout/operators.h"
#include "layout/rewrite/index_map.h"

namespace treefold::layout::rewrite {
namespace {

constexpr double kOneByOne = 4;
constexpr double kShortestBlock = 16;  // elements
constexpr int64_t kFewElements = 4096;
constexpr double kProductsPerPacking = 1500;  // multiply-adds, of which packing an element takes 1%
constexpr double kAssumedLength = 128;

bool goes_one_by_one(const Node& copy, const Shape& input) {
  if (copy.op == "Gather") {
    const auto given = copy.attribute<int64_t>("axis", 0);
    const int64_t axis = given < 0 ? given + std::ssize(input) : given;
    return 0 <= axis && axis < std::ssize(input) &&
           typical(product(std::span(input).subspan(axis + 1))) < kShortestBlock;
  }
  std::vector<int64_t> reversed(input.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const auto perm = copy.attribute("perm", reversed);
  if (copy.op != "Transpose" || !std::ranges::is_permutation(perm, reversed)) return false;
  const Digits digits = IndexMap::transposition(input, perm).digits();
  if (digits.size() <= 2 || digits.back().stride == 1) return false;
  return digits.size() > 3 || digits[0].stride * digits[0].extent != product(input);
}

bool exceeds_rank(const Graph& graph, const Node& node, int64_t max_rank) {
  const auto too_high = [&](TensorId tensor) {
    if (tensor == kAbsent) return false;
    const std::optional<Shape>& shape = graph.tensors[tensor].shape;
    return shape && std::ssize(*shape) > max_rank;
  };
  return std::ranges::any_of(node.inputs, too_high) || std::ranges::any_of(node.outputs, too_high);
}

}  // namespace

Size multiply_adds(const Graph& graph, const Node& node) {
  const Kind kind = kind_of(node);
  if (kind != Kind::kProduct && kind != Kind::kConvolution) return 0;
  const auto nest = loop_nest(graph, node);
  if (!nest) return 0;
  Size iterations;
  for (const Loop& loop : nest->loops) iterations = iterations * loop.size;
  return iterations;
}

double affordable_packing(const Graph& graph, const std::vector<int64_t>& symbols) {
  double products = 0;
  for (const Node& node : graph.nodes)
    products += static_cast<double>(value_of(multiply_adds(graph, node), symbols));
  const bool is_unsized = std::ranges::all_of(symbols, [](int64_t value) { return value == 1; });
  return products * (is_unsized ? kAssumedLength : 1) / kProductsPerPacking;
}

double packed_each_run(const Graph& graph, const Node& node, const std::vector<Known>& known) {
  if (node.op != "MatMul" || node.input(1) == kAbsent || known[node.inputs[1]] != Known::kStored)
    return 0;
  const Shape weight = graph.tensors[node.inputs[1]].shape.value_or(Shape{});
  const bool is_one = weight.size() < 3 || product(std::span(weight).first(weight.size() - 2)) == 1;
  const double elements = typical(product(weight));
  return is_one || elements <= kFewElements ? 0 : elements;
}

Known known_after(const Node& node, const std::vector<Known>& known) {
  if (node.op == "Shape" || node.op == "Size") return Known::kByShapes;
  const bool rearranges = kind_of(node) == Kind::kView ||
                          (kind_of(node) == Kind::kCopy && node.op != "Concat" && node.op != "Pad");
  Known latest = rearranges ? Known::kStored : Known::kByShapes;
  for (const auto* list : {&node.inputs, &node.captures})
    for (const TensorId input : *list)
      if (input != kAbsent) latest = std::max(latest, known[input]);
  return latest;
}

double slowness(const Node& copy, const Shape& input) {
  const Size elements = product(input);
  const bool is_small = elements.fixed() && elements.factor() <= kFewElements;
  return !is_small && goes_one_by_one(copy, input) ? kOneByOne : 1;
}

void Sum::add(const Size& size, double weight) {
  std::map<std::vector<Symbol>, double> expanded = {
      {{}, weight * static_cast<double>(size.factor())}};
  for (const Symbol symbol : size.symbols()) {
    const auto before = expanded;
    for (const auto& [symbols, coefficient] : before) {
      std::vector<Symbol> more = symbols;
      more.push_back(symbol);
      expanded[more] += coefficient;
    }
  }
  for (const auto& [symbols, coefficient] : expanded) terms_[symbols] += coefficient;
}

void Sum::add(const Sum& other) {
  for (const auto& [symbols, coefficient] : other.terms_) terms_[symbols] += coefficient;
}

bool Sum::may_be_positive() const {
  return std::ranges::any_of(terms_, [](const auto& term) { return term.second > 0; });
}

bool Sum::may_be_negative() const {
  return std::ranges::any_of(terms_, [](const auto& term) { return term.second < 0; });
}

void Cost::add(const Graph& graph, const Node& node, Known known, const Options& options,
               int64_t sign) {
  if (kind_of(node) == Kind::kView || known == Known::kStored) return;
  if (options.avoid.contains(node.op)) breaches[node.op] += sign;
  if (exceeds_rank(graph, node, options.max_rank)) breaches[""] += sign;
  const bool is_copy = kind_of(node) == Kind::kCopy && known == Known::kAtRunTime;
  if (is_copy) copies += sign;
  for (const TensorId output : node.outputs) {
    if (output == kAbsent) continue;
    const Tensor& tensor = graph.tensors[output];
    if (!tensor.shape) continue;
    const auto weight = static_cast<double>(sign * element_bytes(tensor.type));
    written.add(product(*tensor.shape), weight);
    if (!is_copy) continue;
    copied.add(product(*tensor.shape), weight);
    const Shape input =
        node.input(0) == kAbsent ? Shape{} : graph.tensors[node.inputs[0]].shape.value_or(Shape{});
    effort.add(product(*tensor.shape), weight * slowness(node, input));
  }
  products.add(multiply_adds(graph, node), static_cast<double>(sign));
}

void Cost::add(const Cost& other) {
  for (const auto& [kind, count] : other.breaches) breaches[kind] += count;
  copies += other.copies;
  packed += other.packed;
  copied.add(other.copied);
  effort.add(other.effort);
  written.add(other.written);
  products.add(other.products);
}

bool Cost::mends_breach() const {
  return std::ranges::any_of(breaches, [](const auto& kind) { return kind.second < 0; });
}

bool Cost::is_gain() const {
  const auto grows = [](const auto& kind) { return kind.second > 0; };
  if (products.may_be_positive() || std::ranges::any_of(breaches, grows)) return false;
  if (mends_breach()) return true;
  if (copied.may_be_positive() || effort.may_be_positive() || written.may_be_positive())
    return false;
  return copied.may_be_negative() || effort.may_be_negative() ||
         (written.may_be_negative() && copies <= 0) || copies < 0;
}

bool is_breach(const Graph& graph, const Node& node, const Options& options) {
  return kind_of(node) != Kind::kView &&
         (options.avoid.contains(node.op) || exceeds_rank(graph, node, options.max_rank));
}

int64_t value_of(const Size& size, const std::vector<int64_t>& symbols) {
  Size value = size.factor();
  for (const Symbol symbol : size.symbols())
    if (symbol < std::ssize(symbols)) value = value * symbols[symbol];
  return value.factor();
}

double typical(const Size& size) {
  return static_cast<double>(size.factor()) * std::pow(8.0, std::ssize(size.symbols()));
}

}  // namespace treefold::layout::rewrite
