// Adam-mini: Adam with one v for each block, fed by the block's mean of g^2.
#pragma once

namespace optext {
namespace {

struct AdamMini : Adam {
  static constexpr Declaration kDeclaration = {
      {"moment1", "moment2", "moment2_max"}, {kSigned, kForBlocks, kForBlocks}, 2, kBlockMeans, m};

  // Updates a block's buffers. The direction of each of its elements is multiplied by the result.
  template <class Real, class S>
  OPTEXT_INLINE static Real advance_block(Real mean_g_squared, State<Real>& x, const S& s) {
    advance_second(mean_g_squared, x, s);
    return preconditioner(x, s);
  }

  template <class L, class S>
  OPTEXT_INLINE static Updated<L> update(L g, State<L> x, const S& s) {
    advance_first(g, x, s);
    return {x, x[m]};
  }
};

}  // namespace
}  // namespace optext
