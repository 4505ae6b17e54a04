#include "recurrence/cpu/chunk.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace treefold::cpu {
namespace {

// The most that `load` and `differentiate` take together.
constexpr int32_t kBlanks = 20;
constexpr int32_t kTransposes = 4;

// Tiny decays become 0, or their products would be denormal, which is slow.
float flushed(double decay) { return decay < 0x1p-100 ? 0 : static_cast<float>(decay); }

// Of the two matrices' rows number `row`. Several sums, so that the compiler can use vectors.
float dot(const Matrix& a, const Matrix& b, int32_t row) {
  const float* x = row_of(a, row);
  const float* y = row_of(b, row);
  std::array<float, 8> sums{};
  int32_t column = 0;
  for (; column + std::ssize(sums) <= a.columns; column += sums.size()) {
    for (size_t lane = 0; lane < sums.size(); ++lane)
      sums[lane] += x[column + lane] * y[column + lane];
  }
  return std::inner_product(x + column, x + a.columns, y + column,
                            std::reduce(sums.begin(), sums.end()));
}

void scale_row(const Matrix& to, const Matrix& from, int32_t row, float factor) {
  const float* x = row_of(from, row);
  std::transform(x, x + from.columns, row_of(to, row), [=](float value) { return factor * value; });
}

void add_row(const Matrix& to, const Matrix& from, int32_t row, float factor) {
  const float* x = row_of(from, row);
  float* y = row_of(to, row);
  for (int32_t column = 0; column < from.columns; ++column) y[column] += factor * x[column];
}

void scale(const Matrix& to, const Matrix& from, float factor) {
  for (int32_t row = 0; row < from.rows; ++row) scale_row(to, from, row, factor);
}

// The `count` entries of one row from `column` on.
Matrix part_of_row(const Matrix& matrix, int32_t row, int32_t column, int32_t count) {
  return matrix.slice(row, 1).transposed().slice(column, count).transposed();
}

// The gradient of g. Every decay is exp of a sum of some g, and passes "its value times its
// gradient" to each of them. Nothing is subtracted, so tiny gradients survive beside large ones.
class DecayGradient {
 public:
  explicit DecayGradient(const Matrix& pairs) : pairs_(pairs) { fill(pairs_, 0); }

  // For Gamma, where `decayed` is something * Gamma.
  void add_gamma(const Matrix& decayed, const Matrix& gradient) {
    for (int32_t i = 0; i < pairs_.rows; ++i) {
      for (int32_t j = 0; j < i; ++j) pairs_.at(i, j) += decayed.at(i, j) * gradient.at(i, j);
    }
  }
  void add_e(int32_t token, float value) { from_state_[token] += value; }
  void add_f(int32_t token, float value) { pairs_.at(pairs_.rows - 1, token) += value; }

  // g_t decays whatever passes from before token t, to token t or a later one.
  [[nodiscard]] PerToken sum() const {
    PerToken d_g{};
    PerToken from_token{};
    float from_state = 0;
    for (int32_t t = pairs_.rows - 1; t >= 0; --t) {
      for (int32_t j = 0; j < t; ++j) from_token[j] += pairs_.at(t, j);
      from_state += from_state_[t];
      d_g[t] = std::reduce(from_token.begin(), from_token.begin() + t, from_state);
    }
    return d_g;
  }

 private:
  Matrix pairs_;  // [i, j]: from token j to token i; only j < i counts
  PerToken from_state_{};
};

}  // namespace

Chunk::Chunk(const DeltaRule& rule, const MatrixMath& math, int32_t max_columns)
    : rule_(rule),
      math_(math),
      blanks_(kChunkTokens, std::max({rule.key_size, max_columns, kChunkTokens}), kBlanks),
      transposes_(std::max(rule.key_size, max_columns), std::max(rule.key_size, kChunkTokens),
                  kTransposes) {}

