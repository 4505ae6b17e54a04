// One pass of the Hopper attention with the tile shape that macros give: `check` or `time SHAPE`.
#include <cstdio>
#include <string>

#include "attention/sm90/backward.cuh"
#include "attention/sm90/config.h"
#include "attention/sm90/forward.cuh"
#include "reference.h"

namespace treefold::bench {
namespace {

struct Tuned : sm90::Config<Element, HEAD_SIZE> {
#ifdef TASK_ROWS
  static constexpr sm90::BackwardShape kBackward{ROWS, KEYS, STAGES, STAGED};
#else
  static constexpr sm90::ForwardShape kForward{GROUPS, KEYS, STAGES, QUERY_STAGES, EARLY_WEIGHTS};
#endif
};

// Calls `use` with a function that runs the tuned pass.
template <class Use>
void plan(const Batch& batch, Use use) {
  const gpu::MaskTables mask(batch.forest, kNoWindow);
  const Array mask_tables = upload(mask);
  const auto with = [&](const auto& pass, auto then, const auto&... arguments) {
    const Array tables = upload(pass);
    const Array<std::byte> scratch(pass.scratch_bytes());
    then([&] { pass.run(arguments..., {mask_tables.data(), tables.data(), scratch.data(), {}}); });
  };
  const gpu::ForwardPass forward(sm90::forward_kernel<Tuned>(), batch.forest, mask.mask(), kHeads);
#ifdef TASK_ROWS
  with(forward, [](auto run) { run(); }, batch.attention());
  with(gpu::BackwardPass(sm90::backward_kernel<Tuned>(), batch.forest, mask.mask(), kHeads, false,
                         TASK_ROWS),
       use, batch.attention(), batch.gradients());
#else
  with(forward, use, batch.attention());
#endif
}

int check() {
  const Batch batch({{kNone, 333}, {0, 1}, {1, 200}, {1, 47}, {0, 129}, {kNone, 81}});
  plan(batch, [](auto run) { run(); });
  const Reference truth(batch);
  double error = relative_error(batch.out, truth.out);
#ifdef TASK_ROWS
  error = (error + relative_error(batch.d_q, truth.d_q) + relative_error(batch.d_k, truth.d_k) +
           relative_error(batch.d_v, truth.d_v)) /
          4;
#endif
  std::printf("relative error %.1e\n", error);
  return error < 3e-3 ? 0 : 1;  // rounding to bfloat16 alone gives about 2.4e-3
}

int time(const std::string& shape) {
  plan(Batch(runs_of(shape)), [](auto run) { print_times(run); });
  return 0;
}

}  // namespace
}  // namespace treefold::bench

int main(int count, char** arguments) {
  return count == 3 ? treefold::bench::time(arguments[2]) : treefold::bench::check();
}
