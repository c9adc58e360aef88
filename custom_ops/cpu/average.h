// The CPU's kernels for weight averages, as the rest of the library sees them.
#pragma once

#include "core/average_plan.h"

namespace optext::cpu {

void average(const AveragePlan& plan);

// Memory bounds this pass, so AVX2's code serves AVX-512 too.
void average_baseline(const AveragePlan& plan);
void average_avx2(const AveragePlan& plan);

}  // namespace optext::cpu
