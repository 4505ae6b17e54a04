// The CPU kernel on tensors of exactly their size, so that the sanitizers see any stray access.
// tests/attention holds the finer checks of accuracy.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "attention/cpu/kernel.h"
#include "oracle.h"
#include "samples.h"

namespace treefold::test {
namespace {

constexpr float kScale = 0.3F;
constexpr float kSoftcap = 4;

// [tokens, heads, size], with the expected value of each element, where it is a result.
struct Array {
  int64_t heads;
  int64_t size;
  std::vector<float> values;
  std::vector<double> expected;

  Array(int64_t tokens, int64_t heads, int64_t size)
      : heads(heads),
        size(size),
        values(tokens * heads * size, std::numeric_limits<float>::quiet_NaN()),
        expected(values.size()) {}

  void randomize(Random& random) {
    for (float& value : values) value = static_cast<float>(random.between(-1000, 1000)) / 500;
  }
  [[nodiscard]] int64_t row(int32_t token, int32_t head) const {
    return (token * heads + head) * size;
  }
  Tensor from(int32_t token) { return {values.data() + row(token, 0), heads * size, size}; }
};

double dot(const Array& a, int64_t a_row, const Array& b, int64_t b_row) {
  double sum = 0;
  for (int64_t i = 0; i < a.size; ++i) sum += double{a.values[a_row + i]} * b.values[b_row + i];
  return sum;
}

void expect_more(Array& result, int64_t result_row, double factor, const Array& a, int64_t a_row) {
  for (int64_t i = 0; i < a.size; ++i) {
    result.expected[result_row + i] += factor * a.values[a_row + i];
  }
}

struct Problem {
  Sample sample;
  Heads heads;
  Forest forest{sample.shapes, sample.context};

  Array q{forest.queries(), heads.queries, heads.key_size};
  Array k{forest.tokens(), heads.keys, heads.key_size};
  Array v{forest.tokens(), heads.keys, heads.value_size};
  Array out{forest.queries(), heads.queries, heads.value_size};
  Array lse{forest.queries(), heads.queries, 1};
  Array dq = q, dk = k, dv = v, d_out = out;

  void work_out_query(const Oracle& oracle, int32_t query, int32_t head) {
    const int32_t key_head = head / (heads.queries / heads.keys);
    const int64_t q_row = q.row(query, head);
    const int64_t out_row = out.row(query, head);
    struct Pair {
      int32_t key;
      double logit;
      double d_probability;
    };
    std::vector<Pair> pairs;
    double sum = 0;
    double delta = 0;
    for (int32_t key = 0; key < forest.tokens(); ++key) {
      if (!oracle.visible(sample.context + query, key)) continue;
      const double score = kScale * dot(q, q_row, k, k.row(key, key_head));
      const double logit = kSoftcap * std::tanh(score / kSoftcap);
      pairs.push_back({key, logit, dot(d_out, out_row, v, v.row(key, key_head))});
      sum += std::exp(logit);
      delta += std::exp(logit) * pairs.back().d_probability;
    }
    lse.expected[lse.row(query, head)] = std::log2(sum);
    for (const auto& [key, logit, d_probability] : pairs) {
      const double probability = std::exp(logit) / sum;
      const double slope = 1 - std::pow(logit / kSoftcap, 2);
      const double d_score = probability * (d_probability - delta / sum) * slope * kScale;
      expect_more(out, out_row, probability, v, v.row(key, key_head));
      expect_more(dv, v.row(key, key_head), probability, d_out, out_row);
      expect_more(dq, q_row, d_score, k, k.row(key, key_head));
      expect_more(dk, k.row(key, key_head), d_score, q, q_row);
    }
  }

  void work_out() {
    Random random(0);
    for (Array* input : {&q, &k, &v, &d_out}) input->randomize(random);
    const Oracle oracle(sample);
    for (int32_t query = 0; query < forest.queries(); ++query) {
      for (int32_t head = 0; head < heads.queries; ++head) work_out_query(oracle, query, head);
    }
  }

  void run(const cpu::Processor& processor) {
    const auto split = [&](Array& keys, Array& values) {
      return KeysValues{keys.from(sample.context), values.from(sample.context), keys.from(0),
                        values.from(0)};
    };
    const Attention attention{DType::kFloat32, heads,       kScale,      kSoftcap,         nullptr,
                              q.from(0),       split(k, v), out.from(0), lse.values.data()};
    cpu::ForwardKernel(forest, sample.window, sample.two_way).run(attention, processor);
    cpu::BackwardKernel(forest, sample.window, sample.two_way)
        .run(attention, {d_out.from(0), dq.from(0), split(dk, dv), nullptr}, processor);
  }
};

void check(const Sample& sample, Heads heads) {
  Problem worked_out{sample, heads};
  worked_out.work_out();
  for (const cpu::InstructionSet set : cpu::instruction_sets()) {
    Problem problem = worked_out;
    problem.run({set, 3});
    for (const Array* result :
         {&problem.out, &problem.lse, &problem.dq, &problem.dk, &problem.dv}) {
      for (size_t i = 0; i < result->values.size(); ++i) {
        const double expected = result->expected[i];
        ASSERT_NEAR(result->values[i], expected, 2e-5 * (1 + std::abs(expected))) << sample;
      }
    }
  }
}

TEST(CpuAttention, OneToken) { check({{{kNone, 1}}, 0, kNoWindow, {}}, {1, 1, 1, 1}); }

TEST(CpuAttention, HeadSizesThatFillNoVector) {
  for (const Heads heads : {Heads{6, 2, 19, 5}, Heads{1, 1, 255, 113}}) {
    check({comb(3, 23, true), 0, kNoWindow, {}}, heads);
  }
}

TEST(CpuAttention, ContextsAndWindows) {
  for (const int32_t window : {kNoWindow, 1, 70}) {
    check({comb(4, 65, false), 130, window, {}}, {2, 1, 8, 8});
  }
}

TEST(CpuAttention, TwoWaySpans) {
  for (const int32_t window : {kNoWindow, 1, 70}) {
    check({chain(3, 130), 130, window, {}, {{10, 90}, {130, 140}, {200, 390}}}, {2, 1, 8, 8});
  }
}

TEST(CpuAttention, KeyTilesWithSeveralTasks) {
  Shapes shapes{{kNone, 40}};
  shapes.insert(shapes.end(), 220, {0, 20});
  check({shapes, 0, kNoWindow, {}}, {1, 1, 4, 4});
}

}  // namespace
}  // namespace treefold::test
