#include "core/declaration.h"

#include <cmath>

// The rules' equations are parsed here but never compiled, so they need no lanes. Clang wants to
// see each function that they call on plain numbers.
#define OPTEXT_INLINE inline
namespace optext {
namespace {
inline double root(double x) { return std::sqrt(x); }
}  // namespace
}  // namespace optext

#include "core/rules.h"

namespace optext {

const Declaration* declaration_of(int64_t number) {
  const Declaration* found = nullptr;
  Rules::with(number, [&](auto rule) { found = &rule.kDeclaration; });
  return found;
}

}  // namespace optext
