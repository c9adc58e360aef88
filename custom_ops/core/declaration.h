// What a rule declares about itself. See rules.h for the rest of a rule.
#pragma once

#include "core/request.h"

namespace optext {

// A buffer has a value for each element, in any moment format, or one for each block.
enum Buffer { kNoBuffer, kSigned, kNonnegative, kForBlocks };

// What a step must work out before it can apply the rule.
enum Needs { kNothing, kBlockMeans, kLayerNorms, kOrthogonal };

struct Declaration {
  const char* names[kMostBuffers];  // for errors
  Buffer buffers[kMostBuffers];
  int required;  // one more buffer may follow these
  Needs needs;
};

// Null if there is no such rule.
const Declaration* declaration_of(int64_t rule);

}  // namespace optext
