#include "bindings/entry.h"

#include <cstdio>

#include "cpu/average.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace optext {
namespace {

constexpr const char* kNoKernels = "this build has no kernels for the tensors' device";

using Runner = void (*)(const Plan&);

Runner runner_for(Memory memory) {
  if (memory == Memory::kCpu) return cpu::run;
#ifdef OPTEXT_WITH_CUDA
  if (memory == Memory::kCuda) return cuda::run;
#endif
  throw Refusal(-1, kNoKernels);
}

void report(const std::exception& error, Outcome* outcome) {
  const auto* refusal = dynamic_cast<const Refusal*>(&error);
  outcome->status = refusal ? Outcome::kRefused : Outcome::kFailed;
  outcome->tensor = refusal ? refusal->tensor : -1;
  std::snprintf(outcome->message, sizeof outcome->message, "%s", error.what());
}

}  // namespace

void run_request(const Request* request, Outcome* outcome) {
  *outcome = {};
  try {
    const Runner run = runner_for(request->sums.memory);
    const Plan plan(*request);
    if (request->workspace.size >= plan.workspace_bytes) return run(plan);
    outcome->status = Outcome::kNeedsWorkspace;
    outcome->workspace_bytes = plan.workspace_bytes;
  } catch (const std::exception& error) {
    report(error, outcome);
  }
}

void run_average(const AverageRequest& request, bool only_check, Outcome* outcome) {
  *outcome = {};
  try {
    const AveragePlan plan(request);
    if (only_check || plan.jobs.empty()) return;
    if (plan.home.memory == Memory::kCpu) return cpu::average(plan);
#ifdef OPTEXT_WITH_CUDA
    if (plan.home.memory == Memory::kCuda) return cuda::average(plan, request.stream);
#endif
    throw Refusal(-1, kNoKernels);
  } catch (const std::exception& error) {
    report(error, outcome);
  }
}

}  // namespace optext
