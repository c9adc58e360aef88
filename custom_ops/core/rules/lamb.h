// Lamb: Adam's direction, with trust = |w| / |u| for each tensor.
#pragma once

namespace optext {
namespace {

struct Lamb : Adam {
  static constexpr Declaration kDeclaration = {
      {"moment1", "moment2", "moment2_max"}, {kSigned, kNonnegative, kNonnegative}, 2, kLayerNorms};
  using Elementwise = Adam;  // whose kernels apply it

  OPTEXT_INLINE static double trust(double weight_norm, double update_norm, const Settings& o) {
    if (weight_norm == 0 || update_norm == 0) return 1;
    return smaller(clamp(weight_norm, o.norm_low, o.norm_high) / update_norm, o.trust_limit);
  }
};

}  // namespace
}  // namespace optext
