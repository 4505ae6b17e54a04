#include "recurrence/gpu/passes.h"

#include <algorithm>
#include <stdexcept>

#include "gpu/runtime.h"

namespace treefold::delta {
namespace {

using gpu::at;
using gpu::Family;

Kernels find_kernels(Family family, const DeltaRule& like) {
  if (like.key_size % 8 != 0 || like.value_size % 8 != 0 || like.key_size > 256) {
    throw std::invalid_argument("k, v: a GPU needs sizes that are multiples of 8, up to 256");
  }
  const bool narrow = like.key_size <= 128;
  if (family == Family::kSm80) {
    return (narrow ? kernels<Family::kSm80, 128> : kernels<Family::kSm80, 256>)(like.dtype);
  }
  if (like.dtype == DType::kFloat32) throw std::invalid_argument("q: wgmma takes no float32");
  return (narrow ? kernels<Family::kSm90, 128> : kernels<Family::kSm90, 256>)(like.dtype);
}

}  // namespace

Pass::Pass(Family family, const Stretches& stretches, const DeltaRule& like, bool backward)
    : kernels_(find_kernels(family, like)) {
  const Plan plan(stretches);
  const std::vector<Walk>& walks = backward ? plan.backward : plan.forward;
  counts_.tokens = stretches.tokens();
  counts_.forks = stretches.forks();
  counts_.chunk_count = static_cast<int32_t>(plan.chunks.size());
  counts_.walk_count = static_cast<int32_t>(walks.size());
  counts_.slots = std::max(plan.slots, 1);  // so that the states have an address
  chunks_ = add_table(plan.chunks);
  walks_ = add_table(walks);

  scratch_.reserve(sizeof(int32_t));
  arrivals_ = scratch_.reserve(2 * sizeof(int32_t) * stretches.forks() * like.heads *
                               panels_in(like.value_size));
  counter_bytes_ = scratch_.bytes();
  if (!backward) return;
  const size_t row = size_t{like.dtype == DType::kFloat32 ? 4U : 2U} * like.heads * like.value_size;
  errors_ = scratch_.reserve(row * stretches.tokens());
  states_ = scratch_.reserve(row * like.key_size * counts_.slots);
  d_states_ = scratch_.reserve(row * like.key_size * counts_.slots);
}

Job Pass::start(const DeltaRule& rule, const Device& device) const {
  gpu::bind_context();
  gpu::check(cudaMemsetAsync(device.scratch, 0, counter_bytes_, device.stream));
  Job job = counts_;
  job.rule = rule;
  job.chunks = at<Chunk>(device.tables, chunks_);
  job.walks = at<Walk>(device.tables, walks_);
  job.next_walk = at<int32_t>(device.scratch, 0);
  job.arrivals = at<int32_t>(device.scratch, arrivals_);
  return job;
}

void Pass::forward(const DeltaRule& rule, const Device& device) const {
  if (counts_.tokens == 0) return;
  kernels_.forward(start(rule, device), device.stream);
}

void Pass::backward(const DeltaRule& rule, const DeltaGradients& gradients, bool deterministic,
                    const Device& device) const {
  if (counts_.tokens == 0) return;
  Job job = start(rule, device);
  job.gradients = gradients;
  job.deterministic = deterministic;
  job.errors = device.scratch + errors_;
  job.states = device.scratch + states_;
  job.d_states = device.scratch + d_states_;
  kernels_.backward(job, device.stream);
}

}  // namespace treefold::delta
