// Chooses vector code at run time, so that one build serves every processor.
//
// A kernel's hot loops lie in a file that CMake compiles once for each instruction set. The rest of
// the kernel is compiled once, and calls them through a table of function pointers:
//
//   struct Loops {                                                   // loops.h
//     void (*add)(float* to, const float* from, int32_t count);
//     static const Loops kBaseline, kAvx2, kAvx512;
//   };
//   const Loops Loops::TREEFOLD_INSTRUCTION_SET = {.add = cpu::add};  // loops.cpp
//   compiled_for<Loops>(set).add(...);                               // kernel.cpp
//
// Such a file calls no inline function that another file also compiles: the linker would keep one
// copy for all instruction sets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace treefold::cpu {

enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

// What computes a pass.
struct Processor {
  InstructionSet instruction_set;
  int32_t threads;
};

// Those that this processor runs, the fastest last.
const std::vector<InstructionSet>& instruction_sets();

// Throws std::invalid_argument unless this processor runs `set`.
template <typename Table>
const Table& compiled_for(InstructionSet set) {
  if (std::ranges::count(instruction_sets(), set) == 0) {
    throw std::invalid_argument("instruction_set: this processor does not run it");
  }
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return Table::kAvx512;
  if (set == InstructionSet::kAvx2) return Table::kAvx2;
#endif
  return Table::kBaseline;
}

}  // namespace treefold::cpu
