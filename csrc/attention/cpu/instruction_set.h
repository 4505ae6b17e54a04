// Chooses the tile arithmetic at run time, so that one build serves every processor.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/cpu/tile_math.h"

namespace treefold::cpu {

enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

// Those that this processor runs, the fastest last.
const std::vector<InstructionSet>& instruction_sets();

// Throws std::invalid_argument unless this processor runs `set`.
const TileMath& tile_math(InstructionSet set);

}  // namespace treefold::cpu
