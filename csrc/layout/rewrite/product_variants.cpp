// Variants of MatMul and Gemm. Rows, columns and the contracted axis may each be reordered; a Gemm
// transposes its factors for nothing; and swapped factors give the transposed result.
#include <algorithm>
#include <array>
#include <utility>

#include "layout/rewrite/frame.h"

namespace treefold::layout::rewrite {
namespace {

using Use = Frame::Use;

enum Part : uint8_t { kRows, kColumns, kInner, kBatch };

constexpr int32_t kLeft = 0;
constexpr int32_t kRight = 1;
constexpr int32_t kBias = 2;

constexpr double kNarrowestHead = 8;   // columns; fewer do not fill a vector
constexpr double kSmallMatrix = 4096;  // elements
constexpr int64_t kLanes = 16;
constexpr double kMostIdleLanes = 1.0 / 32;

// Runtimes compute a product's columns in whole vectors. This share of that work is for nothing.
double idle_lanes(const Size& columns) {
  const int64_t idle = columns.fixed() ? (kLanes - columns.factor() % kLanes) % kLanes : 0;
  return static_cast<double>(idle) / typical(columns);
}

// The two parts of an operand's matrices, where it is not transposed.
std::array<Part, 2> parts_of(int32_t slot) {
  if (slot == kLeft) return {kRows, kInner};
  return slot == kRight ? std::array{kInner, kColumns} : std::array{kRows, kColumns};
}

class ProductBuilder {
 public:
  ProductBuilder(const Draft& draft, const Node& node, const Frame& frame)
      : draft_(draft), node_(node), frame_(frame) {
    transposed_ = {{kLeft, node.attribute<int64_t>("transA", 0) != 0},
                   {kRight, node.attribute<int64_t>("transB", 0) != 0},
                   {kOutput, false}};
  }

  std::optional<Variant> run(int32_t slot, const Pieces& pieces, const Shape& wish) {
    if (slot == kBias || !read(slot, pieces) || !complete(slot)) return std::nullopt;
    if (!parts_[kBatch].empty())
      transposed_[kLeft] = transposed_[kRight] = transposed_[kOutput] = transposed_[slot];
    const bool swapped = transposed_[kOutput];
    // A weight that comes first is stored so that the product need not transpose it.
    if (swapped && slot == kOutput && draft_.known(node_.inputs[kRight]) == Known::kStored)
      transposed_[kRight] = true;
    transposed_[kBias] = swapped;

    Variant variant{node_, {}, layout(kOutput), {}, {}, swapped};
    variant.is_slow = swapped && typical(width(kRows) * width(kColumns)) > kSmallMatrix &&
                      idle_lanes(width(kRows)) > idle_lanes(width(kColumns)) + kMostIdleLanes;
    for (int32_t input = 0; input < std::ssize(node_.inputs); ++input)
      variant.inputs.push_back(frame_.operands().contains(input) ? std::optional(layout(input))
                                                                 : std::nullopt);
    const bool flips_first = transposed_[swapped ? kRight : kLeft] != swapped;
    const bool flips_second = transposed_[swapped ? kLeft : kRight] != swapped;
    if (node_.op == "Gemm" || flips_first || flips_second) {
      if (!may_be_gemm()) return std::nullopt;
      variant.node.op = "Gemm";
      variant.node.attributes["transA"] = static_cast<int64_t>(flips_first);
      variant.node.attributes["transB"] = static_cast<int64_t>(flips_second);
    } else if (!swapped) {
      keep_leading_axes(variant, wish);
    }
    return variant;
  }

 private:
  [[nodiscard]] Part part_of(int32_t loop) const {
    if (frame_.use(loop) == Use::kAcross) return kInner;
    if (frame_.has(kLeft, loop) == frame_.has(kRight, loop)) return kBatch;
    return frame_.has(kLeft, loop) ? kRows : kColumns;
  }

  // Sorts the given operand's pieces into a batch and two runs.
  bool read(int32_t slot, Pieces pieces) {
    const auto [first, second] = parts_of(slot);
    const auto take = [&](Part part) {
      for (; !pieces.empty() && part_of(pieces.back().loop) == part; pieces.pop_back())
        parts_[part].insert(parts_[part].begin(), pieces.back());
      return !parts_[part].empty();
    };
    const bool is_second_last = take(second);
    const bool has_first = take(first);
    const bool is_transposed = !is_second_last && take(second) && has_first;
    if (has_first && !parts_[second].empty()) transposed_[slot] = is_transposed;
    parts_[kBatch] = pieces;
    // As a batch, rows or columns would make many small products of one large one.
    const auto is_batch = [this](const Piece& p) { return frame_.use(p.loop) == Use::kBatch; };
    return std::ranges::all_of(pieces, is_batch) || (slot == kOutput && splits_heads());
  }

