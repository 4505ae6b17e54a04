// treefold._core: everything that runs on the CPU.
#include <nanobind/nanobind.h>

#include "bindings/bindings.h"

NB_MODULE(_core, module) {
  treefold::bind_forest(module);
  treefold::bind_attention(module);
}
