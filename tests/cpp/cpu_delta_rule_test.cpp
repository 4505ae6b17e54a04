// The delta rule's CPU kernel on tensors of exactly their size, so that the sanitizers see any
// stray access. tests/recurrence compares it with a reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "recurrence/cpu/kernel.h"
#include "samples.h"

namespace treefold::test {
namespace {

using Floats = std::vector<float>;

double inner_product(const Floats& a, const Floats& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The output is linear in q, and in v and the entering state together. So each of those, times its
// gradient, gives back the output times the output's gradient.
void check_delta_rule(int32_t key_size, int32_t value_size, bool correct, cpu::InstructionSet set) {
  constexpr int32_t kKeyHeads = 2;
  constexpr int32_t kHeads = 6;
  const Stretches stretches(Forest(comb(3, 35, false), 35), std::vector{4, 50});
  const int64_t tokens = stretches.tokens();
  Random random(0);
  const auto draw = [&](int64_t count, float largest) {
    Floats values(count);
    for (float& x : values) x = largest * static_cast<float>(random.between(0, 1000)) / 1000;
    return values;
  };
  const auto unwritten = [](const Floats& like) {
    return Floats(like.size(), std::numeric_limits<float>::quiet_NaN());
  };
  const auto tensor = [&](Floats& values, int64_t heads) {
    const int64_t stride = std::ssize(values) / tokens;
    return Tensor{values.data(), stride, stride / heads};
  };

  Floats q = draw(tokens * kKeyHeads * key_size, 1);
  Floats k = draw(std::ssize(q), 1 / std::sqrt(static_cast<float>(key_size)));
  Floats v = draw(tokens * kHeads * value_size, 1);
  Floats d_out = draw(std::ssize(v), 1);
  const Floats g = draw(tokens * kHeads, -0.1F);
  const Floats beta = draw(tokens * kHeads, 1);
  const int64_t state_size = int64_t{kHeads} * value_size * key_size;
  const Floats entering = draw(std::ssize(stretches.entries()) * state_size, 1);
  Floats forks = entering;
  forks.resize(stretches.forks() * state_size, std::numeric_limits<float>::quiet_NaN());
  Floats d_forks(forks.size());
  Floats out = unwritten(v);
  Floats dq = unwritten(q);
  Floats dk = unwritten(k);
  Floats dv = unwritten(v);
  Floats dg = unwritten(g);
  Floats d_beta = unwritten(beta);

  const DeltaRule rule{DType::kFloat32,
                       kHeads,
                       kKeyHeads,
                       key_size,
                       value_size,
                       0.5F,
                       false,
                       correct,
                       tensor(q, kKeyHeads),
                       tensor(k, kKeyHeads),
                       tensor(v, kHeads),
                       g.data(),
                       beta.data(),
                       forks.data(),
                       nullptr,
                       tensor(out, kHeads)};
  cpu::delta_forward(stretches, rule, {set, 3});
  cpu::delta_backward(stretches, rule,
                      {tensor(d_out, kHeads), tensor(dq, kKeyHeads), tensor(dk, kKeyHeads),
                       tensor(dv, kHeads), dg.data(), d_beta.data(), d_forks.data()},
                      {set, 3});

  const double expected = inner_product(out, d_out);
  EXPECT_NEAR(inner_product(q, dq) / expected, 1, 1e-5);
  EXPECT_NEAR((inner_product(v, dv) + inner_product(entering, d_forks)) / expected, 1, 1e-5);
  for (const Floats* result : {&dk, &dg, &d_beta, &forks}) {
    EXPECT_TRUE(std::ranges::all_of(*result, [](float x) { return std::isfinite(x); }));
  }
}

TEST(CpuDeltaRule, SizesThatFillNoVector) {
  for (const cpu::InstructionSet set : cpu::instruction_sets()) {
    check_delta_rule(1, 1, true, set);
    check_delta_rule(19, 37, true, set);
    check_delta_rule(67, 5, false, set);
  }
}

}  // namespace
}  // namespace treefold::test
