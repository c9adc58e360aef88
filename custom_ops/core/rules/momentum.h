// Momentum, as Paddle has it.
//
//   v <- mu v + g          r = v, or with Nesterov's look-ahead g + mu v
#pragma once

namespace optext {
namespace {

struct Momentum : RuleDefaults {
  enum { v };
  static constexpr Declaration kDeclaration = {{"velocity"}, {kSigned}, 1, kNothing, v};
  enum { kMu, kNesterov };

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double* constants, double)
        : mu(constants[kMu]), nesterov(constants[kNesterov] != 0) {}
    Real mu;
    bool nesterov;
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    x[v] = s.mu * x[v] + g;
    return {x, s.nesterov ? g + s.mu * x[v] : x[v]};
  }
};

}  // namespace
}  // namespace optext
