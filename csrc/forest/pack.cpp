#include "forest/pack.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace treefold {
namespace {

// The first position in [begin, end) at which two sequences differ, or `end`.
int32_t first_difference(const int64_t* left, const int64_t* right, int32_t begin, int32_t end) {
  constexpr int32_t kBlock = 64;  // compared by memcmp, which is vectorised
  while (end - begin >= kBlock && std::equal(left + begin, left + begin + kBlock, right + begin)) {
    begin += kBlock;
  }
  while (begin < end && left[begin] == right[begin]) ++begin;
  return begin;
}

// Grows the branches, one sequence at a time.
class RadixTree {
 public:
  // A sequence adds at most one branch, so the hash table never grows.
  explicit RadixTree(size_t sequences) : slots_(std::bit_ceil(2 * sequences + 1), kNone) {
    branches_.reserve(sequences);
  }

  struct Added {
    int32_t branch;  // that holds the sequence's last token
    int32_t shared;  // how many of its tokens the tree had already
  };

  Added add(const int64_t* ids, int32_t length) {
    auto [branch, shared] = follow_latest(ids, length);
    while (shared < length) {
      if (branch != kNone && shared == branches_[branch].end) {
        branches_[branch].ids = ids;
        branches_[branch].end = length;
        break;
      }
      int32_t& child = slot(branch, shared, ids[shared]);
      if (child == kNone) {
        child = static_cast<int32_t>(branches_.size());
        branches_.push_back({ids, branch, shared, length});
        branch = child;
        break;
      }
      branch = child;
      shared = follow(branch, ids, shared + 1, length);
    }
    latest_ = branch;
    return {branch, shared};
  }

  std::vector<Branch> take_branches() && { return std::move(branches_); }

 private:
  [[nodiscard]] int32_t follow(int32_t branch, const int64_t* ids, int32_t from,
                               int32_t length) const {
    const Branch& known = branches_[branch];
    return first_difference(known.ids, ids, from, std::min(known.end, length));
  }

  // Neighbours tend to share the most, and comparing with one skips every fork on the way.
  [[nodiscard]] Added follow_latest(const int64_t* ids, int32_t length) const {
    if (latest_ == kNone) return {kNone, 0};
    const int32_t shared = follow(latest_, ids, 0, length);
    int32_t branch = latest_;
    while (branch != kNone && branches_[branch].begin >= shared) branch = branches_[branch].parent;
    if (branch == kNone) return {kNone, 0};
    return {branch, follow(branch, ids, shared, length)};
  }

  // Where the branch that leaves `parent` at `position` with `id` is, or would go.
  int32_t& slot(int32_t parent, int32_t position, int64_t id) {
    const uint64_t fork = static_cast<uint64_t>(parent) << 32 | static_cast<uint64_t>(position);
    for (uint64_t probe = mix(mix(fork) ^ static_cast<uint64_t>(id));; ++probe) {
      int32_t& found = slots_[probe & (slots_.size() - 1)];
      if (found == kNone) return found;
      const Branch& known = branches_[found];
      if (known.parent == parent && known.begin == position && known.ids[position] == id) {
        return found;
      }
    }
  }

  // SplitMix64's finaliser: regular ids, such as multiples of a power of two, do not cluster.
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  std::vector<Branch> branches_;
  std::vector<int32_t> slots_;
  int32_t latest_ = kNone;  // where the previous sequence ended
};

// Each branch's children as a linked list, in the reverse of their order in the layout: the
// earliest fork first and, at one fork, the last to appear first.
class Children {
 public:
  explicit Children(std::span<const Branch> branches)
      : first_(branches.size() + 1, kNone), next_(branches.size()) {
    // A bucket sort by the position of the fork, which keeps the time linear.
    int32_t last_fork = 0;
    for (const Branch& branch : branches) last_fork = std::max(last_fork, branch.begin);
    std::vector<int32_t> buckets(last_fork + 1, kNone);
    for (auto branch = static_cast<int32_t>(branches.size()) - 1; branch >= 0; --branch) {
      next_[branch] = std::exchange(buckets[branches[branch].begin], branch);
    }
    for (int32_t fork = last_fork; fork >= 0; --fork) {
      for (int32_t branch = buckets[fork]; branch != kNone;) {
        int32_t& first_sibling = first_[branches[branch].parent + 1];
        const int32_t next_in_bucket = next_[branch];
        next_[branch] = std::exchange(first_sibling, branch);
        branch = next_in_bucket;
      }
    }
  }

