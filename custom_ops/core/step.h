// The order of the passes in a step. Include a platform's lanes.h first.
#pragma once

#include "core/rules.h"
#include "core/pack.h"
#include "core/noise.h"
#include "core/int8.h"
#include "core/formats.h"
#include "core/sweep.h"
#include "core/blocks.h"
#include "core/factors.h"
#include "core/passes.h"
#include "core/scalars.h"
#include "core/variants.h"

namespace optext {
namespace {

template <class Pass, class... Passes>
constexpr bool is_one_of = (std::is_same_v<Pass, Passes> || ...);

// The `number`th item of that domain in the context's run.
template <Domain kOver>
OPTEXT_INLINE Item find_item(const Context& context, Kind kind, int64_t number) {
  const Turn* turns = context.turns;
  int64_t low = context.run.first, high = context.run.last;
  if constexpr (kOver == kTensors) {
    low += number;
  } else {
    // The last turn that starts at or before this item: tensors without items are passed over.
    number += turns[low].first_item[kOver];
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (turns[middle].first_item[kOver] <= number ? low : high) = middle;
    }
    number -= turns[low].first_item[kOver];
  }
  return {context, kind, turns[low].tensor, number};
}

template <class Pass, class Real>
OPTEXT_INLINE void run_item(const Context& context, Kind kind, int64_t number) {
  if constexpr (Pass::kOver == kOnce) {
    Pass::run(context);
  } else {
    constexpr bool kIsNeverSkipped =
        is_one_of<Pass, MeasureGradients, FoldChunks<kGradSquares, 1>,
                  FoldChunks<kTrackedGradient, 1>, TrackSkipped, FoldChunks<kTrackedWeight, 2>>;
    if (!kIsNeverSkipped && context.skipped()) return;
    Pass::template run<Real>(find_item<Pass::kOver>(context, kind, number));
  }
}

// A step in three parts. `launch(Pass{}, run)` runs the pass on those tensors, and finishes before
// the next. The first part needs all tensors.
template <class Launch>
void decide_step(const Plan& plan, Launch launch) {
  const Request& request = plan.request;
  if (request.first_stage == kMeasure && request.measure) {
    for (const Run& run : plan.runs) {
      launch(MeasureGradients{}, run);
      launch(FoldChunks<kGradSquares, 1>{}, run);
      if (request.tracks) launch(FoldChunks<kTrackedGradient, 1>{}, run);
    }
    launch(TotalClipGroups{}, Run{});
  }
  if (request.first_stage <= kCount && kCount <= request.last_stage) launch(Decide{}, Run{});
}

template <class Rule, class Launch>
void run_rule(const Request& request, const Run& run, Launch launch) {
  constexpr Needs kNeeds = Rule::kDeclaration.needs;
  auto wanted = [&](Stage stage) {
    return request.first_stage <= stage && stage <= request.last_stage;
  };
  if (wanted(kCount) && (run.kind.caution || kNeeds == kBlockMeans || kNeeds == kRowsAndColumns)) {
    launch(Prepare<Rule, kCount>{}, run);
    if constexpr (Rule::kDeclaration.caution != kNoCaution) {
      if (run.kind.caution) {
        launch(CountAgreeing<Rule>{}, run);
        launch(FoldChunks<kAgreeing, 1>{}, run);
      }
    }
    if constexpr (kNeeds == kBlockMeans) {
      launch(SumLines<Rule>{}, run);
      launch(FoldLines{}, run);
    } else if constexpr (kNeeds == kRowsAndColumns) {
      launch(SumRowsAndColumns<Rule>{}, run);
      launch(FoldRowsAndColumns{}, run);
    }
  }
  if constexpr (kNeeds == kLayerNorms) {
    if (wanted(kNorm) && run.kind.adapt) {
      launch(Prepare<Rule, kNorm>{}, run);
      launch(MeasureLayers<Rule>{}, run);
      launch(FoldChunks<kWeightSquares, 2>{}, run);
    }
  }
  if (!wanted(kApply)) return;
  launch(Prepare<Rule, kApply>{}, run);
  if constexpr (kNeeds == kBlockMeans) launch(AdvanceBlocks<Rule>{}, run);
  if constexpr (kNeeds == kRowsAndColumns) {
    launch(AdvanceRowsAndColumns<Rule>{}, run);
    launch(TakeRoots<Rule>{}, run);
  }
  if constexpr (kNeeds != kLayerNorms) {
    launch(Apply<Rule>{}, run);
  } else if (run.kind.stores_early) {
    launch(ApplyStored<Rule>{}, run);
  } else {
    launch(Apply<typename Rule::Elementwise>{}, run);
  }
}

template <class Rule, class Launch>
void run_directed(const Request& request, const Run& run, Launch launch) {
  if (run.kind.direction == Dtype::kAbsent) return;
  if (request.first_stage <= kNorm && kNorm <= request.last_stage) {
    launch(Prepare<Rule, kNorm>{}, run);
    launch(Propose<Rule>{}, run);
  }
  if (request.last_stage == kApply) {
    launch(Prepare<Rule, kApply>{}, run);
    launch(Descend<Rule>{}, run);
  }
}

// The second part may be taken for a few tensors at a time.
template <class Launch>
void take_step(const Plan& plan, const Run& run, Launch launch) {
  Rules::with(run.kind.rule, [&](auto rule) {
    using Rule = decltype(rule);
    if constexpr (Rule::kDeclaration.needs == kOrthogonal) {
      run_directed<Rule>(plan.request, run, launch);
    } else {
      run_rule<Rule>(plan.request, run, launch);
    }
  });
}

// The last part adds up the tracked sums, once all chunks of each tensor have been written.
template <class Launch>
void close_step(const Plan& plan, Launch launch) {
  if (!plan.request.tracks || plan.request.last_stage != kApply) return;
  for (const Run& run : plan.runs) {
    launch(TrackSkipped{}, run);
    launch(FoldChunks<kTrackedWeight, 2>{}, run);
  }
}

}  // namespace
}  // namespace optext
