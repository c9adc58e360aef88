// Storage formats. They only load and store; the rules never know them.
// paddle_opt_ext/formats/ has the same encodings in Paddle ops.
#pragma once

namespace optext {
namespace {

// bfloat16 is the upper half of a float32. The rounding functions return float32 bits whose upper
// half is the result. A NaN is made canonical first, or adding to it could carry into the sign.
OPTEXT_INLINE Bits bits_of(Floats x) { return x == x ? bit_cast<Bits>(x) : splat(0x7fc00000u); }

OPTEXT_INLINE Bits round_to_even(Bits bits) { return bits + 0x7fffu + ((bits >> 16) & 1u); }

template <class At, class Function>
OPTEXT_INLINE void store_upper_half(void* base, At at, Function bits_at) {
  store<int16_t>(base, at,
                 each(at, [&](int k) OPTEXT_LAMBDA { return bit_cast<Ints>(bits_at(k)) >> 16; }));
}

template <class At>
OPTEXT_INLINE void store_stochastic(void* base, At at, const Pack<float, At>& x, Noise noise) {
  store_upper_half(base, at, [&](int k) OPTEXT_LAMBDA { return bits_of(x[k]) + noise[k]; });
}

template <class At>
OPTEXT_INLINE void store_nearest(void* base, At at, const Pack<float, At>& x) {
  store_upper_half(base, at, [&](int k) OPTEXT_LAMBDA { return round_to_even(bits_of(x[k])); });
}

// A split master is the bfloat16 weight plus a signed Rest, counted in steps of the last bit kept.
template <class Rest, class At>
OPTEXT_INLINE Pack<float, At> load_split(const void* param, const void* master, At at) {
  auto coarse = load<Bfloat16>(param, at);
  auto rest = load<Rest>(master, at);
  return each(at, [&](int k) OPTEXT_LAMBDA {
    const Bits upper = bit_cast<Bits>(coarse[k]);
    const Bits joined = upper + (bit_cast<Bits>(rest[k]) << (16 - 8 * sizeof(Rest)));
    // Only a weight zeroed from outside can borrow from the sign bit; its old rest is void.
    return bit_cast<Floats>(bit_cast<Ints>(joined ^ upper) < 0 ? upper : joined);
  });
}

template <class Rest, class At>
OPTEXT_INLINE void store_split(void* param, void* master, At at, const Pack<float, At>& w,
                               Noise noise) {
  auto bits = each(at, [&](int k) OPTEXT_LAMBDA {
    return sizeof(Rest) == 2 ? bits_of(w[k]) : bits_of(w[k]) + noise.upper_byte(k);
  });
  // Ties round away from zero: to even, the rest would need 65,537 values.
  store_upper_half(param, at, [&](int k) OPTEXT_LAMBDA { return bits[k] + 0x8000u; });
  store<Rest>(master, at, each(at, [&](int k) OPTEXT_LAMBDA {
                return bit_cast<Ints>(bits[k] << 16) >> (32 - 8 * sizeof(Rest));
              }));
}

OPTEXT_INLINE int master_bytes(Weights format) {
  if (format == Weights::kSplit24) return 1;
  if (format == Weights::kSplit32) return 2;
  return format == Weights::kFloat16Master || format == Weights::kBfloat16Master ? 4 : 0;
}

// The parameter is the truth. A float32 master counts only while it still rounds to it.
template <class At>
OPTEXT_INLINE Pack<float, At> load_weight(Weights format, const void* param, const void* master,
                                          At at) {
  switch (format) {
    case Weights::kFloat32:
      return load<float>(param, at);
    case Weights::kFloat16:
      return load<Half>(param, at);
    case Weights::kFloat16Master: {
      auto coarse = load<Half>(param, at), fine = load<float>(master, at);
      return each(at, [&](int k) OPTEXT_LAMBDA {
        return round_to_half(fine[k]) == coarse[k] ? fine[k] : coarse[k];
      });
    }
    case Weights::kBfloat16Master: {
      auto coarse = load<Bfloat16>(param, at), fine = load<float>(master, at);
      return each(at, [&](int k) OPTEXT_LAMBDA {
        const Bits rounded = round_to_even(bits_of(fine[k])) & 0xffff0000u;
        return bit_cast<Floats>(rounded) == coarse[k] ? fine[k] : coarse[k];
      });
    }
    case Weights::kSplit32:
      return load_split<int16_t>(param, master, at);
    case Weights::kSplit24:
      return load_split<int8_t>(param, master, at);
    default:
      return load<Bfloat16>(param, at);
  }
}

template <class At>
OPTEXT_INLINE void store_weight(Weights format, void* param, void* master, At at,
                                const Pack<float, At>& w, Noise noise) {
  if (format == Weights::kFloat16Master || format == Weights::kBfloat16Master) {
    store<float>(master, at, w);
  }
  switch (format) {
    case Weights::kFloat32:
      return store<float>(param, at, w);
    case Weights::kFloat16:
    case Weights::kFloat16Master:
      return store<Half>(param, at, w);
    case Weights::kSplit32:
      return store_split<int16_t>(param, master, at, w, noise);
    case Weights::kSplit24:
      return store_split<int8_t>(param, master, at, w, noise);
    case Weights::kStochastic:
      return store_stochastic(param, at, w, noise);
    default:
      return store_nearest(param, at, w);
  }
}

template <bool kSecond, class At>
OPTEXT_INLINE Pack<float, At> load_moment(Moments format, const void* data, const void* headers,
                                          At at) {
  if (format == Moments::kFull) return load<float>(data, at);
  if (format == Moments::kBfloat16) return load<Bfloat16>(data, at);
  return load_int8<kSecond>(data, headers, at);
}

template <bool kSecond, class At>
OPTEXT_INLINE void store_moment(Moments format, void* data, void* headers, At at,
                                const Pack<float, At>& x, Noise noise) {
  if (format == Moments::kFull) return store<float>(data, at, x);
  // Rounded to nearest, a second moment could not decay by 0.1% a step.
  if (format == Moments::kBfloat16) return store_stochastic(data, at, x, noise);
  store_int8<kSecond>(data, headers, at, x, noise);
}

template <class Real, class At>
OPTEXT_INLINE Pack<Real, At> load_gradient(Dtype dtype, const void* grad, At at) {
  if (dtype == Dtype::kFloat32) return load_as<Real, float>(grad, at);
  if (dtype == Dtype::kBfloat16) return load_as<Real, Bfloat16>(grad, at);
  if (dtype == Dtype::kFloat16) return load_as<Real, Half>(grad, at);
  return load_as<Real, double>(grad, at);
}

}  // namespace
}  // namespace optext
