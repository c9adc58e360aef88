// The equations. A lane L is one number on CUDA and a vector of them on the CPU.
//
//   m <- b1 m + (1 - b1) g         v <- b2 v + (1 - b2) g^2
//   r  = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
//   u  = r + decay w               w <- w - rate trust u
//
// AdamW has trust = 1. Adam-mini also does, and has one v for each block, fed by the block's mean
// of g^2. Lamb has trust = |w| / |u|.
//
// Like the other kernel headers, this one is compiled once for each instruction set, after that
// set's lanes.h. The unnamed namespace keeps the linker from merging the copies.
#pragma once

namespace optext {
namespace {

// One tensor's constants for one step, worked out in double and rounded once.
template <class Real>
struct Scalars {
  Real grad_scale;  // loss scale, clipping by norm and sign in one
  Real grad_low, grad_high, l1, l2;
  Real beta1, gain1, beta2, gain2;  // gain = 1 - beta
  Real unbias1, unbias2;            // 1 / (1 - b1^t) and 1 / sqrt(1 - b2^t)
  Real epsilon, decay, caution_scale, step_size;
  uint64_t noise_key;
};

template <class L, class Real>
OPTEXT_INLINE L next_moment1(L m, L g, const Scalars<Real>& s) {
  return s.beta1 * m + s.gain1 * g;
}

template <class L, class Real>
OPTEXT_INLINE L next_moment2(L v, L g_squared, const Scalars<Real>& s) {
  return s.beta2 * v + s.gain2 * g_squared;
}

// r = m * preconditioner(v)
template <class L, class Real>
OPTEXT_INLINE L preconditioner(L v, const Scalars<Real>& s) {
  return s.unbias1 / (root(v) * s.unbias2 + s.epsilon);
}

template <class L, class Real>
OPTEXT_INLINE L direction(L r, L w, const Scalars<Real>& s) {
  return r + s.decay * w;
}

template <class L, class Real>
OPTEXT_INLINE L next_weight(L w, L u, const Scalars<Real>& s) {
  return w - s.step_size * u;
}

// Caution: x where m g > 0, else 0. The product itself could underflow.
template <class L>
OPTEXT_INLINE L where_agreeing(L m, L g, L x) {
  const L zero{};
  return (g > zero ? m : g < zero ? -m : zero) > zero ? x : zero;
}

OPTEXT_INLINE double caution_scale(double agreeing, int64_t size) {
  return 1 / larger(size ? agreeing / size : 1.0, 1e-3);
}

OPTEXT_INLINE double trust_ratio(double weight_norm, double update_norm, const Settings& s) {
  if (weight_norm == 0 || update_norm == 0) return 1;
  return smaller(clamp(weight_norm, s.norm_low, s.norm_high) / update_norm, s.trust_limit);
}

template <class L, class Real>
OPTEXT_INLINE L regularized(L g, L w, const Scalars<Real>& s) {
  const L zero{};
  return g + s.l2 * w + (w > zero ? zero + s.l1 : w < zero ? zero - s.l1 : zero);
}

}  // namespace
}  // namespace optext
