// The small passes between sweeps: sums become norms, flags and each tensor's constants.
#pragma once

namespace optext {
namespace {

// Adds up each tensor's chunk sums, into kFirst and the kSums - 1 kinds after it.
template <TensorSum kFirst, int kSums>
struct FoldChunks {
  static constexpr Domain kOver = kTensors;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const int64_t chunks = ceil_div(item.job().size, kChunk);
    for (int which = 0; which < kSums; ++which) {
      double sum = 0;
      for (int64_t chunk = team().rank; chunk < chunks; chunk += team().count) {
        sum += item.chunk_sum(chunk, which);
      }
      sum = team_sum(sum);
      if (team().rank == 0) item.context.sum(TensorSum(kFirst + which), item.tensor) = sum;
    }
  }
};

struct TotalClipGroups {
  static constexpr Domain kOver = kOnce;
  static constexpr Reads kReads = kNoElements;

  OPTEXT_INLINE static void run(const Context& c) {
    for (int64_t group = 0; group < c.clip_groups; ++group) {
      double sum = 0;
      for (int64_t tensor = team().rank; tensor < c.count; tensor += team().count) {
        if (c.jobs[tensor].settings.clip_group == group) sum += c.sum(kGradSquares, tensor);
      }
      sum = team_sum(sum);
      if (team().rank == 0) c.clip_total(group) = sum;
    }
  }
};

struct Decide {
  static constexpr Domain kOver = kOnce;
  static constexpr Reads kReads = kNoElements;

  OPTEXT_INLINE static void run(const Context& c) {
    if (team().rank != 0) return;
    double total = 0;
    for (int64_t group = 0; c.measure && group < c.clip_groups; ++group) {
      total += c.clip_total(group);
    }
    // A gradient whose square overflows would leave inf in a second moment for good.
    const bool finite = total * c.unscale() * c.unscale() <= FLT_MAX;
    c.sums[kGradNorm] = root(total) * c.unscale();
    c.sums[kSkipped] = (c.found_inf && *c.found_inf) || (c.skip_nonfinite && !finite);
  }
};

OPTEXT_INLINE double caution_scale(double agreeing, int64_t size) {
  return 1 / larger(size ? agreeing / size : 1.0, 1e-3);
}

// Works out a tensor's constants from the sums known before kStage. For the last stage it also
// counts the step.
template <class Rule, Stage kStage>
struct Prepare {
  static constexpr Domain kOver = kTensors;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    if (team().rank != 0) return;
    const Context& c = item.context;
    const Settings& o = item.job().settings;
    prefetch(item.job_ahead(8).data[kStep], 0, 1);  // each lies apart, and none is in cache
    int64_t& steps_taken = *static_cast<int64_t*>(item.job().data[kStep]);
    const uint64_t step = static_cast<uint64_t>(steps_taken) + 1;
    const double rate = c.device_rate ? *c.device_rate : c.rate;

    double scale = c.unscale(), low = -HUGE_VAL, high = HUGE_VAL;
    if (o.clip == Clip::kValue) {
      low = o.grad_factor * (o.grad_factor < 0 ? o.clip_high : o.clip_low);
      high = o.grad_factor * (o.grad_factor < 0 ? o.clip_low : o.clip_high);
    } else if (o.clip != Clip::kNone) {
      const double squares =
          o.clip == Clip::kNorm ? c.sum(kGradSquares, item.tensor) : c.clip_total(o.clip_group);
      const double norm = root(squares) * scale;
      if (!(norm <= o.clip_high)) scale *= o.clip_high / norm;
    }

    double trust = 1;
    if constexpr (kStage == kApply && Rule::kDeclaration.needs == kLayerNorms) {
      if (o.adapt) {
        trust = Rule::trust(root(c.sum(kWeightSquares, item.tensor)),
                            root(c.sum(kUpdateSquares, item.tensor)), o.constants);
      }
    }

    auto& s = item.scalars<Rule, Real>();
    s.grad_scale = Real(scale * o.grad_factor);
    s.grad_low = Real(low);
    s.grad_high = Real(high);
    s.l1 = Real(o.l1);
    s.l2 = Real(o.l2);
    const bool counted = kStage > kCount && o.caution;
    s.caution_scale =
        Real(counted ? caution_scale(c.sum(kAgreeing, item.tensor), o.total_size) : 1);
    const double decay = o.peak_rate > 0 ? o.weight_decay * rate / o.peak_rate : o.weight_decay;
    const double step_size = rate * o.rate_scale * trust;
    if constexpr (Rule::kAppliesRate) {
      s.rule = {o.constants, double(step), step_size};
      s.decay = Real(decay * step_size);
      s.step_size = 1;
    } else {
      s.rule = {o.constants, double(step)};
      s.decay = Real(decay);
      s.step_size = Real(step_size);
    }
    s.noise_key = mix(mix(static_cast<uint64_t>(o.noise_key)) + step) + o.first_element / kGroup;

    if (kStage == kApply) {
      c.sum(kTrustRatio, item.tensor) = trust;
      steps_taken = static_cast<int64_t>(step);
    }
  }
};

}  // namespace
}  // namespace optext
