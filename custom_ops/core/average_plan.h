// The work of one update of weight averages: checked addresses, cut into chunks.
#pragma once

#include <vector>

#include "core/plan.h"

namespace optext {

// An average becomes keep * average + take * weight.
struct AverageFactors {
  double keep, take;
};

// The dtypes of the tensor and of its master, which may be absent, tell their format.
struct AverageRow {
  View average, tensor, master;
};

struct AverageRequest {
  std::vector<AverageRow> rows;
  AverageFactors factors;
  void* stream;
};

struct AverageJob {
  void* average;
  const void *tensor, *master;
  int64_t size;         // in elements, or in bytes if it is copied
  int64_t first_chunk;  // chunks are numbered through all jobs
  Weights format;
  bool is_copied;  // as integers and booleans are
  bool aligned;    // for CUDA's wide loads
};

struct AveragePlan {
  // Throws Refusal unless every row fits together and no average overlaps another tensor.
  explicit AveragePlan(const AverageRequest& request);

  AverageFactors factors;
  View home;                     // all tensors are on its device
  std::vector<AverageJob> jobs;  // of the rows that have elements
  int64_t chunks = 0;
};

}  // namespace optext
