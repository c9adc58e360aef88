// The noise of stochastic rounding.
#pragma once

namespace optext {
namespace {

OPTEXT_INLINE uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// Rounding noise, uniform in [0, 65536). One scalar hash serves a group of 32 elements, each of
// which flips its own fixed pattern of bits in it. Each element's noise is independent from step to
// step, and that is all that unbiased rounding needs. The weight takes the hash's first 16 bits,
// and each buffer the next.
struct Noise {
  OPTEXT_INLINE static uint64_t hash_of(uint64_t key, uint64_t group) { return mix(key + group); }

  template <class At>
  OPTEXT_INLINE Noise(uint64_t key, At at)
      : hash(hash_of(key, uint64_t(at.index) / kGroup)),
        first(At::kSize < kGroup ? uint64_t(at.index) % kGroup : 0) {}
  // For a pack that is a whole group, whose hash is known.
  OPTEXT_INLINE explicit Noise(uint64_t of_group) : hash(of_group), first(0) {}

  OPTEXT_INLINE Noise for_buffer(int buffer) const {
    Noise noise = *this;
    noise.hash >>= 16 * (1 + buffer);
    return noise;
  }

  OPTEXT_INLINE Bits operator[](int k) const { return shared() ^ flips(k); }

  // These two cost no more than the noise itself, since the patterns are constants.
  OPTEXT_INLINE Bits upper_byte(int k) const { return (shared() >> 8) ^ (flips(k) >> 8); }
  // (whole * 65536 + noise[k]) << shift
  OPTEXT_INLINE Bits after(int32_t whole, int shift, int k) const {
    return (((static_cast<uint32_t>(whole) << 16) + shared()) << shift) ^ (flips(k) << shift);
  }

  OPTEXT_INLINE uint32_t shared() const { return static_cast<uint16_t>(hash); }
  OPTEXT_INLINE Bits flips(int k) const {
    const Bits place = lane_index() + static_cast<uint32_t>(first + k * kWidth);
    return place * 0x9e3779b9u >> 16;
  }

  uint64_t hash;
  uint32_t first;
};

}  // namespace
}  // namespace optext
