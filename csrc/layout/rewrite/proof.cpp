#include "layout/rewrite/proof.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "layout/operators.h"
#include "layout/operators/operands.h"
#include "layout/rewrite/copy_maps.h"
#include "layout/spaces.h"

namespace treefold::layout::rewrite {
namespace {

using operators::NoRelation;

constexpr uint64_t kLeastOperations = 250'000;
// Little is to be won on tensors of fewer elements, so their proofs get part of the limit.
constexpr int64_t kSmallElements = 16'384;
constexpr uint64_t kSmallShare = 8;

// A claim in a graph of its own, in which tensors and symbols are numbered as they are met.
class Excerpt {
 public:
  struct Side {
    std::vector<Node> nodes;
    TensorId result;
  };

  Excerpt(const Graph& whole, const Claim& claim) : whole_(whole) {
    graph.opset = whole.opset;
    text_ << std::hexfloat << claim.swapped;
    sides = {copy(claim.before), copy(claim.after)};
  }

  [[nodiscard]] std::string text() const { return text_.str(); }  // all that a proof depends on

  [[nodiscard]] bool multiplies_symbols() const {
    const auto has_product = [](const Tensor& tensor) {
      return std::ranges::any_of(tensor.shape.value_or(Shape{}),
                                 [](const Size& size) { return size.symbols().size() > 1; });
    };
    return std::ranges::any_of(graph.tensors, has_product);
  }

  // Gives each symbol a prime of its own, which divides no other size. False if there is none.
  bool fix_symbols() {
    std::vector<int64_t> primes;
    for (int64_t candidate = 11; primes.size() < symbols_.size(); ++candidate)
      if (is_unused_prime(candidate)) primes.push_back(candidate);
    for (Tensor& tensor : graph.tensors) {
      if (!tensor.shape) continue;
      for (Size& size : *tensor.shape) {
        Size number = size.factor();
        for (const Symbol symbol : size.symbols()) number = number * primes[symbol];
        size = number;
      }
    }
    return !std::exchange(symbols_, {}).empty();
  }

  // Whether a convolution's window slides over the tensor as it is. As row-major positions, such
  // windows can take isl minutes to compare.
  [[nodiscard]] bool is_image(TensorId leaf) const {
    bool convolves = false;
    for (const Side& side : sides) {
      for (const Node& node : side.nodes) {
        if (kind_of(node) == Kind::kView && node.inputs[0] == leaf) return false;
        convolves |= kind_of(node) == Kind::kConvolution;
      }
    }
    return convolves;
  }

  Graph graph;
  std::array<Side, 2> sides;

 private:
  Side copy(const Expression& expression) {
    Side side;
    for (const Node* original : expression.nodes) {
      Node& node = side.nodes.emplace_back(*original);
      const Kind kind = kind_of(node);
      if (kind == Kind::kView) node.inputs.resize(1);
      text_ << '\n' << node.op;
      for (const auto& [key, value] : node.attributes) {
        text_ << ' ' << key;
        std::visit([this](const auto& held) { write(held); }, value);
      }
      const bool has_lists =
          kind == Kind::kReduction || (kind == Kind::kCopy && node.op != "Concat");
      for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
        if (has_lists && slot > 0)
          write(whole_.integers(node.inputs[slot]).value_or(std::vector<int64_t>{}));
        node.inputs[slot] = copy(node.inputs[slot]);
      }
      text_ << '>';
      for (TensorId& output : node.outputs) output = copy(output);
    }
    text_ << '=';
    side.result = copy(expression.result);
    return side;
  }

  TensorId copy(TensorId original) {
    if (original == kAbsent) {
      text_ << " -";
      return kAbsent;
    }
    const auto [found, is_new] = tensors_.emplace(original, std::ssize(tensors_));
    text_ << " #" << found->second;
    if (!is_new) return found->second;
    Tensor tensor = whole_.tensors[original];
    if (!tensor.shape) return graph.add(tensor);
    for (Size& size : *tensor.shape) {
      std::vector<Symbol> symbols = size.symbols();
      for (Symbol& symbol : symbols)
        symbol = symbols_.emplace(symbol, std::ssize(symbols_)).first->second;
      size = {size.factor(), symbols};
      write(notation(size));
    }
    return graph.add(tensor);
  }

