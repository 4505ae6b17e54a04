#include "attention/gpu/family.h"

#include <stdexcept>
#include <string>

namespace treefold::gpu {
namespace {

void check_head_size(const std::string& name, int32_t size) {
  if (size % 8 != 0 || size > 512) {
    throw std::invalid_argument(name + ": on a GPU the head size must be a multiple of 8 up to " +
                                "512, not " + std::to_string(size));
  }
}

}  // namespace

Kernels find_kernels(Family family, DType dtype, Heads heads) {
  check_head_size("q", heads.key_size);
  check_head_size("v", heads.value_size);
  const int32_t size = heads.key_size;
  if (family == Family::kSm80) {
    if (size <= 64) return sm80::kernels<64>(dtype);
    if (size <= 128) return sm80::kernels<128>(dtype);
    if (size <= 192) return sm80::kernels<192>(dtype);
    return size <= 256 ? sm80::kernels<256>(dtype) : sm80::kernels<512>(dtype);
  }
  if (dtype == DType::kFloat32) throw std::invalid_argument("q: wgmma takes no float32");
  if (size <= 64) return sm90::kernels<64>(dtype);
  if (size <= 96) return sm90::kernels<96>(dtype);
  if (size <= 128) return sm90::kernels<128>(dtype);
  if (size <= 192) return sm90::kernels<192>(dtype);
  return size <= 256 ? sm90::kernels<256>(dtype) : sm90::kernels<512>(dtype);
}

}  // namespace treefold::gpu
