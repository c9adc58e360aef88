// What a rule declares about itself. See rules.h for the rest of a rule.
#pragma once

#include "core/request.h"

namespace optext {

// A buffer has a value for each element, in any moment format, or one for each block.
enum Buffer { kNoBuffer, kSigned, kNonnegative, kForBlocks };

// What a step must work out before it can apply the rule.
enum Needs { kNothing, kBlockMeans, kRowsAndColumns, kLayerNorms, kOrthogonal };

constexpr int kNoCaution = -1, kByDirection = -2;

// Which of the declared buffers a tensor has.
struct BuffersInUse {
  bool has[kMostBuffers];

  // The declared buffer that a caller hands over in this place, or -1. It leaves no gaps.
  int in_place(int place) const {
    for (int buffer = 0; buffer < kMostBuffers; ++buffer) {
      if (has[buffer] && place-- == 0) return buffer;
    }
    return -1;
  }
};

inline BuffersInUse first_buffers(const Settings& s) {
  return {{s.buffers > 0, s.buffers > 1, s.buffers > 2}};
}

struct Declaration {
  const char* names[kMostBuffers];  // for errors
  Buffer buffers[kMostBuffers];
  int required;  // the buffers after these are optional
  Needs needs;
  // Whose signs caution compares with the gradient's: kByDirection, or else a buffer's after the
  // update. The first buffer is the quickest, and must then not depend on the others.
  int caution;
  BuffersInUse (*buffers_in_use)(const Settings&) = first_buffers;
  // Why the rule cannot take these settings, or null. It completes "the rule ...".
  const char* (*objection)(const Settings&) = nullptr;
};

// Null if there is no such rule.
const Declaration* declaration_of(int64_t rule);

}  // namespace optext
