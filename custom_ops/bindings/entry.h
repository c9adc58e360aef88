// The entry to the kernels, for the Python extension and for the registered op alike.
#pragma once

#include "core/request.h"

namespace optext {

void run_request(const Request* request, Outcome* outcome);

}  // namespace optext
