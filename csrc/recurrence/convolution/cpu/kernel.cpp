#include "recurrence/convolution/cpu/kernel.h"

#include <algorithm>
#include <memory>
#include <variant>

#include "cpu/threads.h"
#include "recurrence/convolution/cpu/workers.h"

namespace treefold::convolution {
namespace {

constexpr int32_t kSpanTokens = 128;
constexpr int64_t kJobsPerThread = 8;  // fewer take less time than starting a thread

// Runs a worker for each entry of a table.
struct Jobs {
  const Inputs& inputs;
  Tables tables;
  int32_t threads;

  Jobs(const Plan& plan, const Inputs& inputs, float* shares, int32_t threads)
      : inputs(inputs),
        tables{plan.spans.data(), plan.segments.data(), plan.leaving.data(),
               plan.sums.data(),  plan.terms.data(),    shares},
        threads(threads) {}

  template <class Table, class Outputs>
  void run(const Table& table, void (*worker)(const Job&, const Outputs&),
           const Outputs& outputs) const {
    const int32_t across = (inputs.channels + kJobChannels - 1) / kJobChannels;
    const int64_t jobs = std::ssize(table) * across;
    cpu::parallel_for(
        jobs, static_cast<int32_t>(std::min<int64_t>(threads, jobs / kJobsPerThread)),
        [] { return std::monostate{}; },
        [&](std::monostate&, int64_t job) {
          worker({inputs, tables, job / across, static_cast<int32_t>(job % across) * kJobChannels},
                 outputs);
        });
  }
};

}  // namespace

CpuKernel::CpuKernel(const Stretches& stretches, int32_t width)
    : plan_(make_plan(stretches, width, stretches.tokens() / kSpanTokens)) {}

void CpuKernel::forward(const Inputs& inputs, const Results& results, cpu::InstructionSet set,
                        int32_t threads) const {
  const auto& workers = cpu::compiled_for<Workers>(set);
  const Jobs jobs(plan_, inputs, nullptr, threads);
  jobs.run(plan_.spans, workers.forward, results);
  jobs.run(plan_.leaving, workers.copy_leaving, results);
}

void CpuKernel::backward(const Inputs& inputs, const Gradients& gradients, cpu::InstructionSet set,
                         int32_t threads) const {
  const auto shares =
      std::make_unique_for_overwrite<float[]>(int64_t{plan_.shares()} * inputs.channels);
  const auto& workers = cpu::compiled_for<Workers>(set);
  const Jobs jobs(plan_, inputs, shares.get(), threads);
  jobs.run(plan_.spans, workers.backward, gradients);
  jobs.run(plan_.sums, workers.sum, gradients);
}

}  // namespace treefold::convolution
