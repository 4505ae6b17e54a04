// The delta rule on the CPU. Results depend on the instruction set, but not on the number of
// threads or on their timing. Neither pass uses `DeltaRule::saved`.
#pragma once

#include "cpu/instruction_set.h"
#include "recurrence/delta_rule.h"
#include "recurrence/stretches.h"

namespace treefold::cpu {

void delta_forward(const Stretches& stretches, const DeltaRule& rule, const Processor& processor);
void delta_backward(const Stretches& stretches, const DeltaRule& rule,
                    const DeltaGradients& gradients, const Processor& processor);

}  // namespace treefold::cpu
