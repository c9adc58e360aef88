// Adam and AdamW.
//
//   m <- b1 m + (1 - b1) g         v <- b2 v + (1 - b2) g^2
//   r  = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
//
// AMSGrad uses the largest v so far.
#pragma once

namespace optext {
namespace {

struct Adam : RuleDefaults {
  enum { m, v, v_max };
  static constexpr Declaration kDeclaration = {
      {"moment1", "moment2", "moment2_max"}, {kSigned, kNonnegative, kNonnegative}, 2, kNothing, m};
  enum { kBeta1, kBeta2, kEpsilon };

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double* c, double t)
        : beta1(c[kBeta1]),
          gain1(1 - c[kBeta1]),
          beta2(c[kBeta2]),
          gain2(1 - c[kBeta2]),
          unbias1(1 / (1 - pow(c[kBeta1], t))),
          unbias2(1 / sqrt(1 - pow(c[kBeta2], t))),
          epsilon(larger(c[kEpsilon], 1e-30)) {}  // so that a zero gradient is not 0 / 0
    Real beta1, gain1, beta2, gain2, unbias1, unbias2, epsilon;
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    advance_first(g, x, s);
    advance_second(g * g, x, s);
    return {x, x[m] * preconditioner(x, s)};
  }

  template <class L, class S>
  OPTEXT_INLINE static void advance_first(L g, State<L>& x, const S& s) {
    x[m] = s.beta1 * x[m] + s.gain1 * g;
  }

  template <class L, class S>
  OPTEXT_INLINE static void advance_second(L g_squared, State<L>& x, const S& s) {
    x[v] = s.beta2 * x[v] + s.gain2 * g_squared;
    if (x.has_optional[v_max]) x[v_max] = larger(x[v], x[v_max]);
  }

  template <class L, class S>
  OPTEXT_INLINE static L preconditioner(State<L>& x, const S& s) {
    return of_root(root(x.has_optional[v_max] ? x[v_max] : x[v]), s);
  }

  // The preconditioner, from the root of v.
  template <class L, class S>
  OPTEXT_INLINE static L of_root(L root_of_v, const S& s) {
    return s.unbias1 / (root_of_v * s.unbias2 + s.epsilon);
  }
};

}  // namespace
}  // namespace optext
