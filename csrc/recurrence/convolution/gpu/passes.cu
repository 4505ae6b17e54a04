#include <algorithm>
#include <cstdint>

#include "gpu/runtime.h"
#include "recurrence/convolution/gpu/kernels.cuh"
#include "recurrence/convolution/gpu/passes.h"

namespace treefold::convolution {
namespace {

// Whether a thread's channels start at a multiple of their size, in every row.
template <class Config, class Number>
bool aligned(const void* rows, int64_t stride = 0) {
  const size_t bytes = std::min(Config::kChannels * sizeof(Number), sizeof(uint4));
  return (reinterpret_cast<uintptr_t>(rows) | stride * sizeof(Number)) % bytes == 0;
}

// Only these four tensors come from the user; the rest are newly allocated.
template <class Config, class Element>
bool serves(const Inputs& inputs, const Gradients& d) {
  return inputs.width == Config::kTaps && inputs.channels % Config::kChannels == 0 &&
         aligned<Config, Element>(inputs.x, inputs.x_stride) &&
         aligned<Config, Element>(d.out, d.out_stride) && aligned<Config, float>(inputs.entering) &&
         aligned<Config, float>(d.leaving);
}

// Calls use(Element{}, Config{}) with the fastest config that serves.
template <template <class, int> class Fast, class Use>
void choose(const Inputs& inputs, const Gradients& gradients, const Use& use) {
  const auto among = [&]<class Element>(Element element) {
    if (serves<Fast<Element, 4>, Element>(inputs, gradients))
      return use(element, Fast<Element, 4>{});
    if (serves<Fast<Element, 3>, Element>(inputs, gradients))
      return use(element, Fast<Element, 3>{});
    use(element, GeneralConfig{});
  };
  if (inputs.dtype == DType::kBFloat16) return among(__nv_bfloat16{});
  if (inputs.dtype == DType::kFloat16) return among(__half{});
  among(float{});
}

template <class Outputs>
struct Launcher {
  const Inputs& inputs;
  Tables tables;
  const Outputs& outputs;
  cudaStream_t stream;

  void run(void (*kernel)(Inputs, Tables, Outputs), int64_t entries, int32_t of_thread) const {
    gpu::launch(kernel, entries * blocks_across(inputs.channels, of_thread), kThreads, 0, stream,
                inputs, tables, outputs);
  }

  template <template <class, int, int, bool> class Pass, class Element, class Config>
  void slide(int64_t spans) const {
    run(inputs.silu ? convolution_kernel<Pass, Element, Config, true, Outputs>
                    : convolution_kernel<Pass, Element, Config, false, Outputs>,
        spans, Config::kChannels);
  }
};

}  // namespace

GpuPass::GpuPass(const Stretches& stretches, const Inputs& like, bool backward) {
  int32_t spans = 0;
  const auto count_spans = [&]<class Config>(auto, Config) {
    const int32_t blocks = gpu::multiprocessors() * Config::kBlocks * Config::kWaves;
    spans = blocks / std::max(blocks_across(like.channels, Config::kChannels), 1);
  };
  // Any plan suits any config, so it is made for the best case: rows that are aligned.
  const Inputs shape{.dtype = like.dtype, .channels = like.channels, .width = like.width};
  if (backward) {
    choose<BackwardConfig>(shape, {}, count_spans);
  } else {
    choose<ForwardConfig>(shape, {}, count_spans);
  }
  const Plan plan = make_plan(stretches, like.width, spans);
  const auto add = [&](const auto& table) { return Table{add_table(table), std::ssize(table)}; };
  spans_ = add(plan.spans);
  segments_ = add(plan.segments);
  leaving_ = add(plan.leaving);
  if (!backward) return;
  sums_ = add(plan.sums);
  terms_ = add(plan.terms);
  scratch_.reserve(sizeof(float) * plan.shares() * like.channels);
}

Tables GpuPass::find(std::byte* tables, float* scratch) const {
  using gpu::at;
  return {at<Span>(tables, spans_.offset),  at<Segment>(tables, segments_.offset),
          at<Row>(tables, leaving_.offset), at<Sum>(tables, sums_.offset),
          at<Row>(tables, terms_.offset),   scratch};
}

void GpuPass::forward(const Inputs& inputs, const Results& results, std::byte* tables,
                      gpu::Stream stream) const {
  const Launcher<Results> launcher{inputs, find(tables, nullptr), results, stream};
  choose<ForwardConfig>(inputs, {}, [&]<class Element, class Config>(Element, Config) {
    launcher.slide<Forward, Element, Config>(spans_.entries);
    launcher.run(convolution_leaving_kernel<Element>, leaving_.entries, 1);
  });
}

void GpuPass::backward(const Inputs& inputs, const Gradients& gradients, std::byte* tables,
                       float* scratch, gpu::Stream stream) const {
  const Launcher<Gradients> launcher{inputs, find(tables, scratch), gradients, stream};
  choose<BackwardConfig>(inputs, gradients, [&]<class Element, class Config>(Element, Config) {
    launcher.slide<Backward, Element, Config>(spans_.entries);
    launcher.run(convolution_sum_kernel<Element, Config::kChannels>, sums_.entries,
                 Config::kChannels);
  });
}

}  // namespace treefold::convolution
