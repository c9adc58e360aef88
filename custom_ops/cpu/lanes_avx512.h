// Lane operations for AVX-512F. The zero-masked forms, with every lane on, compile to the plain
// instructions and avoid GCC 12's false warnings about the unmasked ones.
#pragma once

namespace optext {
namespace {

constexpr __mmask16 kAll = 0xffff;

OPTEXT_INLINE Lane<float> root(Lane<float> x) { return _mm512_maskz_sqrt_ps(kAll, x); }
OPTEXT_INLINE __m512d root_of_doubles(__m512d x) { return _mm512_maskz_sqrt_pd(0xff, x); }

OPTEXT_INLINE Lane<int32_t> widen(const int16_t* source) {
  return bit_cast<Lane<int32_t>>(_mm512_maskz_cvtepi16_epi32(kAll, read_lane<__m256i>(source)));
}
OPTEXT_INLINE Lane<int32_t> widen(const int8_t* source) {
  return bit_cast<Lane<int32_t>>(_mm512_maskz_cvtepi8_epi32(kAll, read_lane<__m128i>(source)));
}
OPTEXT_INLINE Lane<int32_t> widen(const uint8_t* source) {
  return bit_cast<Lane<int32_t>>(_mm512_maskz_cvtepu8_epi32(kAll, read_lane<__m128i>(source)));
}
OPTEXT_INLINE Lane<float> widen(const Bfloat16* source) {
  const __m512i wide = _mm512_maskz_cvtepu16_epi32(kAll, read_lane<__m256i>(source));
  return bit_cast<Lane<float>>(bit_cast<Lane<uint32_t>>(wide) << 16);
}

template <class T>
OPTEXT_INLINE void narrow(T* target, const Group<int32_t>& pack) {
  write_lane(target, convert<T>(pack[0]));
  write_lane(target + kWidth, convert<T>(pack[1]));
}

OPTEXT_INLINE int32_t max_across(Lane<int32_t> lane) {
  __m512i peak = bit_cast<__m512i>(lane);
  auto with = [&](__m512i other)
                  OPTEXT_LAMBDA { peak = _mm512_maskz_max_epi32(kAll, peak, other); };
  with(_mm512_maskz_shuffle_i32x4(kAll, peak, peak, 0b01001110));
  with(_mm512_maskz_shuffle_i32x4(kAll, peak, peak, 0b10110001));
  with(_mm512_maskz_shuffle_epi32(kAll, peak, _MM_PERM_BADC));
  with(_mm512_maskz_shuffle_epi32(kAll, peak, _MM_PERM_CDAB));
  return bit_cast<Lane<int32_t>>(peak)[0];
}

// Each round keeps the larger of two neighbours, and so joins two lanes into one.
template <int kCount = kWidth>
OPTEXT_INLINE Lane<int32_t> max_of_each(const Lane<int32_t>* lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const __m512i first = bit_cast<__m512i>(max_of_each<kHalf>(lanes));
    const __m512i second = bit_cast<__m512i>(max_of_each<kHalf>(lanes + kHalf));
    auto pick = [&](Lane<uint32_t> places) OPTEXT_LAMBDA {
      return _mm512_permutex2var_epi32(first, bit_cast<__m512i>(places), second);
    };
    const Lane<uint32_t> even = 2 * lane_index();
    return bit_cast<Lane<int32_t>>(_mm512_maskz_max_epi32(kAll, pick(even), pick(even + 1)));
  }
}

OPTEXT_INLINE Lane<int32_t> absolute(Lane<int32_t> x) {
  return bit_cast<Lane<int32_t>>(_mm512_maskz_abs_epi32(kAll, bit_cast<__m512i>(x)));
}
OPTEXT_INLINE Lane<int32_t> times_sign(Lane<int32_t> x, Lane<int32_t> of) {
  return of < 0 ? -x : x;
}

OPTEXT_INLINE Lane<float> from_half(Lane<uint16_t> half) {
  return _mm512_maskz_cvtph_ps(kAll, bit_cast<__m256i>(half));
}
OPTEXT_INLINE Lane<uint16_t> to_half(Lane<float> x) {
  return bit_cast<Lane<uint16_t>>(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace optext