  template <class T>
  void write(const T& value) {
    text_ << ',' << value;
  }
  template <class T>
  void write(const std::vector<T>& values) {
    text_ << '[';
    for (const T& value : values) text_ << ',' << value;
    text_ << ']';
  }

  [[nodiscard]] bool is_unused_prime(int64_t number) const {
    for (int64_t d = 2; d * d <= number; ++d)
      if (number % d == 0) return false;
    return std::ranges::none_of(graph.tensors, [number](const Tensor& tensor) {
      const int64_t factor = tensor.shape ? product(*tensor.shape).factor() : 0;
      return factor != 0 && factor % number == 0;
    });
  }

  const Graph& whole_;
  std::map<TensorId, TensorId> tensors_;
  std::map<Symbol, Symbol> symbols_;
  std::ostringstream text_;
};

const Shape& shape_of(const Graph& graph, TensorId tensor) {
  const std::optional<Shape>& shape = graph.tensors[tensor].shape;
  if (!shape) throw NoRelation();
  return *shape;
}

// For each tensor that is reached, the function from the start's elements to its own.
using Sources = std::map<TensorId, isl::Function>;

// Follows the copies upwards from a tensor. A run of views counts as one reshaping.
class Tracer {
 public:
  Tracer(const Excerpt& excerpt, const std::vector<Node>& nodes)
      : excerpt_(excerpt), graph_(excerpt.graph), nodes_(nodes) {
    for (const Node& node : nodes) {
      written_.insert(node.outputs.begin(), node.outputs.end());
      if (kind_of(node) == Kind::kView) viewed_[node.outputs[0]] = base(node.inputs[0]);
      reads_boxes_ |= kind_of(node) == Kind::kReduction || kind_of(node) == Kind::kSoftmax ||
                      kind_of(node) == Kind::kNormalization;
    }
  }

  [[nodiscard]] Sources sources(TensorId start) const {
    Sources found;
    reach(found, start, identity(shape_of(graph_, start)));
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      if (kind_of(*node) != Kind::kCopy) continue;
      const auto is_reached = [&](TensorId output) { return found.contains(output); };
      if (std::ranges::none_of(node->outputs, is_reached)) continue;
      const auto pieces = moves(graph_, *node);
      if (!pieces) throw NoRelation();
      for (const Move& move : *pieces) {
        // A Pad's border reads nothing, like a convolution's. The passes compare their values.
        const auto so_far = found.find(node->outputs[move.output]);
        if (so_far != found.end() && (node->op != "Pad" || move.input == 0))
          reach(found, node->inputs[move.input], isl::then(so_far->second, move.source));
      }
      for (const TensorId output : node->outputs) found.erase(output);
    }
    return found;
  }

 private:
  [[nodiscard]] TensorId base(TensorId tensor) const {
    const auto found = viewed_.find(tensor);
    return found == viewed_.end() ? tensor : found->second;
  }

  void reach(Sources& found, TensorId tensor, isl::Function function) const {
    if (isl_pw_multi_aff_n_piece(function.get()) == 0) return;
    // A leaf's elements go by their row-major position, which takes no divisions to compute.
    Shape from = shape_of(graph_, base(tensor));
    if (!reads_boxes_ && !written_.contains(base(tensor)) && product(from).fixed() &&
        !excerpt_.is_image(base(tensor)))
      from = {product(from)};
    const Shape& to = shape_of(graph_, tensor);
    if (from != to) {
      const auto reshaped = reshaping(from, to);
      if (!reshaped || product(from) != product(to)) throw NoRelation();
      function = isl::then(function, *reshaped);
    }
    const auto [entry, is_new] = found.emplace(base(tensor), function);
    if (!is_new) entry->second = join(entry->second, function);
  }

  const Excerpt& excerpt_;
  const Graph& graph_;
  const std::vector<Node>& nodes_;
  std::map<TensorId, TensorId> viewed_;
  std::set<TensorId> written_;
  bool reads_boxes_ = false;  // as positions, a box of several axes is very hard to compare
};

