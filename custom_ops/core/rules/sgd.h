// Plain gradient descent: r = g.
#pragma once

namespace optext {
namespace {

struct Sgd : RuleDefaults {
  static constexpr Declaration kDeclaration = {{}, {}, 0, kNothing, kNoCaution};
  static constexpr bool kTunesCompactMoments = false;

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double*, double) {}
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S&) {
    return {x, g};
  }
};

}  // namespace
}  // namespace optext
