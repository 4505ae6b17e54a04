// What the forward and backward passes share: working memory, and a tile's way to its logits.
#pragma once

#include <array>
#include <cstdint>
#include <numbers>
#include <vector>

#include "attention/attention.h"
#include "attention/cpu/tile_math.h"
#include "forest/mask.h"

namespace treefold::cpu {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// Memory for `count` matrices of up to the given size, at first all zero.
class Buffer {
 public:
  Buffer(int32_t rows, int32_t columns, int64_t count = 1);

  [[nodiscard]] Matrix matrix(int32_t rows, int32_t columns, int64_t index = 0);

 private:
  struct alignas(kMaxLanes * sizeof(float)) Line {
    std::array<float, kMaxLanes> values;
  };

  int64_t lines_per_row_;
  int64_t lines_per_matrix_;
  std::vector<Line> lines_;
};

// One head's rows of a tensor, from `row` on.
Rows rows_of(const Tensor& tensor, DType dtype, int32_t row, int32_t head);

void fill(const Matrix& matrix, float value);
void copy(const Matrix& to, const Matrix& from);
void add(const Matrix& to, const Matrix& from);

// logits = a b, scaled, capped and in base 2. Both passes get the same bits, whichever factor holds
// the queries: were a huge logit an ulp above the forward pass's lse, its probability would be inf.
void compute_logits(const Matrix& logits, const Matrix& a, const Matrix& b,
                    const Attention& attention, const TileMath& math);

// Sets to -inf the logits [queries, keys] of the pairs that the mask hides.
void hide_unseen(const Matrix& logits, const Mask& mask, int32_t query_begin, int32_t key_begin);

}  // namespace treefold::cpu