void Chunk::load(const Slice& slice, int32_t begin, int32_t end, const Matrix& state) {
  slice_ = slice;
  begin_ = begin;
  tokens_ = end - begin;
  state_ = state;
  blanks_taken_ = transposes_taken_ = 0;

  find_decays();
  for (int32_t i = 0; i < tokens_; ++i) {
    beta_[i] = rule_.beta[int64_t{begin + i} * rule_.heads + slice.head];
  }
  k_ = load_vectors(rule_.k);
  w_ = scaled(beta_, k_.rows);
  w_t_ = transposed(w_);
  errors_ = load_values(rule_.v);
  if (rule_.correct) {
    l_ = decayed(product(k_.rows, w_t_));
    math_.multiply_add(errors_, scaled(e_, k_.rows), state_, -1);
    solve(errors_);
  }
}

void Chunk::store_output() {
  const Matrix q = load_vectors(rule_.q).rows;
  const Matrix out = product(scaled(e_, q), state_, rule_.scale);
  math_.multiply_add(out, decayed(product(q, w_t_)), errors_, rule_.scale);
  math_.store(value_rows(rule_.out), out);
}

void Chunk::advance(const Matrix& next) {
  scale(next, state_, e_[tokens_ - 1]);
  math_.multiply_add(next, w_.transposed(), scaled(f_, errors_), 1);
}

Shares Chunk::differentiate(const DeltaGradients& gradients, const Matrix& d_state) {
  const int32_t last = tokens_ - 1;
  const Vectors q = load_vectors(rule_.q);
  const Matrix m = decayed(product(q.rows, w_t_));
  const Matrix state_t = transposed(state_);
  const Matrix errors_t = transposed(errors_);
  const Matrix d_out = load_values(gradients.out);
  scale(d_out, d_out, rule_.scale);
  DecayGradient d_decays(blank(tokens_));

  // Through S' = e_last S + W^T diag(f) E.
  const Matrix d_errors = product(scaled(f_, w_), d_state);
  const Matrix d_w = product(scaled(f_, errors_), transposed(d_state));
  scale(d_state, d_state, e_[last]);
  for (int32_t i = 0; i < tokens_; ++i) d_decays.add_f(i, dot(d_w, w_, i));
  for (int32_t row = 0; row < state_.rows; ++row) d_decays.add_e(last, dot(d_state, state_, row));

  // Q and K both read the state and the chunk's errors, as diag(e) X S + (X W^T * Gamma) E.
  // Given that sum's gradient, and the gradient of the matrix in brackets, this returns that of X.
  const auto differentiate_read = [&](const Matrix& x, const Matrix& d_sum, const Matrix& d_pairs) {
    const Matrix to_state = scaled(e_, d_sum);
    math_.multiply_add(d_state, x.transposed(), to_state, 1);
    const Matrix d_x = product(to_state, state_t);
    for (int32_t i = 0; i < tokens_; ++i) d_decays.add_e(i, dot(d_x, x, i));
    const Matrix d_products = decayed(d_pairs);
    math_.multiply_add(d_x, d_products, w_, 1);
    math_.multiply_add(d_w, d_products.transposed(), x, 1);
    return d_x;
  };

  // Through O = diag(e) Q S + M E.
  math_.multiply_add(d_errors, m.transposed(), d_out, 1);
  const Matrix d_m = product(d_out, errors_t);
  d_decays.add_gamma(m, d_m);
  Shares shares{.q = differentiate_read(q.rows, d_out, d_m), .k = {}, .g = {}, .beta = {}};

  // Through E = V - (diag(e) K S + L E).
  const Matrix d_v = d_errors;
  if (rule_.correct) solve_transposed(d_v);
  math_.store(value_rows(gradients.v), d_v);
  if (rule_.correct) {
    const Matrix d_prediction = d_v;
    scale(d_prediction, d_v, -1);
    const Matrix d_l = product(d_prediction, errors_t);
    for (int32_t i = 0; i < tokens_; ++i) d_l.at(i, i) = 0;
    d_decays.add_gamma(l_, d_l);
    shares.k = differentiate_read(k_.rows, d_prediction, d_l);
  } else {
    shares.k = blank(rule_.key_size);
    fill(shares.k, 0);
  }

  // Through W = diag(beta) K, the decays and the norms.
  for (int32_t i = 0; i < tokens_; ++i) {
    shares.beta[i] = dot(d_w, k_.rows, i);
    add_row(shares.k, d_w, i, beta_[i]);
  }
  shares.g = d_decays.sum();
  differentiate_norm(shares.q, q);
  differentiate_norm(shares.k, k_);
  return shares;
}

