#include "core/declaration.h"

#include <cmath>

// The rules' equations are parsed here but never compiled, so they need no lanes.
#define OPTEXT_INLINE inline
#include "core/rules.h"

namespace optext {

const Declaration* declaration_of(int64_t number) {
  const Declaration* found = nullptr;
  Rules::with(number, [&](auto rule) { found = &rule.kDeclaration; });
  return found;
}

}  // namespace optext
