// The averaging in CUDA; a part of kernels.cu. The jobs travel as the kernel's argument, so the
// pass needs no workspace, and a launch serves as many tensors as fit in 4 KB.
#pragma once

#include "core/average.h"

namespace optext {
namespace {

constexpr int64_t kJobsInLaunch = 72;

struct AverageParcel {
  AverageJob jobs[kJobsInLaunch];
  int64_t count;
  AverageFactors factors;
};
static_assert(sizeof(AverageParcel) <= 4096);

__global__ void __launch_bounds__(kThreads) average_kernel(const AverageParcel parcel) {
  average_chunk(parcel.jobs, parcel.count, parcel.factors, parcel.jobs[0].first_chunk + blockIdx.x);
}

}  // namespace

void cuda::average(const AveragePlan& plan, void* stream) {
  if (plan.chunks > INT32_MAX) throw std::runtime_error("the averages are too large to launch");
  const OnDevice device(plan.home.device);
  const int64_t total = plan.jobs.size();
  for (int64_t first = 0; first < total; first += kJobsInLaunch) {
    AverageParcel parcel{{}, std::min(kJobsInLaunch, total - first), plan.factors};
    std::copy_n(&plan.jobs[first], parcel.count, parcel.jobs);
    const int64_t next = first + parcel.count;
    const int64_t end = next < total ? plan.jobs[next].first_chunk : plan.chunks;
    const int64_t blocks = end - parcel.jobs[0].first_chunk;
    launch(average_kernel, blocks, static_cast<cudaStream_t>(stream), parcel);
  }
}

}  // namespace optext
