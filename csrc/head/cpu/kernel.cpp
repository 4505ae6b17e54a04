#include "head/cpu/kernel.h"

#include <algorithm>
#include <variant>

#include "cpu/threads.h"
#include "head/cpu/row_passes.h"

namespace treefold::cpu {
namespace {

constexpr int64_t kLogitsPerThread = 1 << 17;  // fewer take less time than starting a thread

template <typename Work>
void for_each_row(const head::Chunk& chunk, int32_t threads, const Work& work) {
  const int64_t useful = int64_t{chunk.rows} * chunk.vocabulary / kLogitsPerThread;
  parallel_for(
      chunk.rows, static_cast<int32_t>(std::min<int64_t>(threads, useful)),
      [] { return std::monostate{}; }, [&](std::monostate&, int64_t row) { work(row); });
}

}  // namespace

void head_forward(const head::Chunk& chunk, const head::Scores& scores, InstructionSet set,
                  int32_t threads) {
  const auto& passes = compiled_for<RowPasses>(set);
  for_each_row(chunk, threads, [&](int64_t row) { passes.forward(chunk, row, scores); });
}

void head_backward(const head::Chunk& chunk, const head::Gradients& gradients, InstructionSet set,
                   int32_t threads) {
  const auto& passes = compiled_for<RowPasses>(set);
  for_each_row(chunk, threads, [&](int64_t row) { passes.backward(chunk, row, gradients); });
}

}  // namespace treefold::cpu
