// RMSProp, as Paddle has it: epsilon is under the root, and the momentum includes the rate.
//
//   v <- rho v + (1 - rho) g^2         a <- rho a + (1 - rho) g
//   m <- mu m + rate g / sqrt(v - a^2 + eps)         r = m
//
// Unless it is centered, a is absent and counts as 0. With mu = 0, m is absent too.
#pragma once

namespace optext {
namespace {

struct RmsProp : RuleDefaults {
  enum { v, m, a };
  enum { kRho, kEpsilon, kMu, kCentered };

  static BuffersInUse buffers_in_use(const Settings& s) {
    const bool centered = s.constants[kCentered] != 0;
    return {{true, s.buffers > 1 + centered, centered}};
  }

  static const char* objection(const Settings& s) {
    const BuffersInUse in_use = buffers_in_use(s);
    if (s.constants[kMu] != 0 && !in_use.has[m]) return "has a momentum, but no buffer for it";
    // Rounding v and a would often leave nothing of v - a^2, and the update would be huge.
    if (in_use.has[a] && s.moments != Moments::kFull) return "needs float32 moments when centered";
    return nullptr;
  }

  static constexpr Declaration kDeclaration = {{"mean_square", "momentum", "mean_grad"},
                                               {kNonnegative, kSigned, kSigned},
                                               1,
                                               kNothing,
                                               kByDirection,
                                               buffers_in_use,
                                               objection};
  static constexpr bool kAppliesRate = true, kTunesCompactMoments = false;

  template <class Real>
  struct Scalars {
    OPTEXT_INLINE Scalars(const double* c, double, double step_size)
        : rho(c[kRho]),
          gain(1 - c[kRho]),
          epsilon(larger(c[kEpsilon], 1e-30)),  // so that a zero gradient is not 0 / 0
          mu(c[kMu]),
          rate(step_size) {}
    Real rho, gain, epsilon, mu, rate;
  };

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    x[v] = s.rho * x[v] + s.gain * (g * g);
    L variance = x[v];
    if (x.has_optional[a]) {
      x[a] = s.rho * x[a] + s.gain * g;
      variance = larger(x[v] - x[a] * x[a], L{});  // rounding can make it negative
    }
    // An absent m is 0 here.
    x[m] = s.mu * x[m] + s.rate * g / root(variance + s.epsilon);
    return {x, x[m]};
  }
};

}  // namespace
}  // namespace optext
