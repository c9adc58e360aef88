// Lamb: Adam's direction, with trust = |w| / |u| for each tensor.
#pragma once

namespace optext {
namespace {

struct Lamb : Adam {
  static constexpr Declaration kDeclaration = {{"moment1", "moment2", "moment2_max"},
                                               {kSigned, kNonnegative, kNonnegative},
                                               2,
                                               kLayerNorms,
                                               m};
  using Elementwise = Adam;  // whose kernels apply it
  enum { kNormLow = kEpsilon + 1, kNormHigh, kTrustLimit };

  // What `update` has returned with this state, so that a second pass needs no gradient.
  template <class L, class S>
  OPTEXT_INLINE static L last_direction(State<L> x, const S& s) {
    return x[m] * preconditioner(x, s);
  }

  OPTEXT_INLINE static double trust(double weight_norm, double update_norm, const double* c) {
    if (weight_norm == 0 || update_norm == 0) return 1;
    return smaller(clamp(weight_norm, c[kNormLow], c[kNormHigh]) / update_norm, c[kTrustLimit]);
  }
};

}  // namespace
}  // namespace optext
