// Products of bf16 matrices on the tile unit of recent Xeons. As everywhere, the sums are fp32.
#pragma once

#include "backend/cpu/team.h"
#include "backend/ops.h"

namespace megalith::cpu {

// Whether the processor has the unit, and Linux lets us use it.
bool has_amx();
void multiply_on_amx(const op::MatMul& op, Team& team);

}  // namespace megalith::cpu
