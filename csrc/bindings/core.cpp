// treefold._core: everything that runs on the CPU.
#include <nanobind/nanobind.h>

#include "bindings/bindings.h"

NB_MODULE(_core, module) {
  // Plans hang on tensors, which PyTorch may keep past the interpreter's end.
  nanobind::set_leak_warnings(false);
  treefold::bind_forest(module);
  treefold::bind_pieces(module);
  treefold::bind_split(module);
  treefold::bind_stretches(module);
  treefold::bind_attention(module);
  treefold::bind_head(module);
  treefold::bind_convolution(module);
  treefold::bind_delta_rule(module);
}
