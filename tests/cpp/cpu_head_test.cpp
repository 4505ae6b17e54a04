// The head's CPU kernel on buffers of exactly the right size, where the sanitizers can watch it.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "head/cpu/kernel.h"

namespace treefold::cpu {
namespace {

constexpr int32_t kRows = 3;

// Row r is all zeros, but for r at its target, which is the last token.
void check_rows(InstructionSet set, int32_t vocabulary) {
  const int64_t last = vocabulary - 1;
  std::vector<float> logits(int64_t{kRows} * vocabulary);
  for (int64_t row = 0; row < kRows; ++row)
    logits[row * vocabulary + last] = static_cast<float>(row);
  const std::array<int64_t, kRows + 1> first_target{0, 1, 2, 3};
  const std::array<int64_t, kRows> ids{last, last, last};
  std::array<float, kRows> ones{1, 1, 1};
  std::array<float, kRows> zeros{};
  std::array<float, kRows> values{};
  std::array<float, kRows> logprobs{};
  std::array<float, kRows> entropy{};
  std::array<head::Distribution, kRows> distributions{};
  const head::Chunk chunk{.dtype = DType::kFloat32,
                          .rows = kRows,
                          .vocabulary = vocabulary,
                          .stride = vocabulary,
                          .logits = logits.data(),
                          .scale = 1,
                          .cap = 0,
                          .temperature = ones.data(),
                          .first_target = first_target.data(),
                          .ids = ids.data(),
                          .distributions = distributions.data(),
                          .target_values = values.data()};
  head_forward(chunk, {logprobs.data(), entropy.data()}, set, 3);
  head_backward(chunk, {{ones.data(), zeros.data()}, logits.data()}, set, 3);

  for (int32_t row = 0; row < kRows; ++row) {
    const double sum = std::exp(row) + vocabulary - 1;
    const double p = std::exp(row) / sum;
    EXPECT_NEAR(logprobs[row], std::log(p), 1e-5);
    EXPECT_NEAR(entropy[row], std::log(sum) - p * row, 1e-5);
    EXPECT_NEAR(logits[int64_t{row} * vocabulary + last], 1 - p, 1e-6);
  }
}

TEST(CpuHead, ScoresTheLastTokenOfAnyVocabulary) {
  for (const InstructionSet set : instruction_sets()) {
    for (const int32_t vocabulary : {1, 15, 16, 17, 511, 512, 513, 16384, 151937}) {
      SCOPED_TRACE(vocabulary);
      check_rows(set, vocabulary);
    }
  }
}

}  // namespace
}  // namespace treefold::cpu
