// A variant of a node computes the same elements, or some of them, in another layout.
#pragma once

#include <optional>
#include <vector>

#include "layout/rewrite/draft.h"
#include "layout/rewrite/index_map.h"

namespace treefold::layout::rewrite {

inline constexpr int32_t kOutput = -1;  // as a slot

// A tensor of the variant, as a copy of the node's own.
struct Layout {
  IndexMap map;
  Shape shape;

  friend bool operator==(const Layout&, const Layout&) = default;
};

struct Variant {
  Node node;                                  // with the new attributes, and the old inputs
  std::vector<std::optional<Layout>> inputs;  // none for those that stay as they are
  Layout output;
  IndexMap refill;            // from its output to the node's, if that only repeats it
  std::vector<int64_t> list;  // if not empty, the new input 1: axes or pads
  bool swapped = false;       // the first two inputs change places
  bool is_slow = false;       // runtimes do it no faster than with copies around it
};

// Whether each element of the result has one right value, wherever it lies. A sum does not, and
// runtimes compute functions such as Exp in one way in vectors and in another in what is left over.
bool rounds_exactly(const Node& node);

// The variant whose operand `slot` has this layout. The shape is only a wish.
std::optional<Variant> vary(const Draft& draft, NodeId id, int32_t slot, const Layout& layout);

// The variant that reads only once what `operand`, the map that makes input `slot`, repeats.
std::optional<Variant> vary_to_broadcast(const Draft& draft, NodeId id, int32_t slot,
                                         const IndexMap& operand);

// Adds the variant, with copies that make its inputs, and returns its output.
TensorId build(Draft& draft, const Variant& variant);

// Puts a variant that computes every element in the node's place. Returns the tensors around
// which copies may now cancel.
std::vector<TensorId> replace(Draft& draft, NodeId id, const Variant& variant);

}  // namespace treefold::layout::rewrite
