// The pass that moves averages toward their weights. Include a platform's lanes.h first.
// paddle_opt_ext/backends/average.py has it in Paddle ops.
#pragma once

#include "core/average_plan.h"
#include "core/step.h"

namespace optext {
namespace {

// Calls body(span) for this worker's packs of the job's `chunk`th chunk.
template <class Body>
OPTEXT_INLINE void for_each_pack(const AverageJob& job, int64_t chunk, Body body) {
  const int64_t begin = chunk * kChunk;
  const int length = static_cast<int>(smaller(kChunk, job.size - begin));
  const int whole = !kNeedsAlignment || job.aligned ? length & -Whole::kSize : 0;
  const int rank = team().rank, workers = team().count;
  for (int offset = rank * Whole::kSize; offset < whole; offset += workers * Whole::kSize) {
    body(Whole{begin + offset});
  }
  for (int offset = whole + rank * Tail::kSize; offset < length; offset += workers * Tail::kSize) {
    body(Tail{begin + offset, smaller(length - offset, int{Tail::kSize})});
  }
}

// Two products and a sum, each rounded, as Paddle's ops take them: the bits are then the suites'.
template <Weights kFormat>
OPTEXT_INLINE void blend(const AverageJob job, int64_t chunk, AverageFactors factors) {
  constexpr bool kDouble = kFormat == Weights::kFloat64;
  using Real = std::conditional_t<kDouble, double, float>;
  constexpr int kTensorBytes = kDouble ? 8 : kFormat == Weights::kFloat32 ? 4 : 2;
  const Real keep = static_cast<Real>(factors.keep), take = static_cast<Real>(factors.take);
  for_each_pack(job, chunk, [&](auto at) OPTEXT_LAMBDA {
    prefetch(job.average, at.index + kFarAhead, sizeof(Real));
    prefetch(job.tensor, at.index + kFarAhead, kTensorBytes);
    const auto e = load<Real>(job.average, at);
    Pack<Real, decltype(at)> w;
    if constexpr (kDouble) {
      w = load<Real>(job.tensor, at);
    } else {
      w = load_weight(kFormat, job.tensor, job.master, at);
    }
    store<Real>(job.average, at,
                each(at, [&](int k) OPTEXT_LAMBDA { return keep * e[k] + take * w[k]; }));
  });
}

OPTEXT_INLINE void copy_bytes(const AverageJob job, int64_t chunk) {
  for_each_pack(job, chunk, [&](auto at) OPTEXT_LAMBDA {
    store<int8_t>(job.average, at, load<int8_t>(job.tensor, at));
  });
}

// Does the chunk with that number among those of all jobs.
OPTEXT_INLINE void average_chunk(const AverageJob* jobs, int64_t count, AverageFactors factors,
                                 int64_t number) {
  int64_t low = 0, high = count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (jobs[middle].first_chunk <= number ? low : high) = middle;
  }
  const AverageJob job = jobs[low];
  const int64_t chunk = number - job.first_chunk;
  if (job.is_copied) return copy_bytes(job, chunk);
  switch (job.format) {
    case Weights::kFloat32:
      return blend<Weights::kFloat32>(job, chunk, factors);
    case Weights::kFloat64:
      return blend<Weights::kFloat64>(job, chunk, factors);
    case Weights::kFloat16:
      return blend<Weights::kFloat16>(job, chunk, factors);
    case Weights::kFloat16Master:
      return blend<Weights::kFloat16Master>(job, chunk, factors);
    case Weights::kBfloat16Master:
      return blend<Weights::kBfloat16Master>(job, chunk, factors);
    case Weights::kSplit32:
      return blend<Weights::kSplit32>(job, chunk, factors);
    case Weights::kSplit24:
      return blend<Weights::kSplit24>(job, chunk, factors);
    default:
      return blend<Weights::kBfloat16>(job, chunk, factors);
  }
}

}  // namespace
}  // namespace optext
