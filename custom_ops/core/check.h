// The step's check of one address, for the passes that are no part of a step.
#pragma once

#include "core/request.h"

namespace optext {

struct Expected {
  const char* name;  // for the message
  Dtype dtype;
  int64_t size;
};

// Throws a Refusal of row `index` unless the view is as expected, dense, aligned, and where `home`
// is.
void check_view(const View& view, const Expected& expected, const View& home, int64_t index);

int64_t bytes_of(Dtype dtype);

}  // namespace optext
