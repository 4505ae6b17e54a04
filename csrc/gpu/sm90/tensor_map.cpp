#include "gpu/sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "gpu/runtime.h"

namespace treefold::sm90 {
namespace {

// Looked up at run time, so that the module loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const function = [] {
    void* found = nullptr;
    gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                cudaEnableDefault));
    if (found == nullptr) throw std::runtime_error("CUDA: the driver is older than version 12");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

// NOLINTNEXTLINE(misc-const-correctness): the driver takes a pointer to mutable data
CUtensorMap map_panels(void* data, int32_t size, std::initializer_list<Axis> axes) {
  constexpr size_t kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> lengths{static_cast<cuuint64_t>(size)};
  std::array<cuuint64_t, kMaxRank - 1> strides{};
  std::array<cuuint32_t, kMaxRank> box{kPanelColumns};
  constexpr std::array<cuuint32_t, kMaxRank> kSteps{1, 1, 1, 1, 1};
  CUtensorMap map{};
  cuuint32_t rank = 1;
  for (const Axis& axis : axes) {
    if (axis.length == 0) return map;
    // An axis of length 1 may come with any stride, but the driver checks it all the same.
    strides.at(rank - 1) = (axis.length == 1 ? size : axis.stride) * sizeof(uint16_t);
    lengths.at(rank) = axis.length;
    box.at(rank++) = axis.tile;
  }
  const CUresult status = encoder()(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, lengths.data(), strides.data(), box.data(),
      kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

}  // namespace treefold::sm90
