// Lane operations in portable code.
#pragma once

namespace optext {
namespace {

OPTEXT_INLINE Lane<float> root(Lane<float> x) {
#if defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  return Lane<float>{root(x[0]), root(x[1]), root(x[2]), root(x[3])};
#endif
}

template <class Pair>
OPTEXT_INLINE Pair root_of_doubles(Pair x) {
  return Pair{root(x[0]), root(x[1])};
}

template <class T>
OPTEXT_INLINE Lane<int32_t> widen(const T* source) {
  return convert<int32_t>(read_lane<Lane<T>>(source));
}

OPTEXT_INLINE Lane<float> widen(const Bfloat16* source) {
  return bit_cast<Lane<float>>(convert<uint32_t>(read_lane<Lane<uint16_t>>(source)) << 16);
}

template <class T>
OPTEXT_INLINE void narrow(T* target, const Group<int32_t>& pack) {
  OPTEXT_UNROLL
  for (int k = 0; k < kParts; ++k) write_lane(target + k * kWidth, convert<T>(pack[k]));
}

OPTEXT_INLINE int32_t max_across(Lane<int32_t> lane) {
  return std::max({lane[0], lane[1], lane[2], lane[3]});
}

OPTEXT_INLINE Lane<int32_t> max_of_each(const Lane<int32_t>* lanes) {
  auto max_of_neighbours = [](Lane<int32_t> a, Lane<int32_t> b) OPTEXT_LAMBDA {
    const Lane<int32_t> even{a[0], a[2], b[0], b[2]}, odd{a[1], a[3], b[1], b[3]};
    return even > odd ? even : odd;
  };
  return max_of_neighbours(max_of_neighbours(lanes[0], lanes[1]),
                           max_of_neighbours(lanes[2], lanes[3]));
}

OPTEXT_INLINE Lane<int32_t> times_sign(Lane<int32_t> x, Lane<int32_t> of) {
  const Lane<int32_t> sign = of >> 31;
  return (x ^ sign) - sign;
}
OPTEXT_INLINE Lane<int32_t> absolute(Lane<int32_t> x) { return times_sign(x, x); }

// float16 has 13 fewer fraction bits than float32, and an exponent bias smaller by 112. Its
// subnormals count in steps of 2^-24, which is also the spacing of floats just above 0.5.
OPTEXT_INLINE Lane<float> from_half(Lane<uint16_t> half) {
  const Lane<int32_t> bits = convert<int32_t>(half), size = bits & 0x7fff;
  const Lane<int32_t> subnormal = bit_cast<Lane<int32_t>>(convert<float>(size) * 0x1p-24f);
  const Lane<int32_t> normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7f800000;
  const Lane<int32_t> result = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : special;
  return bit_cast<Lane<float>>(result | ((bits > 0x7fff) & INT32_MIN));
}

OPTEXT_INLINE Lane<uint16_t> to_half(Lane<float> x) {
  const Lane<int32_t> bits = bit_cast<Lane<int32_t>>(x), size = bits & 0x7fffffff;
  const Lane<int32_t> subnormal =
      bit_cast<Lane<int32_t>>(bit_cast<Lane<float>>(size) + 0.5f) - 0x3f000000;
  const Lane<int32_t> normal = (size - (112 << 23) + 0x0fff + ((size >> 13) & 1)) >> 13;
  const Lane<int32_t> special = 0x7c00 | ((size > 0x7f800000) & 0x0200);
  const Lane<int32_t> result = size < (113 << 23)   ? subnormal
                               : size < (143 << 23) ? normal
                                                    : special;
  return convert<uint16_t>(result | ((bits >> 16) & 0x8000));
}

}  // namespace
}  // namespace optext
