// A kernel's machine code, with what ncu counted at each instruction.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace treefold::tune {

struct SourceLine {
  std::string file;
  int32_t line = 0;  // 0 if unknown

  auto operator<=>(const SourceLine&) const = default;
};

// Toolkits and libraries keep their headers in a folder named include.
bool is_library_header(std::string_view file);

enum class Operation : uint8_t {
  kOther,
  kGlobalLoad,
  kGlobalStore,
  kAsyncLoad,  // cp.async
  kBulkCopy,   // TMA
  kLocalLoad,
  kLocalStore,
  kSharedLoad,
  kSharedStore,
  kAtomic,
  kBarrier,
  kFloatFma,
  kFloat64,
  kFloat64Conversion,
  kWarpMma,   // mma.sync
  kAsyncMma,  // wgmma, and Blackwell's tcgen05.mma
};

// Why a warp could not issue.
enum class Stall : uint8_t { kGlobalData, kSharedData, kBarrier, kSleep };

struct StallNames {
  std::string_view column;  // on ncu's source page
  std::string_view metric;  // within the name of its metric
};

inline constexpr std::array<StallNames, 4> kStallNames = {{{"stall_long_sb", "long_scoreboard"},
                                                           {"stall_short_sb", "short_scoreboard"},
                                                           {"stall_barrier", "barrier"},
                                                           {"stall_sleep", "sleeping"}}};

inline constexpr int32_t kNoInstruction = -1;

struct Instruction {
  int64_t address = 0;
  int64_t target = -1;  // the address that it branches to
  std::string opcode;   // with its modifiers, as in LDG.E.128
  std::string operands;
  bool predicated = false;
  Operation operation = Operation::kOther;
  SourceLine source;

  double executed = 0;  // by warps. Without counters, a guess from the loops around it
  double threads = 0;   // that were active, summed over executions
  double sectors = 0;   // of global memory
  double ideal_sectors = 0;
  double cache_lines = 0;
  double wavefronts = 0;  // of shared memory
  double ideal_wavefronts = 0;
  double samples = 0;  // of warps found here
  std::array<double, kStallNames.size()> stalls{};

  double blame = 0;               // samples, with waits for data moved to what fetches the data
  bool multiplies_loads = false;  // a multiply-add of two values from memory
  double waste = 1;      // by its address alone: sectors or passes, over those that it needs
  bool rereads = false;  // it loads what other threads load too

  [[nodiscard]] double stalled(Stall stall) const { return stalls[static_cast<size_t>(stall)]; }
  [[nodiscard]] int lane_bytes() const;  // of a load or a store
};

using Code = std::vector<Instruction>;

// From text such as "@!P0 LDG.E R2, desc[UR4][R2.64] ;".
Instruction parse_instruction(int64_t address, std::string_view text);

// Fills in `executed` where nothing was counted.
void guess_executions(Code& code);

// Follows registers from the instructions that write them, for `blame` and `multiplies_loads`.
void follow_registers(Code& code);

// Follows the arithmetic of addresses, for `waste` and `rereads`.
void follow_addresses(Code& code);

}  // namespace treefold::tune
