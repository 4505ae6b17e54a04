// The head on the CPU. Results depend on the instruction set, but not on the number of threads.
#pragma once

#include <cstdint>

#include "cpu/instruction_set.h"
#include "head/head.h"

namespace treefold::cpu {

// Both throw std::invalid_argument unless this processor runs `set`.
void head_forward(const head::Chunk& chunk, const head::Scores& scores, InstructionSet set,
                  int32_t threads);
void head_backward(const head::Chunk& chunk, const head::Gradients& gradients, InstructionSet set,
                   int32_t threads);

}  // namespace treefold::cpu