// Result element -> leaf elements. The key has the operand's role, and then the leaves.
using Meaning = std::map<std::vector<int32_t>, isl::Map>;

constexpr int32_t kCopied = -1;
constexpr int32_t kOwnElement = -2;

// Iteration -> leaf elements, for each role. Factors are paired, for it matters which meet.
Meaning loads_of(const Graph& graph, const Node& node, const Nest& nest, const Tracer& tracer,
                 bool swapped) {
  std::vector<Access> loads = nest.loads;
  std::vector<int32_t> roles;
  roles.reserve(loads.size() + 1);
  for (const Access& load : loads) roles.push_back(load.slot);
  if (std::ranges::count(nest.loops, Role::kNormalized, &Loop::role) > 0) {
    loads.push_back({0, nest.stores[0].axes});
    roles.push_back(kOwnElement);
  }
  std::vector<Meaning> reads(loads.size());
  for (size_t i = 0; i < loads.size(); ++i) {
    const TensorId operand = node.inputs[loads[i].slot];
    const isl::Map touched = relation(nest, loads[i], shape_of(graph, operand));
    for (const auto& [leaf, source] : tracer.sources(operand))
      reads[i][{roles[i], leaf}] = isl::then(touched, isl::as_map(source));
  }
  Meaning all;
  if (kind_of(node) == Kind::kProduct || kind_of(node) == Kind::kConvolution) {
    if (swapped) std::swap(reads[0], reads[1]);
    for (const auto& [left_key, left] : reads[0])
      for (const auto& [right_key, right] : reads[1])
        all[{0, left_key[1], right_key[1]}] =
            isl::Map(isl_map_flat_range_product(left.copy(), right.copy()));
    reads.erase(reads.begin(), reads.begin() + 2);
  }
  for (Meaning& read : reads) all.merge(read);
  return all;
}

Meaning meaning_of(const Excerpt& excerpt, const Excerpt::Side& side, bool swapped) {
  const Graph& graph = excerpt.graph;
  const Tracer tracer(excerpt, side.nodes);
  Meaning meaning;
  for (const auto& [tensor, source] : tracer.sources(side.result)) {
    const auto writer =
        std::ranges::find(side.nodes, tensor, [](const Node& node) { return node.outputs[0]; });
    if (writer == side.nodes.end()) {
      meaning[{kCopied, tensor}] = isl::as_map(source);
      continue;
    }
    const auto nest = loop_nest(graph, *writer);
    if (!nest) throw NoRelation();
    const isl::Map iterations =
        isl::then(isl::as_map(source),
                  isl::reverse(relation(*nest, nest->stores[0], shape_of(graph, tensor))));
    for (const auto& [key, read] : loads_of(graph, *writer, *nest, tracer, swapped))
      if (!meaning.emplace(key, isl::then(iterations, read)).second) throw NoRelation();
  }
  return meaning;
}

// A padded size has a symbol of its own, which isl would not know to be the longer one.
isl::Set padded_sizes(const Excerpt& excerpt) {
  std::string facts = "true";
  for (const Excerpt::Side& side : excerpt.sides) {
    for (const Node& node : side.nodes) {
      const auto amounts = node.op == "Pad" ? pad_amounts(excerpt.graph, node) : std::nullopt;
      if (!amounts) continue;
      const Shape& input = shape_of(excerpt.graph, node.inputs[0]);
      const Shape& output = shape_of(excerpt.graph, node.outputs[0]);
      for (size_t axis = 0; axis < input.size(); ++axis)
        if (!output.at(axis).fixed())
          facts += " and " + notation(output[axis]) + " = " + notation(input[axis]) + " + " +
                   std::to_string((*amounts)[axis] + (*amounts)[axis + input.size()]);
    }
  }
  isl::Set sizes = isl::parse_set(in_braces(": " + facts));
  if (isl::is_empty(sizes)) throw NoRelation();
  return sizes;
}

