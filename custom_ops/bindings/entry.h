// The entry to the kernels, for the Python extension and for the registered op alike.
#pragma once

#include "core/average_plan.h"
#include "core/request.h"

namespace optext {

void run_request(const Request* request, Outcome* outcome);

// With `only_check` it refuses what it would refuse otherwise, and writes nothing.
void run_average(const AverageRequest& request, bool only_check, Outcome* outcome);

}  // namespace optext
