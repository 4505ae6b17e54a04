#include "layout/rewrite/rewrite.h"

#include <array>
#include <string_view>

#include "layout/rewrite/draft.h"
#include "layout/rewrite/finish.h"
#include "layout/rewrite/passes.h"

namespace treefold::layout::rewrite {
namespace {

constexpr int64_t kOldestOpset = 7;  // before it, operators broadcast by other rules
constexpr std::string_view kKept = "kept::";

constexpr std::array kPasses = {merge_duplicates,    compose_copies, merge_slices,
                                move_signs,          absorb_pads,    absorb_repeats,
                                absorb_block_orders, bypass_concats, narrow_writers,
                                choose_layouts,      lower_ranks};

// Every change is a gain, so this ends.
void run_to_fixed_point(Draft& draft) {
  for (size_t next = 0, idle = 0; idle < kPasses.size(); ++next) {
    bool (*const pass)(Draft&) = kPasses[next % kPasses.size()];
    idle = pass(draft) ? 0 : idle + 1;
  }
}

}  // namespace

Result rewrite(const Graph& graph, const Options& options) {
  if (graph.opset < kOldestOpset) return {graph, 0, {}};
  // As a vendor's operator, a node is a barrier to every pass.
  Graph guarded = graph;
  for (Node& node : guarded.nodes)
    if (options.keep.contains(node.origin)) node.op.insert(0, kKept);
  Draft draft(guarded, options);
  run_to_fixed_point(draft);
  draft.fuses = true;
  if (compose_copies(draft)) run_to_fixed_point(draft);
  Result result{finish(draft), draft.proofs(), draft.unproved()};
  for (Node& node : result.graph.nodes)
    if (options.keep.contains(node.origin)) node.op.erase(0, kKept.size());
  return result;
}

}  // namespace treefold::layout::rewrite
