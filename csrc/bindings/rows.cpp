#include "bindings/rows.h"

#include <algorithm>

#include "bindings/arrays.h"

namespace treefold {
namespace {

namespace nb = nanobind;

// Describes tensors without a Python call, through DLPack's C exchange API.
class TensorViewer {
 public:
  TensorViewer() : type_(nb::module_::import_("torch").attr("Tensor")) {
    const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    if (!nb::isinstance<nb::capsule>(capsule)) return;
    const auto* api =
        static_cast<const ExchangeApi*>(nb::cast<nb::capsule>(capsule).data("dlpack_exchange_api"));
    if (api->major_version == nb::dlpack::major_version) describe_ = api->describe;
  }

  // Nothing for a subclass, or for a tensor that is not plain memory, such as a sparse one.
  [[nodiscard]] std::optional<nb::dlpack::dltensor> view(nb::handle object) const {
    if (describe_ == nullptr || !object.type().is(type_)) return std::nullopt;
    nb::dlpack::dltensor tensor;
    if (describe_(object.ptr(), &tensor) == 0) return tensor;
    PyErr_Clear();
    return std::nullopt;
  }

 private:
  using Describe = int (*)(void* object, nb::dlpack::dltensor* tensor);

  // The start of DLPackExchangeAPI in dlpack.h.
  struct ExchangeApi {
    uint32_t major_version;
    uint32_t minor_version;
    void* previous_api;
    void* allocate;
    void* managed_from_object;
    void* managed_to_object;
    Describe describe;  // dltensor_from_py_object_no_sync
  };

  nb::object type_;
  Describe describe_ = nullptr;
};

}  // namespace

Rows::Rows(const nb::list& rows, const nb::callable& read_other) {
  const TensorViewer viewer;
  sequences_.reserve(rows.size());
  for (const nb::handle row : rows) {
    std::optional<Sequence> ids;
    if (PyList_CheckExact(row.ptr())) {
      ids = read_list(nb::borrow<nb::list>(row));
    } else if (const auto tensor = viewer.view(row)) {
      ids = read_tensor(*tensor);
    }
    if (!ids) {
      const auto array = nb::cast<Array<const int64_t>>(read_other(row, sequences_.size()), false);
      ids = copy(array.data(), static_cast<int64_t>(array.size()), 1);
    }
    sequences_.push_back(*ids);
  }
}

std::optional<Sequence> Rows::read_list(const nb::list& items) {
  const std::span<int64_t> ids = allocate(items.size());
  for (size_t index = 0; index < ids.size(); ++index) {
    PyObject* item = PyList_GetItem(items.ptr(), static_cast<Py_ssize_t>(index));
    if (item == nullptr) throw nb::python_error();
    if (!PyLong_CheckExact(item)) return std::nullopt;
    int overflow = 0;
    ids[index] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow != 0) return std::nullopt;
  }
  return ids;
}

std::optional<Sequence> Rows::read_tensor(const nb::dlpack::dltensor& tensor) {
  if (tensor.device.device_type != nb::device::cpu::value || tensor.ndim != 1 ||
      tensor.data == nullptr) {
    return std::nullopt;
  }
  const void* data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  const int64_t length = tensor.shape[0];
  const int64_t stride = tensor.strides[0];
  if (tensor.dtype == nb::dtype<int64_t>()) {
    const auto* ids = static_cast<const int64_t*>(data);
    return stride == 1 ? Sequence(ids, length) : copy(ids, length, stride);
  }
  if (tensor.dtype == nb::dtype<int32_t>()) {
    return copy(static_cast<const int32_t*>(data), length, stride);
  }
  return std::nullopt;
}

template <typename Id>
Sequence Rows::copy(const Id* ids, int64_t length, int64_t stride) {
  const std::span<int64_t> copied = allocate(length);
  for (int64_t index = 0; index < length; ++index) copied[index] = ids[index * stride];
  return copied;
}

std::span<int64_t> Rows::allocate(size_t length) {
  constexpr size_t kBlockIds = size_t{1} << 21;  // enough to be given huge pages
  if (length > unused_.size()) {
    const NewArray<int64_t> block(std::max(length, kBlockIds));
    blocks_.push_back(block.object);
    unused_ = block.values;
  }
  const std::span<int64_t> taken = unused_.first(length);
  unused_ = unused_.subspan(length);
  return taken;
}

}  // namespace treefold
