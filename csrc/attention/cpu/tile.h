// What the forward and backward passes share: their arithmetic, and a tile's way to its logits.
#pragma once

#include <cstdint>
#include <numbers>

#include "attention/attention.h"
#include "attention/cpu/softmax_math.h"
#include "cpu/instruction_set.h"
#include "cpu/matrix_math.h"
#include "forest/mask.h"

namespace treefold::cpu {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

struct TileMath : MatrixMath {
  explicit TileMath(InstructionSet set)
      : MatrixMath(compiled_for<MatrixMath>(set)), softmax(compiled_for<SoftmaxMath>(set)) {}

  SoftmaxMath softmax;
};

// logits = a b, scaled, capped and in base 2. Both passes get the same bits, whichever factor holds
// the queries: were a huge logit an ulp above the forward pass's lse, its probability would be inf.
void compute_logits(const Matrix& logits, const Matrix& a, const Matrix& b,
                    const Attention& attention, const TileMath& math);

// Sets to -inf the logits [queries, keys] of the pairs that the mask hides.
void hide_unseen(const Matrix& logits, const Mask& mask, int32_t query_begin, int32_t key_begin);

}  // namespace treefold::cpu
