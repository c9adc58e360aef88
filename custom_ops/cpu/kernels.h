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
#include "cpu/sweep.h"
#include "cpu/tracking.h"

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
    } else if constexpr (kWidth > 4 && kReads == kEverythingPlain) {
      visit(Variant<kReads, kAnyGrad, kAnyWeights, Moments::kFull>{});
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

// How many of a pass's items the first `rows` of a tensor with a block for each row take. The sums
// may run ahead of those rows, and the update must stay behind.
int64_t items_in_rows(Domain domain, const LinePlan& p, int64_t rows) {
  if (domain == kLineTiles) return ceil_div(rows * p.segments, p.pieces_per_tile);
  if (domain == kBlockTiles) return rows / kBlockTile;
  return domain == kChunks ? rows * p.length / kChunk : rows > 0;
}

struct Launcher {
  template <class Pass>
  void operator()(Pass, const Run& run) const {
    Context context = plan.context(plan.jobs.data(), plan.turns.data());
    context.run = run;
    int64_t begin = 0, end = plan.items(Pass::kOver, run);
    if (band_of) begin = items_in_rows(Pass::kOver, *band_of, top);
    if (band_of && bottom < band_of->count) end = items_in_rows(Pass::kOver, *band_of, bottom);
    // Waking a thread pays only for enough work.
    const bool tiny = Pass::kOver == kOnce || plan.items(kChunks, run) < 2;
    const int64_t min_share = Pass::kOver == kTensors ? 256 : tiny ? INT64_MAX : 1;
    cpu::Task code = code_for<Tasks, Pass>(run.kind);
    if constexpr (kWritesWeights<Pass>) {
      if (run.kind.tracks) code = tracked_task<Tasks, Pass>;
    }
    cpu::parallel_for(code, context, begin, end, kComesLast<Pass>, min_share);
  }

  const Plan& plan;
  const LinePlan* band_of = nullptr;  // if set, only the rows [top, bottom) of this one tensor
  int64_t top = 0, bottom = 0;
};

// An embedding is far larger than the cache, but its rows do not depend on each other.
void run_wave(const Plan& plan, const Run& wave) {
  const Job& job = plan.jobs[plan.turns[wave.first].tensor];
  const LinePlan& p = job.lines;
  const bool row_by_row =
      p.count > 0 && !job.settings.by_column && p.blocks == p.count && !job.settings.width;
  if (wave.last > wave.first + 1 || !row_by_row || wave.kind.caution) {
    return take_step(plan, wave, Launcher{plan});
  }
  const int64_t height = round_up(ceil_div(kWaveSize, p.length), 2 * kBlockTile);
  for (int64_t top = 0; top < p.count; top += height) {
    take_step(plan, wave, Launcher{plan, &p, top, top + height});
  }
}

void run_waves(const Plan& plan) {
  decide_step(plan, Launcher{plan});
  for (const Run& run : plan.runs) {
    const bool two_passes = declaration_of(run.kind.rule)->needs != kNothing || run.kind.caution;
    auto size_at = [&](int64_t turn) { return plan.jobs[plan.turns[turn].tensor].size; };
    for (Run wave{run.kind, run.first, run.first}; wave.last < run.last; wave.first = wave.last) {
      int64_t size = size_at(wave.last++);
      while (wave.last < run.last && (!two_passes || (size += size_at(wave.last)) <= kWaveSize)) {
        ++wave.last;
      }
      run_wave(plan, wave);
    }
  }
  close_step(plan, Launcher{plan});
}

}  // namespace
}  // namespace optext

#if defined(OPTEXT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

void optext::cpu::OPTEXT_RUN(const Plan& plan) { run_waves(plan); }
