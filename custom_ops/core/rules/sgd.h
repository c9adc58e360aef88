// Plain gradient descent: r = g.
#pragma once

namespace optext {
namespace {

struct Sgd : RuleDefaults {
  static constexpr Declaration kDeclaration = {{}, {}, 0, kNothing, kNoMomentum};
  static constexpr bool kTunesCompactMoments = false;

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double*, double) {}
  };

  template <class L, class S>
  OPTEXT_INLINE static void advance(L, State<L>&, const S&) {}

  template <class L, class S>
  OPTEXT_INLINE static L direction(L g, State<L>&, const S&) {
    return g;
  }
};

}  // namespace
}  // namespace optext
