// The parts of treefold._core and treefold._cuda, one a file.
#pragma once

#include <nanobind/nanobind.h>

namespace treefold {

void bind_forest(nanobind::module_& module);
void bind_pieces(nanobind::module_& module);
void bind_split(nanobind::module_& module);
void bind_stretches(const nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_head(nanobind::module_& module);
void bind_convolution(const nanobind::module_& module);
void bind_delta_rule(nanobind::module_& module);
void bind_gpu_head(nanobind::module_& module);
void bind_gpu_delta_rule(const nanobind::module_& module);
void bind_gpu_convolution(const nanobind::module_& module);

}  // namespace treefold
