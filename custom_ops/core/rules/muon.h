// Muon's two passes. The caller orthogonalizes the direction between them.
//
//   stage kNorm:   m <- mu m + (1 - mu) g       direction <- m, or with Nesterov (1 - mu) g + mu m
//   stage kApply:  r = direction
//
// A tensor that is given no direction takes part in the gradients' norms, and is left as it is.
#pragma once

namespace optext {
namespace {

struct Muon : RuleDefaults {
  enum { m };
  static constexpr Declaration kDeclaration = {
      {"moment1", "direction"}, {kSigned}, 1, kOrthogonal, m};
  enum { kMu, kNesterov };

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double* c, double)
        : mu(c[kMu]), gain(1 - c[kMu]), nesterov(c[kNesterov] != 0) {}
    Real mu, gain;
    bool nesterov;
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    x[m] = s.mu * x[m] + s.gain * g;
    return {x, s.nesterov ? s.mu * x[m] + s.gain * g : x[m]};
  }
};

}  // namespace
}  // namespace optext