Rows Chunk::value_rows(const Tensor& tensor) const {
  return rows_of(tensor, rule_.dtype, begin_, slice_.head, slice_.first_column);
}

Matrix Chunk::load_values(const Tensor& tensor) {
  const Matrix values = blank(slice_.columns);
  math_.load(values, value_rows(tensor));
  return values;
}

Chunk::Vectors Chunk::load_vectors(const Tensor& tensor) {
  const int32_t key_head = slice_.head / (rule_.heads / rule_.key_heads);
  Vectors x{.rows = blank(rule_.key_size), .inverse_norms = {}};
  math_.load(x.rows, rows_of(tensor, rule_.dtype, begin_, key_head));
  if (!rule_.normalize) return x;
  for (int32_t i = 0; i < tokens_; ++i) {
    x.inverse_norms[i] = 1 / std::sqrt(dot(x.rows, x.rows, i) + kNormEpsilon);
    scale_row(x.rows, x.rows, i, x.inverse_norms[i]);
  }
  return x;
}

void Chunk::differentiate_norm(const Matrix& gradient, const Vectors& vectors) const {
  if (!rule_.normalize) return;
  for (int32_t i = 0; i < tokens_; ++i) {
    add_row(gradient, vectors.rows, i, -dot(gradient, vectors.rows, i));
    scale_row(gradient, gradient, i, vectors.inverse_norms[i]);
  }
}

// As running products. In differences of a running sum, one g of -90 would drown the tiny ones
// after it, and one of -inf would give NaN.
void Chunk::find_decays() {
  gamma_ = blank(tokens_);
  double of_state = 1;
  std::array<double, kChunkTokens> of_token{};
  for (int32_t i = 0; i < tokens_; ++i) {
    const double decay = std::exp(double{rule_.g[int64_t{begin_ + i} * rule_.heads + slice_.head]});
    of_state *= decay;
    e_[i] = flushed(of_state);
    for (int32_t j = 0; j < i; ++j) of_token[j] *= decay;
    of_token[i] = 1;
    std::transform(of_token.begin(), of_token.begin() + i + 1, row_of(gamma_, i), flushed);
  }
  std::copy_n(row_of(gamma_, tokens_ - 1), tokens_, f_.begin());
}

// x = (I + L)^-1 x, from the first row down.
void Chunk::solve(const Matrix& x) const {
  for (int32_t i = 1; i < tokens_; ++i) {
    math_.multiply_add(x.slice(i, 1), part_of_row(l_, i, 0, i), x.slice(0, i), -1);
  }
}

// x = (I + L)^-T x, from the last row up.
void Chunk::solve_transposed(const Matrix& x) const {
  for (int32_t i = tokens_ - 2; i >= 0; --i) {
    const int32_t later = tokens_ - (i + 1);
    math_.multiply_add(x.slice(i, 1), part_of_row(l_.transposed(), i, i + 1, later),
                       x.slice(i + 1, later), -1);
  }
}

Matrix Chunk::blank(int32_t columns) { return blanks_.matrix(tokens_, columns, blanks_taken_++); }

Matrix Chunk::product(const Matrix& a, const Matrix& b, float scale) {
  const Matrix c = blank(b.columns);
  math_.multiply(c, a, b, scale);
  return c;
}

Matrix Chunk::scaled(const PerToken& factors, const Matrix& matrix) {
  const Matrix result = blank(matrix.columns);
  for (int32_t i = 0; i < tokens_; ++i) scale_row(result, matrix, i, factors[i]);
  return result;
}

// A product's right factor must lie along rows, so `Matrix::transposed` will not do for one.
Matrix Chunk::transposed(const Matrix& matrix) {
  const Matrix result = transposes_.matrix(matrix.columns, matrix.rows, transposes_taken_++);
  copy(result, matrix.transposed());
  return result;
}

Matrix Chunk::decayed(const Matrix& pairs) const {
  for (int32_t i = 0; i < tokens_; ++i) {
    float* row = row_of(pairs, i);
    std::transform(row, row + i + 1, row_of(gamma_, i), row, std::multiplies{});
    std::fill(row + i + 1, row + tokens_, 0.0F);
  }
  return pairs;
}

}  // namespace treefold::cpu
