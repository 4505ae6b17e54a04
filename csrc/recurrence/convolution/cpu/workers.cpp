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
constexpr int32_t kVectors = 4;
constexpr int32_t kChannels = kVectors * kLanes;  // of a worker
constexpr int kBatch = 1;                         // the processor overlaps loads by itself

template <class Format>
struct Lanes {
  using Element = Format::Element;
  using Real = Pack<Vector, kVectors>;
  struct Raw {
    Format::Elements parts[kVectors];
  };

  int32_t first;
  int32_t count;

  [[nodiscard]] Raw fetch(const Element* row) const { return read<Raw>(row); }
  [[nodiscard]] Real load(const float* row) const { return read<Real>(row); }
  void store(float* row, const Real& value) const { write(row, value); }

  void add(float* row, Real value) const {
    value.add(load(row));
    store(row, value);
  }

  static Real widen(const Raw& raw) {
    Real value;
    for (int32_t i = 0; i < kVectors; ++i) value.parts[i] = Format::widen(raw.parts[i]);
    return value;
  }

  void put(Element* row, const Real& value) const {
    Raw raw;
    for (int32_t i = 0; i < kVectors; ++i) raw.parts[i] = Format::narrow(value.parts[i]);
    write(row, raw);
  }

  static Vector sigmoid(Vector z) {
    constexpr float kLargest = 100;  // beyond it the result would be denormal, which is slow
    const Vector exponent = z * -std::numbers::log2e_v<float>;
    return exponent > kLargest ? Vector{} : 1.0F / (1.0F + cpu::exp2(exponent));
  }

  template <class Group, class Number>
  [[nodiscard]] Group read(const Number* row) const {
    Group group;
    if (count == kChannels) {
      for (int32_t i = 0; i < kVectors; ++i) {
        std::memcpy(&group.parts[i], row + first + i * kLanes, sizeof(group.parts[i]));
      }
      return group;
    }
    Group padded{};
    std::memcpy(&padded, row + first, count * sizeof(Number));
    return padded;
  }

  template <class Group, class Number>
  void write(Number* row, const Group& group) const {
    if (count == kChannels) {
      for (int32_t i = 0; i < kVectors; ++i) {
        std::memcpy(row + first + i * kLanes, &group.parts[i], sizeof(group.parts[i]));
      }
      return;
    }
    const Group copy = group;  // so that `group` itself can stay in registers
    std::memcpy(row + first, &copy, count * sizeof(Number));
  }
};

// Calls work(rows) for each worker of the job.
template <class Work>
void for_each_worker(const Job& job, const Work& work) {
  const auto in_format = [&]<class Format>(Format) {
    for (int32_t first = job.first_channel;
         first < job.inputs.channels && first < job.first_channel + kJobChannels;
         first += kChannels) {
      const int32_t rest = job.inputs.channels - first;
      work(Rows<Lanes<Format>>{
          {first, rest < kChannels ? rest : kChannels}, job.inputs, job.tables});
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
