// Works out where a warp's lanes point, from the code alone.
//
// It runs the integer instructions once, in order, for the first warp of a block whose threadIdx.x
// is at least 32 wide. An address that depends on a lane's own data stays unknown.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "tune/diagnosis/code.h"
#include "tune/diagnosis/text.h"

namespace treefold::tune {
namespace {

constexpr int kLanes = 32;
constexpr long kFile = 256;  // of registers
constexpr uint32_t kSector = 32;
constexpr uint32_t kBanks = 32;

struct Lanes {
  std::array<uint32_t, kLanes> values{};
  unsigned axes = 0;  // a bit for each of the grid's x, y and z on which it depends

  [[nodiscard]] bool is_uniform() const { return std::ranges::count(values, values[0]) == kLanes; }
};

using Known = std::optional<Lanes>;
using Operands = std::vector<std::string_view>;

Lanes uniform(uint32_t value, unsigned axes = 0) {
  Lanes lanes{{}, axes};
  lanes.values.fill(value);
  return lanes;
}

uint32_t by_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (uint32_t row = 0; row < 8; ++row) {
    if ((table >> row & 1) == 0) continue;
    result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

using Word = uint32_t;
using Arithmetic = Word (*)(Word, Word, Word, Word);

// What gives the low word of the result, for the instructions that compute addresses.
Arithmetic arithmetic_of(std::string_view opcode) {
  const std::string_view name = opcode.substr(0, opcode.find('.'));
  const bool high = contains(opcode, ".HI");
  if (contains_any(opcode, {".X", ".SX"})) return nullptr;
  if (name == "MOV" || name == "R2UR" || name == "CS2R" || name == "S2R" || name == "S2UR" ||
      name == "LDC" || name == "LDCU") {
    return [](Word a, Word, Word, Word) { return a; };
  }
  if (name == "IADD3" || name == "IADD" || name == "VIADD")
    return [](Word a, Word b, Word c, Word) { return a + b + c; };
  if (name == "IMAD" && !high) return [](Word a, Word b, Word c, Word) { return a * b + c; };
  if (name == "LOP3") return by_table;
  if (name == "LEA" && !high) return [](Word a, Word b, Word c, Word) { return (a << c % 32) + b; };
  if (name == "LEA") {
    return [](Word a, Word b, Word c, Word d) {
      return static_cast<Word>((uint64_t{c} << 32 | a) << d % 32 >> 32) + b;
    };
  }
  if (opcode == "SGXT.U32") return [](Word a, Word b, Word, Word) { return a & ~(~0U << b % 32); };
  if (opcode == "SHF.L.U32") return [](Word a, Word b, Word, Word) { return a << b % 32; };
  if (opcode == "SHF.R.U32.HI") return [](Word, Word b, Word c, Word) { return c >> b % 32; };
  if (opcode == "SHF.R.S32.HI") {
    return [](Word, Word b, Word c, Word) {
      return static_cast<Word>(static_cast<int32_t>(c) >> b % 32);
    };
  }
  return nullptr;
}

// The compiler loads a small integer as a pair of halves: HFMA2 R0, -RZ, RZ, 0, 2.38e-07 gives 4.
Known small_integer(const Operands& operands) {
  double half = 1;
  if (operands.size() == 4 && operands[0] == "-RZ" && operands[2] == "0") {
    std::from_chars(operands[3].begin(), operands[3].end(), half);
  }
  if (std::isnan(half) || half < 0 || half > 0x1p-13) return {};
  return uniform(static_cast<uint32_t>(std::lround(half * 0x1p24)));
}

std::string_view without_sign(std::string_view operand) {
  return operand.substr(operand.starts_with('-') || operand.starts_with('~') ? 1 : 0);
}

Known with_sign_of(std::string_view operand, Known value) {
  if (value && without_sign(operand) != operand) {
    for (uint32_t& each : value->values) each = ~each + (operand.starts_with('-') ? 1 : 0);
  }
  return value;
}

class Warp {
 public:
  // Sizes and strides among the kernel's arguments are taken to be large, or else to be 1.
  explicit Warp(bool large) : large_(large) {}

  [[nodiscard]] unsigned axes() const { return axes_; }

  // Gives the address, if the instruction has one.
  Known step(const Instruction& at) {
    Operands operands;
    for (std::string_view rest = at.operands; !rest.empty();) {
      const std::string_view operand = take_until(rest, ',');
      const bool is_predicate = contains(operand.substr(0, 3), "P");
      if (!is_predicate && !operand.empty()) operands.push_back(operand);
    }
    const auto in_memory = std::ranges::find_if(operands, is_address);
    const Known address = in_memory == operands.end() ? Known() : read(*in_memory);
    const long first = operands.empty() ? -1 : register_of(operands[0]);
    if (first < 0 || contains(at.opcode, "SETP")) return address;
    operands.erase(operands.begin());
    Known value = result(at, operands);
    // Where lanes keep either value, only one that they all share is of use.
    if (at.predicated && value && !value->is_uniform()) value.reset();
    const long words = at.opcode == "CS2R" ? 2 : (at.lane_bytes() + 3) / 4;
    std::fill_n(registers_.begin() + first, std::min(words, 2 * kFile - first), value);
    return address;
  }

 private:
  static bool is_address(std::string_view operand) { return operand.ends_with(']'); }

  // Uniform registers follow the general ones. -1 for anything else.
  static long register_of(std::string_view operand) {
    const bool is_uniform = operand.starts_with("UR");
    if (!is_uniform && !operand.starts_with('R')) return -1;
    const long number = leading_number(operand.substr(is_uniform ? 2 : 1));
    return number < 0 || number >= kFile ? -1 : number + (is_uniform ? kFile : 0);
  }

  // Guesses for different things lie far apart, so that two pointers do not seem to overlap.
  [[nodiscard]] uint32_t guess(long which) const {
    return large_ ? static_cast<uint32_t>(which + 1) * 0x40400 : 1;
  }

  Known special(std::string_view name) {
    Lanes lanes;
    if (contains_any(name, {"TID.", "CTAID."}) && name.back() >= 'X' && name.back() <= 'Z') {
      lanes.axes = 1U << (name.back() - 'X');
      axes_ |= lanes.axes;
    }
    if (name == "SR_TID.X" || name == "SR_LANEID") {
      for (uint32_t lane = 0; lane < kLanes; ++lane) lanes.values[lane] = lane;
    }
    return contains(name, "MASK") ? Known() : lanes;
  }

  // A register or a number, without its sign.
  Known named(std::string_view operand) {
    const std::string_view name = operand.substr(0, operand.find('.'));
    if (name == "RZ" || name == "URZ" || name == "SRZ") return uniform(0);
    if (operand.starts_with("SR_")) return special(operand);
    if (const long number = register_of(operand); number >= 0) return registers_[number];
    if (operand.empty() || !is_digit(operand[0])) return {};
    return uniform(static_cast<uint32_t>(leading_number(operand, 16)));
  }

  Known sum_of(std::string_view terms) {
    Lanes sum;
    while (!terms.empty()) {
      const std::string_view term = take_until(terms, '+');
      const Known part = with_sign_of(term, named(without_sign(term)));
      if (!part) return {};
      const auto scale =
          static_cast<uint32_t>(std::max(1L, leading_number(between(term, ".X", "."))));
      for (int lane = 0; lane < kLanes; ++lane) sum.values[lane] += scale * part->values[lane];
      sum.axes |= part->axes;
    }
    return sum;
  }

  Known read(std::string_view operand) {
    if (!is_address(operand)) return with_sign_of(operand, named(without_sign(operand)));
    const size_t open = operand.rfind('[');
    if (open == kNowhere) return {};
    Known value = sum_of(operand.substr(open + 1, operand.size() - open - 2));
    if (value && without_sign(operand).starts_with("c[")) {
      value = value->is_uniform() ? uniform(guess(value->values[0])) : Known();
    }
    return with_sign_of(operand, value);
  }

  Known result(const Instruction& at, const Operands& operands) {
    std::string_view opcode = at.opcode;
    if (opcode.starts_with("HFMA2")) return small_integer(operands);
    if (opcode.starts_with('U')) opcode.remove_prefix(1);
    if (operands.empty() || at.operation == Operation::kAtomic ||
        at.operation == Operation::kLocalLoad)
      return {};
    std::array<Lanes, 4> sources;
    Lanes value;
    for (size_t index = 0; index < std::min(operands.size(), sources.size()); ++index) {
      const Known source = read(operands[index]);
      if (!source) return {};
      sources[index] = *source;
      value.axes |= source->axes;
    }
    const Arithmetic arithmetic = arithmetic_of(opcode);
    if (arithmetic == nullptr) {
      const bool is_shared = std::ranges::all_of(sources, &Lanes::is_uniform);
      return is_shared ? uniform(guess(at.address), value.axes) : Known();
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      value.values[lane] = arithmetic(sources[0].values[lane], sources[1].values[lane],
                                      sources[2].values[lane], sources[3].values[lane]);
    }
    return value;
  }

  bool large_;
  unsigned axes_ = 0;
  std::array<Known, 2 * kFile> registers_;
};

// The sectors that a warp touches, over those that its data would fill.
double sector_waste(const Lanes& address, uint32_t bytes) {
  const uint32_t first = std::ranges::min(address.values);
  const std::set<uint32_t> places(address.values.begin(), address.values.end());
  std::set<uint32_t> sectors;
  for (const uint32_t place : places) sectors.insert((place - first) / kSector);
  return static_cast<double>(sectors.size()) /
         std::ceil(static_cast<double>(places.size() * bytes) / kSector);
}

// The most words that lanes ask of one bank. Wide accesses are served 128 bytes at a time.
double bank_waste(const Lanes& address, uint32_t bytes) {
  std::map<std::pair<uint32_t, uint32_t>, std::set<uint32_t>> words;  // by turn and bank
  size_t most = 1;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    const uint32_t word = address.values[lane] / 4;
    std::set<uint32_t>& asked = words[{lane * std::max(bytes, 4U) / 128, word % kBanks}];
    asked.insert(word);
    most = std::max(most, asked.size());
  }
  return static_cast<double>(most);
}

// Code that only a branch leads to, as an `else` is.
std::unordered_set<int64_t> arms_of(const Code& code) {
  std::unordered_set<int64_t> arms;
  for (size_t at = 1; at < code.size(); ++at) {
    const Instruction& above = code[at - 1];
    if (!above.predicated && (above.target >= 0 || above.opcode == "EXIT")) {
      arms.insert(code[at].address);
    }
  }
  return arms;
}

}  // namespace

void follow_addresses(Code& code) {
  constexpr size_t kMostArms = 256;
  const std::unordered_set<int64_t> arms = arms_of(code);
  std::pair warps{Warp(true), Warp(false)};
  auto& [large, small] = warps;
  std::unordered_map<int64_t, std::pair<Warp, Warp>> branched;
  std::unordered_set<uint32_t> loaded;
  std::vector<std::pair<Instruction*, unsigned>> loads;
  unsigned axes = 0;
  for (Instruction& at : code) {
    if (const auto arm = branched.extract(at.address)) warps = arm.mapped();
    if (at.target > at.address && arms.contains(at.target) && branched.size() < kMostArms) {
      branched.try_emplace(at.target, warps);
    }
    const Known address = large.step(at);
    const Known other = small.step(at);
    axes |= large.axes();
    if (!address) continue;
    const auto bytes = static_cast<uint32_t>(at.lane_bytes());
    if (at.operation == Operation::kGlobalLoad || at.operation == Operation::kGlobalStore) {
      // Without a G, the address may be in shared memory.
      if (contains(at.opcode.substr(0, 3), "G")) at.waste = sector_waste(*address, bytes);
    } else if (at.operation == Operation::kSharedLoad || at.operation == Operation::kSharedStore) {
      // A pitch that is an argument may well be padded. Matrix loads have rules of their own.
      if (other && !contains(at.opcode, "SM."))
        at.waste = std::min(bank_waste(*address, bytes), bank_waste(*other, bytes));
    }
    if (at.operation != Operation::kGlobalLoad) continue;
    const auto seen = std::ranges::count_if(address->values,
                                            [&](uint32_t place) { return loaded.contains(place); });
    at.rereads = address->is_uniform() || 2 * seen > kLanes;
    loaded.insert(address->values.begin(), address->values.end());
    loads.emplace_back(&at, address->axes);
  }
  for (const auto& [load, own] : loads) load->rereads |= own != axes;
}

}  // namespace treefold::tune
