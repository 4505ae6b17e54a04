#include "forest/mask.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

namespace treefold {
namespace {

std::vector<int32_t> find_window_starts(const Forest& forest, int32_t window) {
  std::vector<int32_t> starts(forest.tokens());
  std::vector<int32_t> path;  // the token at each position, on the way to the current run
  for (const Run& run : forest.runs()) {
    path.resize(run.position + run.end - run.begin);
    std::iota(path.begin() + run.position, path.end(), run.begin);
    for (int32_t token = run.begin; token < run.end; ++token) {
      starts[token] = path[std::max(run.position + (token - run.begin) - window + 1, 0)];
    }
  }
  return starts;
}

}  // namespace

CompactMask::CompactMask(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way)
    : window_(window), two_way_(std::move(two_way)) {
  if (window < 0) throw std::invalid_argument("window: must not be negative");
  runs_.reserve(forest.runs().size());
  int32_t root = 0;
  for (const Run& run : forest.runs()) {
    if (run.parent == kNone) root = run.begin;
    runs_.push_back({run.end, run.subtree_end, root});
  }
  if (window != kNoWindow) window_starts_ = find_window_starts(forest, window);
  check_spans(forest);
}

void CompactMask::check_spans(const Forest& forest) const {
  int32_t last_end = 0;
  for (const TwoWaySpan& span : two_way_) {
    const auto refuse = [&](const std::string& fault) {
      throw std::invalid_argument("two_way: the span from " + std::to_string(span.first) + " to " +
                                  std::to_string(span.second) + " " + fault);
    };
    const auto [begin, end] = span;
    if (begin < last_end || end <= begin || end > forest.tokens()) {
      refuse("is empty, out of order or outside the forest");
    }
    if (begin < forest.context() && forest.context() < end) refuse("crosses the context's end");
    // Each run of an unbranched stretch is the only child of the one before.
    for (auto run = std::ranges::upper_bound(runs_, begin, {}, &Stretch::end); run->end < end;
         ++run) {
      if (std::next(run)->subtree_end != run->subtree_end)
        refuse("holds a fork or a sequence's end");
    }
    last_end = end;
  }
}

TwoWaySpan CompactMask::span_of(int32_t token) const {
  const auto span = std::ranges::upper_bound(two_way_, token, {}, &TwoWaySpan::second);
  return span != two_way_.end() && span->first <= token ? *span : TwoWaySpan{token, token + 1};
}

// The first key never falls within a run, so only the runs' edges are read.
Extremes CompactMask::first_keys(int32_t begin, int32_t end) const {
  auto run = std::ranges::upper_bound(runs_, begin, {}, &Stretch::end);
  const auto at = [&](int32_t token) {
    return window_ == kNoWindow ? run->root : window_starts_[token];
  };
  Extremes found{at(begin), at(begin)};
  for (; begin < end; begin = run++->end) {
    found = {std::min(found.min, at(begin)), std::max(found.max, at(std::min(run->end, end) - 1))};
  }
  return found;
}

void CompactMask::write(int32_t* first_key, int32_t* end) const {
  std::ranges::copy(window_starts_, first_key);
  int32_t begin = 0;
  for (const Stretch& run : runs_) {
    if (window_ == kNoWindow) std::fill(first_key + begin, first_key + run.end, run.root);
    std::fill(end + begin, end + run.end, run.subtree_end);
    begin = run.end;
  }
  std::fill_n(first_key + begin, kPadding, kMaxTokens);
  std::fill_n(end + begin, kPadding, 0);
}

void CompactMask::write_spans(int32_t* first_query, int32_t* last_key) const {
  const int32_t padded = (runs_.empty() ? 0 : runs_.back().end) + kPadding;
  std::iota(first_query, first_query + padded, 0);
  std::iota(last_key, last_key + padded, 0);
  for (const auto& [begin, end] : two_way_) {
    std::fill(first_query + begin, first_query + end, begin);
    std::fill(last_key + begin, last_key + end, end - 1);
  }
}

Mask::Mask(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way)
    : CompactMask(forest, window, std::move(two_way)),
      first_key(forest.tokens() + kPadding),
      end(first_key.size()),
      first_query(first_key.size()),
      last_key(first_key.size()) {
  write(first_key.data(), end.data());
  write_spans(first_query.data(), last_key.data());
}

}  // namespace treefold
