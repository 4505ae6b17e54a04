// The arguments that every back end of the head takes, and the CPU's back end.
#include "head/head.h"

#include <nanobind/nanobind.h>

#include <bit>
#include <cstdint>

#include "bindings/bindings.h"
#include "head/cpu/kernel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treefold {

void bind_head(nb::module_& module) {
  using std::bit_cast;
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<head::Chunk>(module, "HeadChunk")
      .def(
          "__init__",
          [](head::Chunk* self, DType dtype, int32_t rows, int32_t vocabulary, int64_t stride,
             uintptr_t logits, float scale, float cap, uintptr_t temperature,
             uintptr_t first_target, uintptr_t ids, uintptr_t distributions,
             uintptr_t target_values) {
            new (self) head::Chunk{.dtype = dtype,
                                   .rows = rows,
                                   .vocabulary = vocabulary,
                                   .stride = stride,
                                   .logits = bit_cast<void*>(logits),
                                   .scale = scale,
                                   .cap = cap,
                                   .temperature = bit_cast<float*>(temperature),
                                   .first_target = bit_cast<int64_t*>(first_target),
                                   .ids = bit_cast<int64_t*>(ids),
                                   .distributions = bit_cast<head::Distribution*>(distributions),
                                   .target_values = bit_cast<float*>(target_values)};
          },
          "dtype"_a, "rows"_a, "vocabulary"_a, "stride"_a, "logits"_a, "scale"_a, "cap"_a,
          "temperature"_a, "first_target"_a, "ids"_a, "distributions"_a, "target_values"_a);

  nb::class_<head::Scores>(module, "HeadScores")
      .def(
          "__init__",
          [](head::Scores* self, uintptr_t logprobs, uintptr_t entropy) {
            new (self) head::Scores{bit_cast<float*>(logprobs), bit_cast<float*>(entropy)};
          },
          "logprobs"_a, "entropy"_a);

  nb::class_<head::Gradients>(module, "HeadGradients")
      .def(
          "__init__",
          [](head::Gradients* self, const head::Scores& scores, uintptr_t logits) {
            new (self) head::Gradients{scores, bit_cast<void*>(logits)};
          },
          "scores"_a, "logits"_a);

  module.def("head_forward", &cpu::head_forward, "chunk"_a, "scores"_a, "instruction_set"_a,
             "threads"_a, ReleaseGil());
  module.def("head_backward", &cpu::head_backward, "chunk"_a, "gradients"_a, "instruction_set"_a,
             "threads"_a, ReleaseGil());
}

}  // namespace treefold
