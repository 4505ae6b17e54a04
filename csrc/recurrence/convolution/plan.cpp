#include "recurrence/convolution/plan.h"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

namespace treefold::convolution {
namespace {

// Work is counted in tokens.
constexpr int64_t kStretchWork = 16;  // to fill the window, and to empty it
constexpr int64_t kLeastSpanWork = 32;

using Window = std::array<Row, kMaxWidth - 1>;  // the last rows of a path, the nearest first

class Planner {
 public:
  explicit Planner(int32_t width) : width_(width), reach_(width - 1) {}

  Plan plan(const Stretches& stretches, int32_t spans) && {
    const auto entries = static_cast<int32_t>(stretches.entries().size());
    std::vector<Window> at_fork(stretches.forks());
    for (int32_t row = 0; row < entries * reach_; ++row) {
      at_fork[row / reach_][reach_ - 1 - row % reach_] = {Home::kEntering, row};
    }
    add_spans(stretches, spans, at_fork);
    for (int32_t row = 0; row < stretches.exits() * reach_; ++row) {
      const Row source = at_fork[entries + row / reach_][reach_ - 1 - row % reach_];
      plan_.leaving.push_back(source);
      if (source.home != Home::kZeros) terms_[source].push_back({Home::kLeaving, row});
    }
    add_sums();
    return std::move(plan_);
  }

 private:
  void add_spans(const Stretches& stretches, int32_t spans, std::vector<Window>& at_fork) {
    const int64_t work = stretches.tokens() + kStretchWork * std::ssize(stretches.list());
    const int64_t span_work = std::max(kLeastSpanWork, (work + spans - 1) / spans);
    int64_t room = 0;
    for (const Stretch& stretch : stretches.list()) {
      Window window = stretch.from == kNone ? Window{} : at_fork[stretch.from];
      room -= kStretchWork;
      for (int32_t begin = stretch.begin; begin < stretch.end;) {
        if (room <= 0) {
          open_span();
          room += span_work;
        }
        const auto end = static_cast<int32_t>(std::min<int64_t>(stretch.end, begin + room));
        add_segment(begin, end, end < stretch.end || stretch.to != kNone, window);
        room -= end - begin;
        begin = end;
      }
      if (stretch.to != kNone) at_fork[stretch.to] = window;
    }
  }

  void open_span() {
    const auto segments = static_cast<int32_t>(plan_.segments.size());
    plan_.spans.push_back({{segments, segments}, {plan_.shares(), plan_.shares()}});
    for (int32_t tap = 0; tap <= width_; ++tap) share_of({Home::kTaps, tap});
  }

  // Also moves `window` to the segment's end.
  void add_segment(int32_t begin, int32_t end, bool continued, Window& window) {
    Segment segment{.begin = begin, .end = end, .before{}, .before_shares{}, .last_shares{}};
    std::ranges::copy(window, segment.before);
    for (int32_t back = 0; back < kMaxWidth - 1; ++back) {
      const bool own = back < end - begin;
      if (back < reach_) {
        window[back] = own ? Row{Home::kX, end - 1 - back} : segment.before[back - (end - begin)];
      }
      segment.before_shares[back] = share_of(segment.before[back]);
      segment.last_shares[back] = own && continued ? share_of(window[back]) : kNone;
    }
    plan_.segments.push_back(segment);
    ++plan_.spans.back().segments.end;
  }

  // In the open span. All its segments use one, so that many siblings need little memory.
  int32_t share_of(Row row) {
    if (row.home == Home::kZeros) return kNone;
    Range& shares = plan_.spans.back().shares;
    std::vector<Row>& terms = terms_[row];
    if (terms.empty() || terms.back().index < shares.begin) {
      terms.push_back({Home::kShares, shares.end++});
    }
    return terms.back().index;
  }

  void add_sums() {
    // Without tokens, the taps' gradient must still be written.
    for (int32_t tap = 0; tap <= width_; ++tap) terms_.try_emplace({Home::kTaps, tap});
    for (const auto& [total, terms] : terms_) {
      const auto begin = static_cast<int32_t>(plan_.terms.size());
      plan_.terms.insert(plan_.terms.end(), terms.begin(), terms.end());
      plan_.sums.push_back({total, {begin, static_cast<int32_t>(plan_.terms.size())}});
    }
  }

  Plan plan_;
  int32_t width_;
  int32_t reach_;
  std::map<Row, std::vector<Row>> terms_;  // of each row's gradient
};

}  // namespace

Plan make_plan(const Stretches& stretches, int32_t width, int32_t spans) {
  if (width < 1 || width > kMaxWidth) {
    throw std::invalid_argument("width: must be from 1 to " + std::to_string(kMaxWidth));
  }
  return Planner(width).plan(stretches, std::max(spans, 1));
}

}  // namespace treefold::convolution
