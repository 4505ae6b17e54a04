// Both passes of the Hopper delta rule with the stages that macros give: `check` or `time SHAPE`.
#include <random>

#include "../tune_harness.h"
#include "recurrence/gpu/launch.cuh"
#include "recurrence/gpu/passes.h"
#include "recurrence/sm90/panels.cuh"
#include "reference.h"

namespace treefold::delta {
namespace {

template <int kWanted>
struct Tuned : Config<HopperPanels<bench::Element>, bench::kSize> {
  static constexpr int stages(size_t /*stage*/, size_t /*others*/, int /*most*/) { return kWanted; }
};

}  // namespace

// In place of the library's kernels.
template <gpu::Family kFamily, int kKeySize>
Kernels kernels(DType /*dtype*/) {
  return {forward<Tuned<FORWARD_STAGES>>, backward<Tuned<BACKWARD_STAGES>, Tuned<GRADIENT_STAGES>>};
}

template Kernels kernels<gpu::Family::kSm80, 128>(DType);
template Kernels kernels<gpu::Family::kSm80, 256>(DType);
template Kernels kernels<gpu::Family::kSm90, 128>(DType);
template Kernels kernels<gpu::Family::kSm90, 256>(DType);

}  // namespace treefold::delta

namespace treefold::bench {
namespace {

constexpr size_t kSavedBytes =
    2 * delta::kChunk * sizeof(Element) + sizeof(delta::TokenScalars<Element>);

std::vector<float> uniform(size_t count, float low, float high) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution(low, high)(random);
  return values;
}

struct Batch {
  Stretches stretches;
  int32_t key_heads, heads;
  size_t gates = static_cast<size_t>(stretches.tokens()) * heads;
  Array<Element> q{gates / heads * key_heads * kSize}, k{q.size()}, d_q{q.size()}, d_k{q.size()};
  Array<Element> v{gates * kSize}, out{v.size()}, d_v{v.size()}, d_out{v.size()};
  Array<float> g{uniform(gates, -0.05F, 0)}, beta{uniform(gates, 0, 1)}, d_g{gates}, d_beta{gates};
  Array<float> forks{stretches.forks() * heads * kSize * kSize}, d_forks{forks.size()};
  Array<std::byte> saved{gates * kSavedBytes};

  Batch(const std::vector<RunShape>& runs, int32_t key_heads, int32_t heads)
      : stretches(Forest(runs), {}), key_heads(key_heads), heads(heads) {
    uint64_t seed = 0;
    for (const Array<Element>* input : {&q, &k, &v, &d_out}) {
      fill_normal<<<input->size() / 256 + 1, 256>>>(input->data(), input->size(), ++seed);
    }
  }

  [[nodiscard]] Tensor view(const Array<Element>& array) const {
    return {array.data(), static_cast<int64_t>(array.size()) / stretches.tokens(), kSize};
  }

  // Calls `use` with a function that runs both passes.
  template <class Use>
  void plan(Use use) const {
    const DeltaRule rule{DType::kBFloat16,
                         heads,
                         key_heads,
                         kSize,
                         kSize,
                         1 / std::sqrt(float{kSize}),
                         true,
                         true,
                         view(q),
                         view(k),
                         view(v),
                         g.data(),
                         beta.data(),
                         forks.data(),
                         saved.data(),
                         view(out)};
    const DeltaGradients gradients{view(d_out), view(d_q),     view(d_k),     view(d_v),
                                   d_g.data(),  d_beta.data(), d_forks.data()};
    const delta::Pass forward(gpu::Family::kSm90, stretches, rule, false);
    const delta::Pass backward(gpu::Family::kSm90, stretches, rule, true);
    const Array forward_tables = upload(forward);
    const Array backward_tables = upload(backward);
    const Array<std::byte> scratch(std::max(forward.scratch_bytes(), backward.scratch_bytes()));
    use([&] {
      forward.forward(rule, {forward_tables.data(), scratch.data(), {}});
      gpu::check(cudaMemsetAsync(d_forks.data(), 0, d_forks.size() * sizeof(float)));
      backward.backward(rule, gradients, false, {backward_tables.data(), scratch.data(), {}});
    });
  }
};

template <class T>
std::vector<double> widened(const Array<T>& array) {
  std::vector<double> values;
  for (const T value : array.on_host()) values.push_back(static_cast<float>(value));
  return values;
}

int check() {
  const Batch batch({{kNone, 333}, {0, 1}, {1, 200}, {1, 47}, {0, 129}, {kNone, 81}}, 1, 1);
  batch.plan([](auto run) { run(); });
  std::vector<int> parents;
  for (const Stretch& stretch : batch.stretches.list()) {
    parents.push_back(stretch.parent == kNone ? -1
                                              : batch.stretches.list()[stretch.parent].end - 1);
    for (int token = stretch.begin + 1; token < stretch.end; ++token) parents.push_back(token - 1);
  }
  const Recurrence truth(parents, {widened(batch.q), widened(batch.k), widened(batch.v),
                                   widened(batch.g), widened(batch.beta), widened(batch.d_out)});
  const Values found{widened(batch.d_q), widened(batch.d_k),    widened(batch.d_v),
                     widened(batch.d_g), widened(batch.d_beta), widened(batch.out)};
  int status = 0;
  for (const auto part :
       {&Values::out, &Values::q, &Values::k, &Values::v, &Values::g, &Values::beta}) {
    double error = 0;
    double norm = 0;
    for (size_t at = 0; at < (found.*part).size(); ++at) {
      error += std::pow((found.*part)[at] - (truth.found().*part)[at], 2);
      norm += std::pow((truth.found().*part)[at], 2);
    }
    std::printf("relative error %.1e\n", std::sqrt(error / norm));
    if (!(std::sqrt(error / norm) < 8e-3)) status = 1;  // the bound of the library's own tests
  }
  return status;
}

int time(const std::string& shape) {
  Batch(runs_of(shape), 16, 32).plan([](auto run) { print_times(run); });
  return 0;
}

}  // namespace
}  // namespace treefold::bench

int main(int count, char** arguments) {
  return count == 3 ? treefold::bench::time(arguments[2]) : treefold::bench::check();
}
