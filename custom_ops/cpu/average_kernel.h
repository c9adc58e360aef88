// The averaging for one instruction set. The including file defines OPTEXT_WIDTH and
// OPTEXT_AVERAGE. As in kernels.h, everything shared is included before the target changes.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "cpu/average.h"
#include "cpu/cpu.h"

#if OPTEXT_WIDTH == 8 && defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#elif OPTEXT_WIDTH == 8
#pragma GCC target("avx2,f16c")
#endif

#include "cpu/lanes.h"
#include "core/average.h"

namespace optext {
namespace {

// The thread pool hands its tasks a Context, of which this pass needs no field.
struct Averaging : Context {
  const AveragePlan* plan;
};

void average_task(const Context& context, int64_t number) {
  const AveragePlan& plan = *static_cast<const Averaging&>(context).plan;
  average_chunk(plan.jobs.data(), plan.jobs.size(), plan.factors, number);
}

}  // namespace
}  // namespace optext

#if OPTEXT_WIDTH == 8 && defined(__clang__)
#pragma clang attribute pop
#endif

void optext::cpu::OPTEXT_AVERAGE(const AveragePlan& plan) {
  constexpr int64_t kFewestChunks = 4;  // for which waking a thread pays
  parallel_for(average_task, Averaging{{}, &plan}, 0, plan.chunks, false, kFewestChunks);
}
