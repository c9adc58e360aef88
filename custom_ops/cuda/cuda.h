// The CUDA kernels, as the rest of the library sees them.
#pragma once

#include <string>

#include "core/average_plan.h"
#include "core/plan.h"

namespace optext::cuda {

// Queues the step on the request's stream. It neither waits nor allocates; throws on a CUDA error.
void run(const Plan& plan);

// Queues the averaging on the stream, likewise.
void average(const AveragePlan& plan, void* stream);

// Why the kernels cannot run on this device, or nothing if they can.
std::string obstacle(int device);

bool is_capturing(void* stream);

}  // namespace optext::cuda