Meaning at_sizes(Meaning meaning, const isl::Set& sizes) {
  for (auto& [key, map] : meaning)
    map = isl::Map(isl_map_intersect_params(map.copy(), sizes.copy()));
  return meaning;
}

bool agree(const Meaning& a, const Meaning& b) {
  const auto is_alone = [](const Meaning& own, const Meaning& other) {
    return std::ranges::any_of(own, [&](const auto& entry) {
      return !other.contains(entry.first) && !isl::is_empty(entry.second);
    });
  };
  return !is_alone(a, b) && !is_alone(b, a) && std::ranges::all_of(a, [&](const auto& entry) {
    return !b.contains(entry.first) || isl::is_equal(entry.second, b.at(entry.first));
  });
}

// Whether every element of the result is an element of a leaf.
bool only_copies(const Graph& graph, const Excerpt::Side& side) {
  return std::ranges::all_of(side.nodes, [&](const Node& node) {
    if (node.op == "Pad") return !copy_maps(graph, node).empty();
    return kind_of(node) == Kind::kView || kind_of(node) == Kind::kCopy;
  });
}

bool differ_somewhere(const isl::Function& a, const isl::Function& b) {
  for (int32_t axis = 0; axis < isl::count(isl_pw_multi_aff_dim(a.get(), isl_dim_out)); ++axis) {
    const isl::Set unequal(isl_pw_aff_ne_set(isl_pw_multi_aff_get_at(a.get(), axis),
                                             isl_pw_multi_aff_get_at(b.get(), axis)));
    if (!isl::is_empty(unequal)) return true;
  }
  return false;
}

// Both cover the whole result, so they agree unless some element has two sources. Looking for one
// is much quicker than comparing relations.
bool agree(const Sources& a, const Sources& b) {
  for (const auto& [leaf, own] : a) {
    for (const auto& [other_leaf, other] : b) {
      if (leaf == other_leaf ? differ_somewhere(own, other)
                             : !isl::is_empty(isl::Set(isl_set_intersect(
                                   isl::domain(own).copy(), isl::domain(other).copy()))))
        return false;
    }
  }
  return !a.empty() && !b.empty();
}

// None if an operator has no relation. Each proof that runs out lowers the limit for the next, so
// that a graph full of hard ones does not take the whole limit for each.
std::optional<bool> decide(const Excerpt& excerpt, bool swapped, uint64_t& operation_limit) {
  try {
    const Graph& graph = excerpt.graph;
    const auto& [before, after] = excerpt.sides;
    const Size elements = product(shape_of(graph, before.result));
    const bool is_small = elements.fixed() && elements.factor() < kSmallElements;
    const isl::Budget budget(1 + operation_limit / (is_small ? kSmallShare : 1));
    // The new side goes first: it is the shorter, and its indices may have no relation.
    if (only_copies(graph, before) && only_copies(graph, after)) {
      const Sources wanted = Tracer(excerpt, after.nodes).sources(after.result);
      return agree(Tracer(excerpt, before.nodes).sources(before.result), wanted);
    }
    const isl::Set sizes = padded_sizes(excerpt);
    const Meaning wanted = at_sizes(meaning_of(excerpt, after, swapped), sizes);
    return agree(at_sizes(meaning_of(excerpt, before, false), sizes), wanted);
  } catch (const isl::OverBudget&) {
    if (operation_limit > kLeastOperations) operation_limit /= 2;
    return false;
  } catch (const NoRelation&) {
    return std::nullopt;
  }
}

}  // namespace

bool Prover::proves(const Graph& graph, const Claim& claim) {
  Excerpt excerpt(graph, claim);
  const auto [entry, is_new] = verdicts_.emplace(excerpt.text(), false);
  if (!is_new) return entry->second;
  // Symbols are parameters, unless a stride or a product has one: that is not affine.
  std::optional<bool> verdict;
  if (!excerpt.multiplies_symbols()) verdict = decide(excerpt, claim.swapped, operation_limit_);
  if (!verdict && excerpt.fix_symbols()) verdict = decide(excerpt, claim.swapped, operation_limit_);
  entry->second = verdict.value_or(false);
  return entry->second;
}

}  // namespace treefold::layout::rewrite
