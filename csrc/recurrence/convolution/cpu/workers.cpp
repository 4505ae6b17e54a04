// Compiled once for each instruction set; see cpu/instruction_set.h for what that forbids.
#include "recurrence/convolution/cpu/workers.h"

#include <cstring>
#include <numbers>

#include "cpu/vector.h"
#include "recurrence/convolution/worker.h"

namespace treefold::convolution {
namespace {

using cpu::kLanes;
using cpu::Vector;

constexpr int32_t kUsualWidth = 4;
constexpr int kBatch = 1;       // the processor overlaps loads by itself
constexpr int32_t kAhead = 32;  // channels

// One vector a worker, so that its windows stay in registers.
template <class Format>
struct Lanes {
  using Element = Format::Element;
  using Real = Pack<Vector, 1>;
  using Raw = Format::Elements;

  int32_t first;
  int32_t count;

  [[nodiscard]] Raw fetch(const Element* row) const { return read<Raw>(row); }
  static Real widen(Raw raw) { return {Format::widen(raw)}; }
  void put(Element* row, const Real& value) const { write(row, Format::narrow(value.parts[0])); }

  [[nodiscard]] Real load(const float* row) const { return {read<Vector>(row)}; }
  void store(float* row, const Real& value) const { write(row, value.parts[0]); }
  void add(float* row, const Real& value) const { write(row, read<Vector>(row) + value.parts[0]); }

  static Vector sigmoid(Vector z) {
    constexpr float kLargest = 100;  // beyond it the result would be denormal, which is slow
    const Vector exponent = z * -std::numbers::log2e_v<float>;
    return exponent > kLargest ? Vector{} : 1.0F / (1.0F + cpu::exp2(exponent));
  }

  // Both prefetch for the next workers, as the processor does not foresee steps of a whole row.
  template <class Numbers, class Number>
  [[nodiscard]] Numbers read(const Number* row) const {
    __builtin_prefetch(row + first + kAhead);
    Numbers numbers{};
    if (count == kLanes) [[likely]] {
      std::memcpy(&numbers, row + first, sizeof(numbers));
      return numbers;
    }
    Numbers padded{};  // apart, or `numbers` too would go by way of the stack
    std::memcpy(&padded, row + first, count * sizeof(Number));
    return padded;
  }

  template <class Numbers, class Number>
  void write(Number* row, Numbers numbers) const {
    __builtin_prefetch(row + first + kAhead);
    if (count == kLanes) [[likely]] {
      std::memcpy(row + first, &numbers, sizeof(numbers));
      return;
    }
    const Numbers padded = numbers;
    std::memcpy(row + first, &padded, count * sizeof(Number));
  }
};

// Calls work(rows) for each worker of the job.
template <class Work>
void for_each_worker(const Job& job, const Work& work) {
  const auto in_format = [&]<class Format>(Format) {
    for (int32_t first = job.first_channel;
         first < job.inputs.channels && first < job.first_channel + kJobChannels; first += kLanes) {
      const int32_t rest = job.inputs.channels - first;
      work(Rows<Lanes<Format>>{{first, rest < kLanes ? rest : kLanes}, job.inputs, job.tables});
    }
  };
  if (job.inputs.dtype == DType::kBFloat16) return in_format(cpu::BFloat16{});
  if (job.inputs.dtype == DType::kFloat16) return in_format(cpu::Float16{});
  in_format(cpu::Float32{});
}

template <template <class, int, int, bool> class Pass, class Outputs>
void slide(const Job& job, const Outputs& outputs) {
  for_each_worker(job, [&]<class Lanes>(const Rows<Lanes>& rows) {
    const Span span = job.tables.spans[job.index];
    const auto with_taps = [&]<int kTaps> {
      if (job.inputs.silu) return Pass<Lanes, kTaps, kBatch, true>(rows, outputs).run(span);
      Pass<Lanes, kTaps, kBatch, false>(rows, outputs).run(span);
    };
    if (job.inputs.width == kUsualWidth) return with_taps.template operator()<kUsualWidth>();
    with_taps.template operator()<kMaxWidth>();
  });
}

void copy_row(const Job& job, const Results& results) {
  for_each_worker(job, [&](const auto& rows) { rows.copy_leaving(job.index, results); });
}

void sum_row(const Job& job, const Gradients& gradients) {
  for_each_worker(job, [&](const auto& rows) { rows.sum(job.index, gradients); });
}

}  // namespace

const Workers Workers::TREEFOLD_INSTRUCTION_SET = {.forward = slide<Forward, Results>,
                                                   .copy_leaving = copy_row,
                                                   .backward = slide<Backward, Gradients>,
                                                   .sum = sum_row};

}  // namespace treefold::convolution
