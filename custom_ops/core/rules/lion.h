// Lion (Chen et al., 2023).
//
//   r = sign(b1 m + (1 - b1) g)          and then          m <- b2 m + (1 - b2) g
#pragma once

namespace optext {
namespace {

struct Lion : RuleDefaults {
  enum { m };
  static constexpr Declaration kDeclaration = {{"moment1"}, {kSigned}, 1, kNothing, kByDirection};
  enum { kBeta1, kBeta2 };

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double* c, double)
        : beta1(c[kBeta1]), gain1(1 - c[kBeta1]), beta2(c[kBeta2]), gain2(1 - c[kBeta2]) {}
    Real beta1, gain1, beta2, gain2;
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    const L direction = sign(s.beta1 * x[m] + s.gain1 * g);
    x[m] = s.beta2 * x[m] + s.gain2 * g;
    return {x, direction};
  }
};

}  // namespace
}  // namespace optext
