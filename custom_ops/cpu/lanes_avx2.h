// Lane operations for AVX2 with F16C.
#pragma once

namespace optext {
namespace {

OPTEXT_INLINE Lane<float> root(Lane<float> x) { return _mm256_sqrt_ps(x); }
OPTEXT_INLINE __m256d root_of_doubles(__m256d x) { return _mm256_sqrt_pd(x); }

OPTEXT_INLINE Lane<int32_t> widen(const int16_t* source) {
  return bit_cast<Lane<int32_t>>(_mm256_cvtepi16_epi32(read_lane<__m128i>(source)));
}
OPTEXT_INLINE Lane<int32_t> widen(const int8_t* source) {
  return bit_cast<Lane<int32_t>>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
OPTEXT_INLINE Lane<int32_t> widen(const uint8_t* source) {
  return bit_cast<Lane<int32_t>>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

// The broadcast is part of the load, so this takes one shuffle in place of a widening and a shift.
OPTEXT_INLINE Lane<float> widen(const Bfloat16* source) {
  const Lane<uint32_t> byte_pairs = (lane_index() * 0x0202u + 0x0100u) << 16 | 0x8080u;
  const __m256i twice = _mm256_broadcastsi128_si256(read_lane<__m128i>(source));
  return bit_cast<Lane<float>>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(byte_pairs)));
}

// Packing works within each 128-bit half, so a permutation restores the order.
template <class T>
OPTEXT_INLINE void narrow(T* target, const Group<int32_t>& pack) {
  const __m256i low = _mm256_packs_epi32(bit_cast<__m256i>(pack[0]), bit_cast<__m256i>(pack[1]));
  const __m256i high = _mm256_packs_epi32(bit_cast<__m256i>(pack[2]), bit_cast<__m256i>(pack[3]));
  if constexpr (sizeof(T) == 2) {
    write_lane(target, _mm256_permute4x64_epi64(low, 0b11011000));
    write_lane(target + 16, _mm256_permute4x64_epi64(high, 0b11011000));
  } else {
    const __m256i bytes =
        std::is_signed_v<T> ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    write_lane(target,
               _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}

OPTEXT_INLINE int32_t max_across(Lane<int32_t> lane) {
  const __m256i all = bit_cast<__m256i>(lane);
  __m128i peak = _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  peak = _mm_max_epi32(peak, _mm_shuffle_epi32(peak, 0b01001110));
  peak = _mm_max_epi32(peak, _mm_shuffle_epi32(peak, 0b10110001));
  return _mm_cvtsi128_si32(peak);
}

// Moving between the 128-bit halves is slow, so only the last round does.
OPTEXT_INLINE Lane<int32_t> max_of_each(const Lane<int32_t>* lanes) {
  auto max_of_neighbours = [](auto a, auto b) OPTEXT_LAMBDA {
    const __m256 even = _mm256_shuffle_ps(bit_cast<__m256>(a), bit_cast<__m256>(b), 0b10001000);
    const __m256 odd = _mm256_shuffle_ps(bit_cast<__m256>(a), bit_cast<__m256>(b), 0b11011101);
    return _mm256_max_epi32(bit_cast<__m256i>(even), bit_cast<__m256i>(odd));
  };
  auto max_of_halves = [&](const Lane<int32_t>* four) OPTEXT_LAMBDA {
    return max_of_neighbours(max_of_neighbours(four[0], four[1]),
                             max_of_neighbours(four[2], four[3]));
  };
  const __m256i first = max_of_halves(lanes), second = max_of_halves(lanes + 4);
  return bit_cast<Lane<int32_t>>(_mm256_max_epi32(_mm256_blend_epi32(first, second, 0xf0),
                                                  _mm256_permute2x128_si256(first, second, 0x21)));
}

OPTEXT_INLINE Lane<int32_t> absolute(Lane<int32_t> x) {
  return bit_cast<Lane<int32_t>>(_mm256_abs_epi32(bit_cast<__m256i>(x)));
}
OPTEXT_INLINE Lane<int32_t> times_sign(Lane<int32_t> x, Lane<int32_t> of) {
  return bit_cast<Lane<int32_t>>(_mm256_sign_epi32(bit_cast<__m256i>(x), bit_cast<__m256i>(of)));
}

OPTEXT_INLINE Lane<float> from_half(Lane<uint16_t> half) {
  return _mm256_cvtph_ps(bit_cast<__m128i>(half));
}
OPTEXT_INLINE Lane<uint16_t> to_half(Lane<float> x) {
  return bit_cast<Lane<uint16_t>>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace optext
