#include "inspect/prefix_tree.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace treefold::inspect {

std::optional<Place> PrefixTree::after(Place place, Token token) const {
  if (place.branch != kNone) {
    const Branch& branch = branches_[place.branch];
    if (place.length < branch.end() && branch.at(place.length) == token) {
      return Place{place.branch, place.length + 1};
    }
  }
  const auto fork = forks_.find({place.branch, place.length, token});
  if (fork == forks_.end()) return std::nullopt;
  return Place{fork->second, place.length + 1};
}

Place PrefixTree::extend(Place place, std::span<const Token> tokens) {
  if (std::cmp_greater(tokens.size(), kMaxTokens - place.length)) {
    throw std::invalid_argument("a sequence may have at most " + std::to_string(kMaxTokens) +
                                " tokens");
  }
  for (; !tokens.empty(); tokens = tokens.subspan(1)) {
    const std::optional<Place> next = after(place, tokens.front());
    if (!next) break;
    place = *next;
  }
  if (tokens.empty()) return place;

  int32_t index = place.branch;
  if (index == kNone || place.length < branches_[index].end()) {
    index = static_cast<int32_t>(branches_.size());
    branches_.push_back({place, {}});
    forks_[{place.branch, place.length, tokens.front()}] = index;
  }
  Branch& branch = branches_[index];
  branch.tokens.insert(branch.tokens.end(), tokens.begin(), tokens.end());
  return {index, branch.end()};
}

std::vector<BranchRun> PrefixTree::runs() const {
  const auto count = static_cast<int32_t>(branches_.size());
  std::vector<std::vector<int32_t>> children(count);  // the latest first
  std::vector<std::pair<int32_t, int32_t>> waiting;   // a branch, and the run that it follows
  for (int32_t index = count - 1; index >= 0; --index) {
    const int32_t parent = branches_[index].stem.branch;
    if (parent == kNone) {
      waiting.emplace_back(index, kNone);
    } else {
      children[parent].push_back(index);
    }
  }

  std::vector<BranchRun> runs;
  while (!waiting.empty()) {
    auto [index, parent] = waiting.back();
    waiting.pop_back();
    int32_t position = branches_[index].begin();
    std::ranges::stable_sort(children[index], {},
                             [&](int32_t child) { return branches_[child].begin(); });
    for (const int32_t child : children[index]) {
      if (const int32_t fork = branches_[child].begin(); fork > position) {
        runs.push_back({parent, index, position, fork - position});
        parent = static_cast<int32_t>(runs.size()) - 1;
        position = fork;
      }
      waiting.emplace_back(child, parent);
    }
    runs.push_back({parent, index, position, branches_[index].end() - position});
  }
  return runs;
}

void PrefixTree::read(Place place, std::span<Token> out) const {
  int32_t end = place.length;
  for (; !out.empty(); place = branches_[place.branch].stem) {
    const Branch& branch = branches_[place.branch];
    if (end <= branch.begin()) continue;
    const auto held = std::span(branch.tokens).first(end - branch.begin());
    const size_t count = std::min(held.size(), out.size());
    std::ranges::copy(held.last(count), out.last(count).begin());
    out = out.first(out.size() - count);
    end = branch.begin();
  }
}

int32_t PrefixTree::common(Place a, Place b) const {
  while (a.branch != b.branch) {
    Place& later = a.branch > b.branch ? a : b;
    later = branches_[later.branch].stem;
  }
  return std::min(a.length, b.length);
}

}  // namespace treefold::inspect
