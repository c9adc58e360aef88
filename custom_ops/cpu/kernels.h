// The step for one instruction set. The including file defines OPTEXT_WIDTH, OPTEXT_RUN and, unless
// it is the baseline, OPTEXT_TARGET. Everything shared is included before the target changes, so
// that no code for a newer CPU can be linked into the baseline.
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

#include "cpu/cpu.h"

#define OPTEXT_STRINGIZE(text) #text
#define OPTEXT_PRAGMA(text) _Pragma(OPTEXT_STRINGIZE(text))
#if defined(OPTEXT_TARGET) && defined(__clang__)
OPTEXT_PRAGMA(clang attribute push(__attribute__((target(OPTEXT_TARGET))), apply_to = function))
#elif defined(OPTEXT_TARGET)
OPTEXT_PRAGMA(GCC target(OPTEXT_TARGET))
#endif

#include "cpu/lanes.h"
#include "core/step.h"
#include "cpu/tiles.h"

namespace optext {
namespace {

// Rules with two passes go through the tensors in waves of about this many elements, so that the
// second pass finds its data in cache.
constexpr int64_t kWaveSize = 1 << 18;

template <class Pass, class Real, class V>
void task(const Context& context, int64_t number) {
  run_item<Pass, Real>(context, V::narrow(context.run.kind), number);
}

struct Tasks {
  template <class Pass, class Real, class V>
  static cpu::Task code() {
    return task<Pass, Real, V>;
  }

  // Weights go through tiles, so they need no variants. The baseline has none at all.
  template <Reads kReads, class Visit>
  static void for_each_variant([[maybe_unused]] Visit visit) {
    if constexpr (kWidth > 4 && (kReads == kRawGradient || kReads == kGradient)) {
      for_each_gradient<kReads>(visit);
    } else if constexpr (kWidth > 4 && kReads == kEverything) {
      visit(Variant<kReads, kAnyGrad, kAnyWeights, Moments::kFull>{});
      visit(Variant<kReads, kAnyGrad, kAnyWeights, Moments::kBfloat16>{});
      visit(Variant<kReads, kAnyGrad, kAnyWeights, Moments::kInt8>{});
    }
  }
};

template <class Pass>
constexpr bool kComesLast = false;
template <class Rule>
constexpr bool kComesLast<Apply<Rule>> = true;
template <class Rule>
constexpr bool kComesLast<ApplyStored<Rule>> = true;

struct Launcher {
  template <class Pass>
  void operator()(Pass, const Run& run) const {
    Context context = plan.context(plan.jobs.data(), plan.turns.data());
    context.run = run;
    // Waking a thread pays only for enough work.
    const bool tiny = Pass::kOver == kOnce || plan.items(kChunks, run) < 2;
    const int64_t min_share = Pass::kOver == kTensors ? 256 : tiny ? INT64_MAX : 1;
    cpu::parallel_for(code_for<Tasks, Pass>(run.kind), context, plan.items(Pass::kOver, run),
                      kComesLast<Pass>, min_share);
  }

  const Plan& plan;
};

void run_waves(const Plan& plan) {
  decide_step(plan, Launcher{plan});
  for (const Run& run : plan.runs) {
    const bool two_passes = declaration_of(run.kind.rule)->needs != kNothing || run.kind.caution;
    for (Run wave{run.kind, run.first, run.first}; wave.last < run.last; wave.first = wave.last) {
      for (int64_t size = 0; wave.last < run.last && (!two_passes || size < kWaveSize);) {
        size += plan.jobs[plan.turns[wave.last++].tensor].size;
      }
      take_step(plan, wave, Launcher{plan});
    }
  }
}

}  // namespace
}  // namespace optext

#if defined(OPTEXT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

void optext::cpu::OPTEXT_RUN(const Plan& plan) { run_waves(plan); }
