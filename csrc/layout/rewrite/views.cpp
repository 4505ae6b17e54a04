#include "layout/rewrite/views.h"

#include <algorithm>

#include "layout/rewrite/regions.h"

namespace treefold::layout::rewrite {
namespace {

bool needs_alignment(const Shape& to, int64_t opset) {
  return opset < 14 && std::ranges::count(to, false, &Size::fixed) > 1;
}

bool can_reshape(const Draft& draft, TensorId from, TensorId to) {
  const auto found = align_symbols(draft.shape(from), draft.shape(to), draft.graph().opset);
  const auto may_pad = [&](const auto& axes, const Shape& shape, const std::string& op) {
    const Options& options = draft.options();
    return axes.empty() || (std::ssize(shape) <= options.max_rank && !options.avoid.contains(op));
  };
  return found && may_pad(found->unsqueezed, found->from, "Unsqueeze") &&
         may_pad(found->squeezed, found->to, "Squeeze");
}

// The tensors of the chain of views that ends in `last` which ONNX can express, furthest first.
std::vector<TensorId> expressible_chain(const Draft& draft, TensorId last) {
  std::vector<TensorId> chain = {last};
  while (draft.is_view(draft.writer(chain.back())))
    chain.push_back(draft.node(draft.writer(chain.back())).inputs[0]);
  std::vector<TensorId> found = {chain.back()};
  for (auto view = chain.rbegin() + 1; view != chain.rend(); ++view) {
    const bool may_stay = !draft.is_new(draft.writer(*view)) && found.back() == *(view - 1);
    const auto serves = [&](TensorId source) { return can_reshape(draft, source, *view); };
    if (may_stay || std::ranges::any_of(found, serves)) found.push_back(*view);
  }
  return found;
}

}  // namespace

std::optional<Alignment> align_symbols(const Shape& from, const Shape& to, int64_t opset) {
  Alignment found{from, to, {}, {}};
  if (!needs_alignment(to, opset)) return found;
  const auto pad = [](Shape& shape, std::vector<int64_t>& axes, int64_t axis) {
    shape.insert(shape.begin() + axis, 1);
    axes.push_back(axis);
  };
  for (int64_t axis = 0, partner = 0; axis < std::ssize(found.to); ++axis) {
    if (found.to[axis].fixed()) continue;
    const Size symbols(1, found.to[axis].symbols());
    while (partner < std::ssize(found.from) && !divides(symbols, found.from[partner])) ++partner;
    if (partner == std::ssize(found.from)) return std::nullopt;
    while (partner < axis) pad(found.from, found.unsqueezed, partner++);
    while (axis < partner) pad(found.to, found.squeezed, axis++);
    ++partner;
  }
  return found;
}

TensorId view_source(const Draft& draft, TensorId view) {
  if (!needs_alignment(draft.shape(view), draft.graph().opset)) return viewed(draft, view);
  for (const TensorId source : expressible_chain(draft, view))
    if (source != view && can_reshape(draft, source, view)) return source;
  return kAbsent;
}

bool is_expressible(const Draft& draft, TensorId tensor) {
  return !draft.is_view(draft.writer(tensor)) ||
         !needs_alignment(draft.shape(tensor), draft.graph().opset) ||
         expressible_chain(draft, tensor).back() == tensor;
}

}  // namespace treefold::layout::rewrite