  // The children of kNone are the roots.
  [[nodiscard]] int32_t first(int32_t parent) const { return first_[parent + 1]; }
  [[nodiscard]] int32_t next(int32_t child) const { return next_[child]; }

 private:
  std::vector<int32_t> first_;
  std::vector<int32_t> next_;
};

struct Layout {
  std::vector<int32_t> order;
  std::vector<RunShape> runs;
  std::vector<int32_t> first_run;  // by branch
};

// Visits the branches depth first, and cuts each into runs at its forks.
Layout lay_out(std::span<const Branch> branches) {
  struct Pending {
    int32_t branch;
    int32_t parent_run;
  };
  const Children children(branches);
  std::vector<Pending> stack;
  for (int32_t root = children.first(kNone); root != kNone; root = children.next(root)) {
    stack.push_back({root, kNone});
  }

  Layout layout;
  layout.order.reserve(branches.size());
  layout.runs.reserve(2 * branches.size());
  layout.first_run.resize(branches.size());
  while (!stack.empty()) {
    const int32_t branch = stack.back().branch;
    int32_t run = stack.back().parent_run;
    stack.pop_back();
    layout.order.push_back(branch);
    layout.first_run[branch] = static_cast<int32_t>(layout.runs.size());

    int32_t position = branches[branch].begin;
    const auto cut_at = [&](int32_t end) {
      if (end == position) return;
      layout.runs.push_back({run, end - position});
      run = static_cast<int32_t>(layout.runs.size()) - 1;
      position = end;
    };
    for (int32_t child = children.first(branch); child != kNone; child = children.next(child)) {
      cut_at(branches[child].begin);
      stack.push_back({child, run});
    }
    cut_at(branches[branch].end);
  }
  return layout;
}

[[noreturn]] void refuse(std::string_view argument, size_t row, const std::string& fault) {
  throw std::invalid_argument(std::string(argument) + ": row " + std::to_string(row) + " " + fault);
}

void check_ids(Sequence ids, std::string_view argument, size_t row) {
  if (std::reduce(ids.begin(), ids.end(), int64_t{0}, std::bit_or{}) >= 0) return;
  refuse(argument, row, "holds the negative id " + std::to_string(std::ranges::min(ids)));
}

void check_tokens(size_t tokens, std::string_view argument, size_t row) {
  if (tokens <= kMaxTokens) return;
  refuse(argument, row, "takes the forest past " + std::to_string(kMaxTokens) + " tokens");
}

}  // namespace

Packing::Packing(std::span<const Sequence> sequences, std::string_view argument)
    : paths_(sequences.size(), {kNone, 0}) {
  RadixTree tree(sequences.size());
  for (size_t row = 0; row < sequences.size(); ++row) {
    const Sequence ids = sequences[row];
    if (ids.empty()) continue;
    check_tokens(ids.size(), argument, row);
    const auto length = static_cast<int32_t>(ids.size());
    const auto [branch, shared] = tree.add(ids.data(), length);
    tokens_ += length - shared;
    check_tokens(tokens_, argument, row);
    check_ids(ids.subspan(shared), argument, row);
    paths_[row] = {branch, length};  // until the branch has runs
  }
  branches_ = std::move(tree).take_branches();

  Layout layout = lay_out(branches_);
  for (Path& path : paths_) {
    if (path.run != kNone) path.run = layout.first_run[path.run];
  }
  order_ = std::move(layout.order);
  runs_ = std::move(layout.runs);
}

void Packing::write_tokens(std::span<int64_t> ids, std::span<int64_t> positions) const {
  size_t token = 0;
  for (const int32_t index : order_) {
    const Branch branch = branches_[index];
    for (int64_t position = branch.begin; position < branch.end; ++position, ++token) {
      ids[token] = branch.ids[position];
      positions[token] = position;
    }
  }
}

void write_index(const Forest& forest, Path path, std::span<int64_t> index) {
  int32_t end = path.length;
  for (int32_t current = path.run; current != kNone;) {
    const Run& run = forest.runs()[current];
    std::iota(index.begin() + run.position, index.begin() + end, int64_t{run.begin});
    end = run.position;
    current = run.parent;
  }
}

}  // namespace treefold
