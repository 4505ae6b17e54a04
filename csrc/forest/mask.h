// Which keys a query sees. Every kernel masks through this file.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "forest/forest.h"

#ifdef __CUDACC__
#define TREEFOLD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TREEFOLD_HOST_DEVICE inline
#endif

namespace treefold {

inline constexpr int32_t kNoWindow = 0;

// The begin and end of tokens that see one another both ways, as an image's do in Gemma.
using TwoWaySpan = std::pair<int32_t, int32_t>;

// Positions grow with the index along a path, so a window is a lower bound on the key's index.
//
// `first_query` is the key, or the first token of its two-way span. It comes to the same to pass
// the key there, and the last token of the query's span as `query`.
TREEFOLD_HOST_DEVICE constexpr bool sees(int32_t query, int32_t first_key, int32_t key,
                                         int32_t first_query, int32_t key_end) {
  return first_key <= key && first_query <= query && query < key_end;
}

struct Extremes {
  int32_t min;
  int32_t max;
};

// What planners need of the mask. Without a window it holds nothing per token, so that a new
// batch's tables are written once, where they are needed.
class CompactMask {
 public:
  // Kernels read whole tiles, so the tables run this far past the last token; nothing is seen
  // there.
  static constexpr int32_t kPadding = 512;

  // Throws std::invalid_argument unless the spans ascend, and none holds a fork or the context's
  // end.
  CompactMask(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way = {});

  [[nodiscard]] int32_t window() const { return window_; }
  [[nodiscard]] bool causal() const { return two_way_.empty(); }

  // The two-way span that holds the token, or else the token alone.
  [[nodiscard]] TwoWaySpan span_of(int32_t token) const;

  // Each token's first key. Only under a window.
  [[nodiscard]] std::span<const int32_t> window_starts() const { return window_starts_; }

  // Of the tokens from `begin` to `end`, of which there must be some.
  [[nodiscard]] Extremes first_keys(int32_t begin, int32_t end) const;

  // Fills the tables of a Mask, padding included.
  void write(int32_t* first_key, int32_t* end) const;
  void write_spans(int32_t* first_query, int32_t* last_key) const;

 private:
  struct Stretch {
    int32_t end;
    int32_t subtree_end;
    int32_t root;
  };

  void check_spans(const Forest& forest) const;

  int32_t window_;
  std::vector<TwoWaySpan> two_way_;
  std::vector<Stretch> runs_;
  std::vector<int32_t> window_starts_;
};

// The arguments of `sees`, per token.
struct Mask : CompactMask {
  std::vector<int32_t> first_key;    // the oldest ancestor inside the token's window
  std::vector<int32_t> end;          // just past the token's subtree
  std::vector<int32_t> first_query;  // the first token of its two-way span, or the token itself
  std::vector<int32_t> last_key;     // likewise, the last

  Mask(const Forest& forest, int32_t window, std::vector<TwoWaySpan> two_way = {});
};

}  // namespace treefold
