#include "attention/cpu/instruction_set.h"

#include <algorithm>
#include <stdexcept>

namespace treefold::cpu {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found{InstructionSet::kBaseline};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(InstructionSet::kAvx2);
      if (__builtin_cpu_supports("avx512f")) found.push_back(InstructionSet::kAvx512);
    }
#endif
    return found;
  }();
  return sets;
}

const TileMath& tile_math(InstructionSet set) {
  if (std::ranges::count(instruction_sets(), set) == 0) {
    throw std::invalid_argument("instruction_set: this processor does not run it");
  }
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return kAvx512Math;
  if (set == InstructionSet::kAvx2) return kAvx2Math;
#endif
  return kBaselineMath;
}

}  // namespace treefold::cpu
