// The 8-bit code of the moments. paddle_opt_ext/formats/int8.py has it in Paddle ops.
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

// Negating reverses the patterns' order, and leaves zeros last.
template <class L>
OPTEXT_INLINE L reversed(L pattern) {
  using Unsigned = std::conditional_t<std::is_same_v<L, Ints>, Bits, uint32_t>;
  return bit_cast<L>(0x80000000u - bit_cast<Unsigned>(pattern));
}

template <class At>
OPTEXT_INLINE Pack<int32_t, At> reversed_patterns(At at, const Pack<float, At>& x) {
  auto bits = patterns(at, x);
  return each(at, [&](int k) OPTEXT_LAMBDA { return reversed(bits[k]); });
}

// What a group is rounded on. I is int32_t, or on the CPU a lane that has a group in each place.
template <class I>
struct Grid {
  I header, base, shift;
  I limit{};  // only storing needs it
};

// The largest pattern to keep. It lies on the grid, so no finite value rounds up to infinity.
template <class I>
OPTEXT_INLINE I ceiling(I peak) {
  return peak < 0x7f800000 ? I{} + 0x7f700000 : I{} + 0x7fc00000;
}

// Adds noise to the pattern's last `shift` bits, drops them, and counts from `base`.
OPTEXT_INLINE Ints round_off(Ints pattern, int shift, int32_t base, Noise noise, int k) {
  return bit_cast<Ints>(bit_cast<Bits>(pattern) + noise.after(-base, shift - 16, k)) >> shift;
}

template <class L>
OPTEXT_INLINE Floats shifted_back(L index, int shift) {
  return bit_cast<Floats>(bit_cast<Bits>(index) << shift);
}

// A second moment has 255 codes up to `top`, on the finest grid that spans its group, and 0 for
// zero. What is too small for the coarsest takes code 1: zero would make a huge update.
// This takes the group's largest pattern, and its least that is not zero.
template <class I>
OPTEXT_INLINE Grid<I> second_grid_for(I largest, I least) {
  const I limit = ceiling(largest), peak = smaller(largest, limit);
  I shift = I{} + kFinestShift;
  OPTEXT_UNROLL
  for (int s = kFinestShift; s < kCoarsestShift; ++s) {
    shift = (peak >> s) - (least >> s) > 253 ? shift + 1 : shift;
  }
  const I top = larger((peak >> shift) + 1, I{} + 255);
  return {(shift - kFinestShift) << 14 | top, top - 255, shift, limit};
}

template <class I>
OPTEXT_INLINE Grid<I> second_grid_in(I header) {
  return {header, (header & 0x3fff) - 255, kFinestShift + (header >> 14)};
}

template <class At>
OPTEXT_INLINE Pack<float, At> load_second_codes(const void* data, At at,
                                                const Grid<int32_t>& grid) {
  auto code = load<uint8_t>(data, at);
  return each(at, [&](int k) OPTEXT_LAMBDA {
    return code[k] == 0 ? Floats{} : shifted_back(code[k] + grid.base, grid.shift);
  });
}

template <class At>
OPTEXT_INLINE void store_second_codes(void* data, At at, const Pack<float, At>& v,
                                      const Grid<int32_t>& grid, Noise noise) {
  auto bits = patterns(at, v);
  store<uint8_t>(data, at, each(at, [&](int k) OPTEXT_LAMBDA {
                   const Ints kept = smaller(bits[k], splat(grid.limit));
                   // The pattern is shifted, so that the noise need not be.
                   const Ints code = round_off(kept >> (grid.shift - 16), 16, grid.base, noise, k);
                   return larger(code, smaller(kept, splat(1)));
                 }));
}

// A first moment has a sign, 15 binades of 8 codes below its group's power of two, and under their
// `bottom` 8 even steps to zero. Those are kept as (m + bottom) / 2, which fills one more binade.
template <class I>
OPTEXT_INLINE Grid<I> first_grid_below(I power) {
  const I exponent = larger(power, I{} + 20);  // from there on, every step is a normal number
  return {exponent << 7, 8 * (exponent - 16), I{} + kCoarsestShift};
}

// This takes the group's largest pattern.
template <class I>
OPTEXT_INLINE Grid<I> first_grid_for(I largest) {
  const I limit = ceiling(largest), peak = smaller(largest, limit);
  Grid<I> grid = first_grid_below(((peak + (1 << kCoarsestShift) - 1) >> 23) + 1);
  grid.limit = limit;
  return grid;
}

template <class I>
OPTEXT_INLINE Grid<I> first_grid_in(I header) {
  return first_grid_below(header >> 7);
}

template <class At>
OPTEXT_INLINE Pack<float, At> load_first_codes(const void* data, At at, const Grid<int32_t>& grid) {
  const Floats half_bottom = shifted_back(splat(grid.base), kCoarsestShift);
  const Floats bottom = half_bottom + half_bottom;
  auto code = load<int8_t>(data, at);
  return each(at, [&](int k) OPTEXT_LAMBDA {
    const Floats kept = shifted_back(absolute(code[k]) + grid.base, kCoarsestShift);
    const Floats size = smaller(kept, kept + (kept - bottom));
    return bit_cast<Floats>(bit_cast<Ints>(size) | (code[k] & INT32_MIN));
  });
}

template <class At>
OPTEXT_INLINE void store_first_codes(void* data, At at, const Pack<float, At>& m,
                                     const Grid<int32_t>& grid, Noise noise) {
  const Floats half_bottom = shifted_back(splat(grid.base), kCoarsestShift);
  auto bits = patterns(at, m);
  store<int8_t>(data, at, each(at, [&](int k) OPTEXT_LAMBDA {
                  const Floats folded = bit_cast<Floats>(bits[k]) * 0.5f + half_bottom;
                  const Ints kept =
                      smaller(larger(bits[k], bit_cast<Ints>(folded)), splat(grid.limit));
                  const Ints code = round_off(kept, kCoarsestShift, grid.base, noise, k);
                  return times_sign(code, bit_cast<Ints>(m[k]));
                }));
}

// One pack, with its group's header.
template <bool kSecond, class At>
OPTEXT_INLINE Pack<float, At> load_int8(const void* data, const void* headers, At at) {
  const int32_t header = load_header(headers, at);
  if (kSecond) return load_second_codes(data, at, second_grid_in(header));
  return load_first_codes(data, at, first_grid_in(header));
}

template <bool kSecond, class At>
OPTEXT_INLINE void store_int8(void* data, void* headers, At at, const Pack<float, At>& x,
                              Noise noise) {
  const int32_t largest = group_max(patterns(at, x));
  if constexpr (kSecond) {
    const auto grid = second_grid_for(largest, reversed(group_max(reversed_patterns(at, x))));
    store_header(headers, at, grid.header);
    store_second_codes(data, at, x, grid, noise);
  } else {
    const auto grid = first_grid_for(largest);
    store_header(headers, at, grid.header);
    store_first_codes(data, at, x, grid, noise);
  }
}

}  // namespace
}  // namespace optext
