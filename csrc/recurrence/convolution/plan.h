// How the convolution divides a forest among workers.
//
//   tokens     a a a a a a a a a a|b b b|c c|d d d d d       a is the parent of b, c and d
//   segments   [-----------][-----][----][---][--------]
//   spans      [-----------][-----------][-------------]
//
// A worker takes some channels of one *span*, and slides a window along each of its *segments*.
//
// Backward, the last rows of a segment also get gradient from the segments below it. Each span
// collects its part of such a row in a float32 *share*, and so for the taps. A second step *sums*
// each row's shares. No two workers add to one number, so the order of additions is fixed.
#pragma once

#include <cstdint>
#include <vector>

#include "recurrence/convolution/convolution.h"
#include "recurrence/stretches.h"

namespace treefold::convolution {

// The tensor that a row lies in, or in whose gradient.
enum class Home : uint8_t { kZeros, kX, kEntering, kLeaving, kTaps, kShares };

struct Row {
  Home home = Home::kZeros;
  int32_t index = 0;

  auto operator<=>(const Row&) const = default;
};

// Tokens of one stretch. The arrays go up the path, the nearest row first.
struct Segment {
  int32_t begin;
  int32_t end;
  Row before[kMaxWidth - 1];
  int32_t before_shares[kMaxWidth - 1];  // kNone for zeros
  int32_t last_shares[kMaxWidth - 1];    // kNone if no other segment reads that row
};

struct Range {
  int32_t begin;
  int32_t end;
};

struct Span {
  Range segments;
  Range shares;  // the taps' come first
};

struct Sum {
  Row total;
  Range terms;
};

// A plan as kernels read it, in the host's memory or a device's.
struct Tables {
  const Span* spans;
  const Segment* segments;
  const Row* leaving;
  const Sum* sums;
  const Row* terms;
  float* shares;  // scratch of the backward pass
};

struct Plan {
  std::vector<Span> spans;
  std::vector<Segment> segments;
  std::vector<Row> leaving;  // what each row of `leaving` is a copy of
  std::vector<Sum> sums;
  std::vector<Row> terms;

  [[nodiscard]] int32_t shares() const { return spans.empty() ? 0 : spans.back().shares.end; }
};

// Makes at most `spans` spans, of equal work. Throws std::invalid_argument for a bad `width`.
Plan make_plan(const Stretches& stretches, int32_t width, int32_t spans);

}  // namespace treefold::convolution
