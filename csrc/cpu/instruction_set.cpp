#include "cpu/instruction_set.h"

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

}  // namespace treefold::cpu
