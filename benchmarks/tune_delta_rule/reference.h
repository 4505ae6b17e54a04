// The normalised delta rule and its gradients for one head, token by token, in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace treefold::bench {

inline constexpr size_t kSize = 128;

// q, k, v and out have kSize values a token; g and beta have one.
struct Values {
  std::vector<double> q, k, v, g, beta, out;
};

class Recurrence {
 public:
  // A token's parent comes before it, or is negative. `given.out` is the output's gradient.
  Recurrence(const std::vector<int>& parents, const Values& given)
      : parents_(parents), given_(given), found_(given), states_(parents.size() + 1, zeros()) {
    for (size_t token = 0; token < parents.size(); ++token) forward(token);
    d_states_.assign(states_.size(), zeros());
    for (size_t token = parents.size(); token-- > 0;) backward(token);
  }

  // The output, and the gradient of each input.
  [[nodiscard]] const Values& found() const { return found_; }

 private:
  using Vector = std::vector<double>;

  struct Unit {
    Vector values;
    double scale;
  };

  static Vector zeros() { return Vector(kSize * kSize); }

  static Unit unit(const Vector& all, size_t token) {
    const std::span row(&all[token * kSize], kSize);
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 1e-6);
    Unit result{{}, 1 / std::sqrt(squares)};
    for (const double value : row) result.values.push_back(value * result.scale);
    return result;
  }

  static void through_norm(const Unit& x, const Vector& d_unit, double* d_x) {
    const double along = std::inner_product(d_unit.begin(), d_unit.end(), x.values.begin(), 0.0);
    for (size_t i = 0; i < kSize; ++i) d_x[i] = x.scale * (d_unit[i] - x.values[i] * along);
  }

  // The parent's state after the decay, and what it fails to predict of v.
  [[nodiscard]] std::pair<Vector, Vector> decayed(size_t token, const Vector& k) const {
    Vector state = states_[parents_[token] + 1];
    Vector error(&given_.v[token * kSize], &given_.v[token * kSize] + kSize);
    const double decay = std::exp(given_.g[token]);
    for (size_t at = 0; at < state.size(); ++at) {
      state[at] *= decay;
      error[at % kSize] -= state[at] * k[at / kSize];
    }
    return {state, error};
  }

  void forward(size_t token) {
    const Vector q = unit(given_.q, token).values;
    const Vector k = unit(given_.k, token).values;
    auto [state, error] = decayed(token, k);
    double* out = &found_.out[token * kSize];
    std::fill_n(out, kSize, 0);
    for (size_t at = 0; at < state.size(); ++at) {
      state[at] += given_.beta[token] * k[at / kSize] * error[at % kSize];
      out[at % kSize] += scale_ * state[at] * q[at / kSize];
    }
    states_[token + 1] = state;
  }

  void backward(size_t token) {
    const Unit q = unit(given_.q, token);
    const Unit k = unit(given_.k, token);
    const auto [before, error] = decayed(token, k.values);
    const double beta = given_.beta[token];
    const double* d_out = &given_.out[token * kSize];
    Vector& d_state = d_states_[token + 1];
    Vector d_q(kSize);
    Vector d_k(kSize);
    Vector d_error(kSize);
    found_.beta[token] = found_.g[token] = 0;
    for (size_t at = 0; at < d_state.size(); ++at) {
      const size_t i = at / kSize;
      const size_t j = at % kSize;
      d_state[at] += scale_ * q.values[i] * d_out[j];
      d_q[i] += scale_ * states_[token + 1][at] * d_out[j];
      d_k[i] += beta * d_state[at] * error[j];
      d_error[j] += beta * d_state[at] * k.values[i];
      found_.beta[token] += k.values[i] * d_state[at] * error[j];
    }
    const double decay = std::exp(given_.g[token]);
    for (size_t at = 0; at < d_state.size(); ++at) {
      const double d_before = d_state[at] - k.values[at / kSize] * d_error[at % kSize];
      d_k[at / kSize] -= before[at] * d_error[at % kSize];
      found_.g[token] += d_before * before[at];
      d_states_[parents_[token] + 1][at] += decay * d_before;
    }
    std::copy(d_error.begin(), d_error.end(), &found_.v[token * kSize]);
    through_norm(q, d_q, &found_.q[token * kSize]);
    through_norm(k, d_k, &found_.k[token * kSize]);
  }

  std::vector<int> parents_;
  Values given_, found_;
  double scale_ = 1 / std::sqrt(double{kSize});
  std::vector<Vector> states_, d_states_;  // the first is that before any root
};

}  // namespace treefold::bench
