#include "bindings/entry.h"

#include <cstdio>

#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace optext {
namespace {

using Runner = void (*)(const Plan&);

Runner runner_for(Memory memory) {
  if (memory == Memory::kCpu) return cpu::run;
#ifdef OPTEXT_WITH_CUDA
  if (memory == Memory::kCuda) return cuda::run;
#endif
  throw Refusal(-1, "this build has no kernels for the tensors' device");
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
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    outcome->status = refusal ? Outcome::kRefused : Outcome::kFailed;
    outcome->tensor = refusal ? refusal->tensor : -1;
    std::snprintf(outcome->message, sizeof outcome->message, "%s", error.what());
  }
}

}  // namespace optext
