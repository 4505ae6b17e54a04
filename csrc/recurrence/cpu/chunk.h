// The delta rule for a chunk of neighbouring tokens, as products of matrices.
//
// Q, K and V have a row for each token, and S is the state before the chunk. Let
//
//   W = diag(beta) K              the keys as they are written to the state
//   Gamma_ij = exp(g_j+1 + .. + g_i)   how much of token j's write is left at token i, for j <= i
//   e_i = exp(g_0 + .. + g_i)     how much of S is left at token i
//   f_j = Gamma_last,j            how much of token j's write is left after the chunk
//
// A token's error depends on the errors before it, through L, and its output on those up to its
// own, through M. With * elementwise, and L's diagonal taken as zero:
//
//   L = K W^T * Gamma      E = (I + L)^-1 (V - diag(e) K S)
//   M = Q W^T * Gamma      O = scale (diag(e) Q S + M E)
//                          S' = e_last S + W^T diag(f) E
#pragma once

#include <array>
#include <cstdint>

#include "cpu/matrix_math.h"
#include "recurrence/delta_rule.h"

namespace treefold::cpu {

// More tokens would waste more arithmetic on L and M; fewer would pass over the state more often.
inline constexpr int32_t kChunkTokens = 32;

// Some of one head's value columns. The state's columns never meet, so slices are independent.
struct Slice {
  int32_t head;
  int32_t first_column;
  int32_t columns;
};

using PerToken = std::array<float, kChunkTokens>;

// A slice's share of the gradients that other slices and heads add to as well.
struct Shares {
  Matrix q, k;
  PerToken g, beta;
};

// One thread's working memory, which holds one chunk at a time.
class Chunk {
 public:
  Chunk(const DeltaRule& rule, const MatrixMath& math, int32_t max_columns);

  // Finds the tokens' errors. `state` is S, [key size, columns], and the calls below read it again.
  void load(const Slice& slice, int32_t begin, int32_t end, const Matrix& state);

  void store_output();

  // Writes S' to `next`, which may be S itself.
  void advance(const Matrix& next);

  // Turns `d_state` from the gradient of S' into that of S, and stores the gradient of V.
  // The result lasts until the next `load`.
  Shares differentiate(const DeltaGradients& gradients, const Matrix& d_state);

 private:
  // Q or K, and what each row was multiplied by to normalise it.
  struct Vectors {
    Matrix rows;
    PerToken inverse_norms;
  };

  [[nodiscard]] Rows value_rows(const Tensor& tensor) const;
  Matrix load_values(const Tensor& tensor);
  Vectors load_vectors(const Tensor& tensor);
  void differentiate_norm(const Matrix& gradient, const Vectors& vectors) const;
  void find_decays();
  [[nodiscard]] Matrix decayed(const Matrix& pairs) const;  // pairs * Gamma, in place
  void solve(const Matrix& x) const;
  void solve_transposed(const Matrix& x) const;

  // These return new matrices, which last until the next `load`.
  Matrix blank(int32_t columns);
  Matrix product(const Matrix& a, const Matrix& b, float scale = 1);
  Matrix scaled(const PerToken& factors, const Matrix& matrix);  // diag(factors) matrix
  Matrix transposed(const Matrix& matrix);

  const DeltaRule& rule_;
  const MatrixMath& math_;
  Buffer blanks_;
  Buffer transposes_;
  int32_t blanks_taken_ = 0;
  int32_t transposes_taken_ = 0;

  Slice slice_{};
  int32_t begin_ = 0;
  int32_t tokens_ = 0;
  Vectors k_{};
  Matrix state_{}, w_{}, w_t_{}, gamma_{}, l_{}, errors_{};
  PerToken beta_{}, e_{}, f_{};
};

}  // namespace treefold::cpu
