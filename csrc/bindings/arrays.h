// NumPy arrays, in and out.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <concepts>
#include <cstddef>
#include <span>

namespace treefold {

template <typename Scalar, size_t kAxes = 1>
using Array =
    nanobind::ndarray<Scalar, nanobind::ndim<kAxes>, nanobind::c_contig, nanobind::device::cpu>;

// NumPy asks for huge pages. With small ones, page faults would take longer than packing does.
template <std::signed_integral Scalar>
struct NewArray {
  explicit NewArray(size_t size)
      : object(nanobind::module_::import_("numpy").attr("empty")(
            size, nanobind::str("i{}").format(sizeof(Scalar)))),
        values(nanobind::cast<Array<Scalar>>(object, false).data(), size) {}

  nanobind::object object;
  std::span<Scalar> values;
};

}  // namespace treefold