  // Whether the result is [batch, heads, rows, columns], with a weight for each head. Swapped
  // factors are the better way to be rid of a Transpose, but they cannot serve a symbolic batch.
  [[nodiscard]] bool splits_heads() const {
    const Pieces& batch = parts_[kBatch];
    return node_.op == "MatMul" && draft_.known(node_.inputs[kRight]) == Known::kStored &&
           batch.size() == 2 && part_of(batch[0].loop) == kRows &&
           !size_of(batch[0].digits).fixed() && part_of(batch[1].loop) == kColumns &&
           !transposed_.at(kOutput) && width(kRows) != 1 &&
           typical(width(kColumns)) >= kNarrowestHead;
  }

  // Of the rows or the columns.
  [[nodiscard]] Size width(Part part) const {
    return product(frame_.layout(kOutput, parts_[part]).shape);
  }

  // The loops that the given operand lacks stay as they are.
  bool complete(int32_t slot) {
    for (const int32_t other : {kLeft, kRight}) {
      for (const int32_t loop : frame_.operands().at(other)) {
        if (frame_.has(slot, loop) || (other == kRight && frame_.has(kLeft, loop))) continue;
        if (frame_.use(loop) == Use::kBatch) return false;
        parts_[part_of(loop)].push_back(frame_.whole(loop));
      }
    }
    return true;
  }

  [[nodiscard]] Layout layout(int32_t slot) const {
    auto matrix = parts_of(slot);
    if (transposed_.at(slot)) std::swap(matrix[0], matrix[1]);
    Pieces pieces = parts_[kBatch];
    Shape shape = frame_.layout(slot, pieces).shape;
    for (const Part part : matrix) {
      pieces.insert(pieces.end(), parts_[part].begin(), parts_[part].end());
      shape.push_back(product(frame_.layout(slot, parts_[part]).shape));
    }
    if (slot == kBias && shape[0] == 1) shape.erase(shape.begin());
    return {frame_.layout(slot, pieces).map, shape};
  }

  [[nodiscard]] bool may_be_gemm() const {
    if (node_.op == "Gemm") return true;
    const ElementType type = draft_.type(node_.outputs[0]);
    const bool is_float = type == ElementType::kFloat || type == ElementType::kDouble ||
                          type == ElementType::kFloat16;
    // Runtimes fuse a MatMul with the DequantizeLinear of its factors.
    return is_float && draft_.graph().opset >= 11 &&
           !draft_.is_written_by(node_.inputs[kRight], "DequantizeLinear");
  }

  // A MatMul takes leading axes that its neighbours have, and saves them a Reshape.
  void keep_leading_axes(Variant& variant, const Shape& wish) const {
    if (wish.size() <= variant.output.shape.size() || std::ssize(wish) > draft_.options().max_rank)
      return;
    Layout left = layout(kLeft);
    const Shape leading(wish.begin(), wish.end() - 1);
    if (parts_[kBatch].empty() && product(leading) == left.shape[0]) {
      for (Shape* shape : {&left.shape, &variant.output.shape}) {
        shape->erase(shape->begin());
        shape->insert(shape->begin(), leading.begin(), leading.end());
      }
    } else if (wish[0] == 1) {
      for (Shape* shape : {&left.shape, &variant.output.shape}) shape->insert(shape->begin(), 1);
    }
    variant.inputs[kLeft] = left;
  }

  const Draft& draft_;
  const Node& node_;
  const Frame& frame_;
  std::array<Pieces, 4> parts_;
  std::map<int32_t, bool> transposed_;  // by slot
};

}  // namespace

std::optional<Frame> product_frame(const Draft& draft, const Node& node) {
  if (node.op != "MatMul" && node.op != "Gemm") return std::nullopt;
  const auto nest = loop_nest(draft.graph(), node);
  if (!nest) return std::nullopt;
  const Shape left = draft.shape(node.inputs[kLeft]);
  const Shape right = draft.shape(node.inputs[kRight]);
  if (left.size() < 2 || right.size() < 2) return std::nullopt;
  if (node.op == "MatMul" && left.back() != right[right.size() - 2]) return std::nullopt;
  // Against a single matrix, the leading axes are more rows.
  std::vector<Use> uses(nest->loops.size() - 3, right.size() == 2 ? Use::kFree : Use::kBatch);
  uses.insert(uses.end(), {Use::kFree, Use::kFree, Use::kAcross});
  return Frame::of(*nest, uses);
}

std::optional<Variant> product_variant(const Draft& draft, const Node& node, const Frame& frame,
                                       int32_t slot, const Pieces& pieces, const Shape& wish) {
  return ProductBuilder(draft, node, frame).run(slot, pieces, wish);
}

}  // namespace treefold::layout::rewrite
