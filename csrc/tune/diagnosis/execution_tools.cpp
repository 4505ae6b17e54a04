// Defects in arithmetic and control flow.
#include <algorithm>

#include "tune/diagnosis/text.h"
#include "tune/diagnosis/tools.h"

namespace treefold::tune {
namespace {

using enum Operation;

// For instructions that `replacements` cheap ones would replace, leaving this load.
double gain_of_replacing(const Subject& subject, const Measure& slow, double replacements,
                         const Load& load) {
  // Where compute is the limit, what else warps wait for is hidden, and stays hidden.
  if (subject.roofline.measured && subject.roofline.bound == Bound::kCompute) {
    return load.most_gain();
  }
  double share = std::max(subject.time_share(slow), subject.instruction_share(slow));
  if (!subject.kernel.counted) share *= 1 - replacements / subject.sum(subject.cost(slow));
  return std::min(gain_without(share), load.most_gain());
}

Result float64(const Subject& subject) {
  // A kernel that moves wide values and hardly converts any has float64 data, and means it.
  const Measure global = any_of({kGlobalLoad, kGlobalStore, kAsyncLoad});
  const bool moves_wide = subject.runs({kBulkCopy}) || subject.executed([&](const Instruction& at) {
    return at.lane_bytes() >= 8 ? global(at) : 0;
  }) > 0;
  const double conversions = subject.executed(any_of({kFloat64Conversion}));
  if (moves_wide && conversions <= 0.01 * subject.executed(any_of({kFloat64}))) return {};
  const Measure wide = any_of({kFloat64, kFloat64Conversion});
  if (subject.time_share(wide) < 0.1) return {};
  Load load = subject.roofline.load;
  load.issue *= 1 - subject.instruction_share(any_of({kFloat64Conversion}));
  load.special = load.float64 = 0;
  return Finding{
      "Narrower data is computed in float64",
      {"float64 arithmetic and conversions take " + subject.shares(wide) + "."},
      subject.lines(subject.cost(wide)),
      "Write literals as floats (0.5f), call the float functions (expf, sqrtf), and keep sums in "
      "float unless accuracy needs more.",
      gain_of_replacing(subject, wide, subject.executed(any_of({kFloat64})), load),
      !subject.kernel.counted};
}

// A GPU has no divider. The compiler writes a sequence, in which one instruction is telltale.
size_t division_length(const Instruction& at) {
  if (at.opcode == "FCHK") return 10;
  if (!at.opcode.starts_with("I2F") || !at.opcode.ends_with(".RP")) return 0;
  return contains(at.opcode, "64") ? 70 : 22;
}

Result division(const Subject& subject) {
  const Code& code = subject.kernel.code;
  std::vector<bool> divides(code.size());
  for (size_t at = 0; at < code.size(); ++at) {
    const size_t length = division_length(code[at]);
    const size_t first = at - std::min<size_t>(at, 3);
    // Its rare path, which has a call, lies within it.
    for (size_t next = first; length > 0 && next < std::min(code.size(), at + length); ++next) {
      divides[next] = divides[next] || code[next].executed <= code[at].executed;
    }
  }
  const Measure dividing = [&](const Instruction& at) {
    return divides[&at - code.data()] ? 1 : 0;
  };
  const double issued = subject.instruction_share(dividing);
  if (issued < 0.2) return {};
  const Measure divisions = [](const Instruction& at) { return division_length(at) > 0; };
  Load load = subject.roofline.load;
  load.issue *= std::max(1 - issued, subject.instruction_share(divisions));
  load.special = load.fma = 0;
  return Finding{
      "Divisions take much of the time",
      {"Exact divisions and remainders take " + subject.shares(dividing) + "."},
      subject.lines(subject.cost(dividing)),
      "Multiply by a reciprocal that is computed once, or call __fdividef. For integers, make the "
      "divisor a compile-time constant, or take the indices from the grid's other axes.",
      gain_of_replacing(subject, dividing, subject.executed(divisions), load),
      !subject.kernel.counted};
}

Result special_functions(const Subject& subject) {
  // Reciprocals belong to divisions, and a kernel with products overlaps the two.
  const Measure special = [](const Instruction& at) {
    return at.opcode.starts_with("MUFU") && !at.opcode.starts_with("MUFU.RCP");
  };
  Load load = subject.roofline.load;
  const bool measured = subject.roofline.measured;
  const double share = measured ? load.special : subject.time_share(special);
  if (share < 0.6 || subject.instruction_share(special) < 0.1 || subject.uses_tensor_cores()) {
    return {};
  }
  load.special = 0;
  return Finding{
      "The special function unit is the limit",
      {"Exponentials, logarithms, roots and sines take " + subject.shares(special) + "."},
      subject.lines(subject.cost(special)),
      "That unit runs at an eighth of the float32 rate. Compute fewer: keep what does not change, "
      "step by a recurrence or an identity, or give some to a polynomial on the float32 cores.",
      measured ? load.most_gain() : gain_without(share)};
}

Result divergence(const Subject& subject) {
  const double executed = subject.sum(&Instruction::executed);
  const double lanes = subject.kernel.counted
                           ? subject.sum(&Instruction::threads) / executed
                           : subject.metric("smsp__thread_inst_executed_per_inst_executed.ratio");
  // One lane alone issues bulk copies, by design.
  if (lanes <= 0 || lanes > 24 || subject.runs({kAsyncMma, kBulkCopy})) return {};
  const Measure idle = [](const Instruction& at) { return at.executed - at.threads / 32; };
  Load load = subject.roofline.load;
  for (double* unit : {&load.issue, &load.fma, &load.special, &load.float64, &load.l1}) {
    *unit *= lanes / 32;
  }
  const double share = subject.time_share(
      [&](const Instruction& at) { return at.executed > 0 ? idle(at) / at.executed : 0; });
  return Finding{
      "Warps run with many lanes idle",
      {"On average " + rounded(lanes, 1) + " of 32 lanes run each instruction."},
      subject.lines(subject.kernel.counted ? idle : Measure(&Instruction::threads)),
      "Arrange the work so that a warp's lanes take the same branches and loop equally often, and "
      "make the block a multiple of 32 threads. Share a reduction among lanes with shuffles.",
      std::min(std::max(32 / lanes, gain_without(share)), load.most_gain())};
}

Result barriers(const Subject& subject) {
  const double share = subject.stall_share(Stall::kBarrier);
  // Waits for wgmma count as barrier stalls, and specialised warps wait by design.
  if (share < 0.3 || subject.runs({kAsyncMma, kBulkCopy})) return {};
  if (subject.kernel.code.empty() && subject.uses_tensor_cores()) return {};
  // A waiting warp is sampled a few instructions after its barrier.
  const Code& code = subject.kernel.code;
  std::vector<double> waited(code.size());
  for (size_t at = 0, barrier = 0; at < code.size(); ++at) {
    if (code[at].operation == kBarrier) barrier = at;
    waited[barrier] += code[at].stalled(Stall::kBarrier);
  }
  const Measure waits = [&](const Instruction& at) { return waited[&at - code.data()]; };
  return Finding{"Warps wait for one another at barriers",
                 {"Warps spend " + percent(share) + " of their time at barriers."},
                 subject.lines(waits),
                 "Some warps work while the rest wait. Share the work before the barrier among all "
                 "warps, use smaller blocks, or replace the barrier with shuffles within a warp.",
                 std::min(gain_without(share), subject.roofline.load.most_gain())};
}

}  // namespace

std::vector<Tool> execution_tools() {
  using enum Bound;
  const std::vector<Bound> computing = {kCompute, kLatency, kMixed};
  return {
      {"float64", "float64 arithmetic on narrower data", {"ncu", "sass"}, computing, float64},
      {"division", "Exact divisions and remainders", {"ncu", "sass"}, computing, division},
      {"special-functions",
       "Exponentials, roots and sines as the limit",
       {"ncu", "sass"},
       computing,
       special_functions},
      {"divergence", "Warps whose lanes take different paths", {"ncu"}, computing, divergence},
      {"barriers", "Warps that wait at barriers", {"ncu"}, {kMemory, kLatency, kMixed}, barriers},
  };
}

}  // namespace treefold::tune
