// The 8-bit code of the moments. paddle_opt_ext/backends/int8.py has it in Paddle ops.
//
// A code is a float32's own bit pattern, without its last `shift` bits and counted from a base that
// the 16-bit header of each group gives. So all groups round on one grid, and a value that does not
// change is not rounded again when its group's peak moves.
#pragma once

namespace optext {
namespace {

constexpr int kFinestShift = 17, kCoarsestShift = 20;

template <class At>
OPTEXT_INLINE int32_t load_header(const void* headers, At at) {
  if (!At::kWhole && at.count == 0) return 0;
  return static_cast<const uint16_t*>(headers)[uint64_t(at.index) / kGroup];
}

template <class At>
OPTEXT_INLINE void store_header(void* headers, At at, int32_t header) {
  if (At::kSize == kGroup || uint64_t(at.index) % kGroup == 0) {
    static_cast<uint16_t*>(headers)[uint64_t(at.index) / kGroup] = static_cast<uint16_t>(header);
  }
}

// Compared as integers, magnitudes keep their order, and a NaN is the largest, so it is not lost.
template <class At>
OPTEXT_INLINE Pack<int32_t, At> patterns(At at, const Pack<float, At>& x) {
  return each(at, [&](int k) OPTEXT_LAMBDA { return bit_cast<Ints>(magnitude(x[k])); });
}

// The largest pattern to keep. It lies on the grid, so no finite value rounds up to infinity.
OPTEXT_INLINE int32_t ceiling(int32_t peak) { return peak < 0x7f800000 ? 0x7f700000 : 0x7fc00000; }

OPTEXT_INLINE Ints round_off(Ints pattern, int shift, Bits noise) {
  return ((pattern >> (shift - 16)) + bit_cast<Ints>(noise)) >> 16;
}

template <class L>
OPTEXT_INLINE Floats shifted_back(L index, int shift) {
  return bit_cast<Floats>(bit_cast<Bits>(index) << shift);
}

// A second moment has 255 codes up to `top`, on the finest grid that spans its group, and 0 for
// zero. What is too small for the coarsest takes code 1: zero would make a huge update.
template <class At>
OPTEXT_INLINE Pack<float, At> load_second(const void* data, const void* headers, At at) {
  const int32_t header = load_header(headers, at), base = (header & 0x3fff) - 255;
  const int shift = kFinestShift + (header >> 14);
  auto code = load<uint8_t>(data, at);
  return each(at, [&](int k) OPTEXT_LAMBDA {
    return code[k] == 0 ? Floats{} : shifted_back(code[k] + base, shift);
  });
}

template <class At>
OPTEXT_INLINE void store_second(void* data, void* headers, At at, const Pack<float, At>& v,
                                Noise noise) {
  auto bits = patterns(at, v);
  const int32_t largest = group_max(bits), limit = ceiling(largest), peak = smaller(largest, limit);
  // Negating reverses the order, and leaves zeros last.
  const uint32_t least =
      0x80000000u - group_max(each(at, [&](int k) OPTEXT_LAMBDA { return -bits[k] & INT32_MAX; }));
  int shift = kFinestShift;
  OPTEXT_UNROLL
  for (int s = kFinestShift; s < kCoarsestShift; ++s) shift += (peak >> s) - int(least >> s) > 253;
  const int32_t top = larger((peak >> shift) + 1, 255);
  store_header(headers, at, (shift - kFinestShift) << 14 | top);
  store<uint8_t>(data, at, each(at, [&](int k) OPTEXT_LAMBDA {
                   const Ints index = round_off(smaller(bits[k], splat(limit)), shift, noise[k]);
                   return larger(index - (top - 255), smaller(bits[k], splat(1)));
                 }));
}

// A first moment has a sign, 15 binades of 8 codes below its group's power of two, and under their
// `bottom` 8 even steps to zero. Those are kept as (m + bottom) / 2, which fills one more binade.
struct Binades {
  // From exponent 20 on, every step is a normal number.
  OPTEXT_INLINE explicit Binades(int32_t of_power)
      : exponent(larger(of_power, 20)),
        base(8 * (exponent - 16)),
        bottom(bit_cast<float>((exponent - 15) << 23)) {}
  int32_t exponent, base;
  float bottom;
};

template <class At>
OPTEXT_INLINE Pack<float, At> load_first(const void* data, const void* headers, At at) {
  const Binades range(load_header(headers, at) >> 7);
  auto code = load<int8_t>(data, at);
  return each(at, [&](int k) OPTEXT_LAMBDA {
    const Floats kept =
        shifted_back((code[k] < 0 ? -code[k] : code[k]) + range.base, kCoarsestShift);
    const Floats size = smaller(kept, kept + (kept - range.bottom));
    return bit_cast<Floats>(bit_cast<Ints>(size) | (code[k] & INT32_MIN));
  });
}

template <class At>
OPTEXT_INLINE void store_first(void* data, void* headers, At at, const Pack<float, At>& m,
                               Noise noise) {
  auto bits = patterns(at, m);
  const int32_t largest = group_max(bits), limit = ceiling(largest);
  const Binades range(((smaller(largest, limit) + (1 << kCoarsestShift) - 1) >> 23) + 1);
  store_header(headers, at, range.exponent << 7);
  store<int8_t>(data, at, each(at, [&](int k) OPTEXT_LAMBDA {
                  const Floats folded = bit_cast<Floats>(bits[k]) * 0.5f + range.bottom * 0.5f;
                  const Ints kept = smaller(larger(bits[k], bit_cast<Ints>(folded)), splat(limit));
                  const Ints code = round_off(kept, kCoarsestShift, noise[k]) - range.base;
                  const Ints sign = bit_cast<Ints>(m[k]) >> 31;
                  return (code ^ sign) - sign;
                }));
}

}  // namespace
}  // namespace optext
