// The CPU's lanes: GCC and Clang vectors of OPTEXT_WIDTH elements. Width 4 is portable code that
// serves SSE2 and Arm; 8 is AVX2 with F16C; 16 is AVX-512.
#pragma once

// Forced inlining would make a sanitizer build take many minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define OPTEXT_INLINE inline
#define OPTEXT_LAMBDA
#define OPTEXT_UNROLL
#else
#define OPTEXT_INLINE inline __attribute__((always_inline))
#define OPTEXT_LAMBDA __attribute__((always_inline))
#define OPTEXT_UNROLL _Pragma("GCC unroll 16")
#endif
#define OPTEXT_UNROLL_BY(count)  // only CUDA needs it to have several loads in flight

#include "core/lanes.h"

namespace optext {
namespace {

constexpr int kWidth = OPTEXT_WIDTH;
constexpr int kParts = kGroup / kWidth, kWholeParts = kParts, kTailParts = kParts;
constexpr int kCacheLine = 64;
constexpr bool kNeedsAlignment = false;
constexpr int64_t kRowsAtOnce = 8;  // in a sum of columns: memory serves several streams faster

using Offset = int64_t;  // within an item; as wide as an address, which saves widening it

template <class T>
struct LaneOf {
  typedef T type __attribute__((vector_size(kWidth * sizeof(T))));
};
template <class T>
using Lane = typename LaneOf<T>::type;

template <class T>
using Group = Lanes<Lane<T>, kParts>;

// One thread does a whole item, so it is its own team and warp.
OPTEXT_INLINE Workers team() { return {0, 1}; }
OPTEXT_INLINE Workers warp() { return {0, 1}; }
OPTEXT_INLINE Workers warps() { return {0, 1}; }
OPTEXT_INLINE double team_sum(double value) { return value; }
OPTEXT_INLINE double warp_sum(double value) { return value; }

// The hardware's own prefetching stops at the end of every page. Any address will do.
OPTEXT_INLINE void prefetch(const void* base, int64_t index, int element_bytes) {
  const uintptr_t pack = reinterpret_cast<uintptr_t>(base) + index * element_bytes;
  __builtin_prefetch(reinterpret_cast<void*>(pack));
  if (kGroup * element_bytes > kCacheLine)
    __builtin_prefetch(reinterpret_cast<void*>(pack + kCacheLine));
}

template <class T, class Function>
OPTEXT_INLINE Lane<T> lane_of(Function next) {
  Lane<T> lane{};
  for (int i = 0; i < kWidth; ++i) lane[i] = next();
  return lane;
}

template <class To, class From>
OPTEXT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, class L>
OPTEXT_INLINE Lane<To> convert(L lane) {
  return __builtin_convertvector(lane, Lane<To>);
}

template <class V>
OPTEXT_INLINE V read_lane(const void* source) {
  V lane;
  __builtin_memcpy(&lane, source, sizeof lane);
  return lane;
}

template <class V>
OPTEXT_INLINE void write_lane(void* target, V lane) {
  __builtin_memcpy(target, &lane, sizeof lane);
}

OPTEXT_INLINE Lane<uint32_t> lane_index() {
  static constexpr uint32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_lane<Lane<uint32_t>>(kIndex);
}

template <class Real>
OPTEXT_INLINE double lane_sum(Lane<Real> lane) {
  double sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += lane[i];
  return sum;
}

OPTEXT_INLINE float root(float x) { return __builtin_sqrtf(x); }
OPTEXT_INLINE double root(double x) { return __builtin_sqrt(x); }

}  // namespace
}  // namespace optext

// These define root(), widen(), narrow(), absolute(), the float16 conversions, and
//   times_sign(x, of)    x, negated where `of` is negative; x must be 0 where `of` is
//   max_across(lane)     its largest element
//   max_of_each(lanes)   of kWidth lanes, a lane whose element i is the largest of lanes[i]
#if OPTEXT_WIDTH == 16
#include "cpu/lanes_avx512.h"
#elif OPTEXT_WIDTH == 8
#include "cpu/lanes_avx2.h"
#else
#include "cpu/lanes_baseline.h"
#endif

namespace optext {
namespace {

template <class T>
OPTEXT_INLINE auto read(const T* source) {
  Group<Wide<T>> pack;
  OPTEXT_UNROLL
  for (int k = 0; k < kParts; ++k, source += kWidth) {
    if constexpr (std::is_floating_point_v<T>) {
      pack[k] = read_lane<Lane<T>>(source);
    } else if constexpr (std::is_same_v<T, Half>) {
      pack[k] = from_half(read_lane<Lane<uint16_t>>(source));
    } else {
      pack[k] = widen(source);
    }
  }
  return pack;
}

template <class T, class P>
OPTEXT_INLINE void write(T* target, const P& pack) {
  if constexpr (std::is_integral_v<T>) {
    narrow(target, pack);
  } else {
    OPTEXT_UNROLL
    for (int k = 0; k < kParts; ++k, target += kWidth) {
      if constexpr (std::is_floating_point_v<T>) {
        write_lane(target, pack[k]);
      } else {
        write_lane(target, to_half(pack[k]));
      }
    }
  }
}

template <class T>
OPTEXT_INLINE auto read_some(const T* source, int count) {
  if (count == kGroup) return read(source);
  T padded[kGroup] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return read(padded);
}

template <class T, class P>
OPTEXT_INLINE void write_some(T* target, int count, const P& pack) {
  if (count == kGroup) return write(target, pack);
  T padded[kGroup];
  write(padded, pack);
  std::memcpy(target, padded, count * sizeof(T));
}

// A lane of doubles fills two registers.
OPTEXT_INLINE Lane<double> root(Lane<double> x) {
  typedef double Register __attribute__((vector_size(sizeof(Lane<float>))));
  auto halves = bit_cast<Lanes<Register, 2>>(x);
  return bit_cast<Lane<double>>(
      Lanes<Register, 2>{{root_of_doubles(halves[0]), root_of_doubles(halves[1])}});
}

OPTEXT_INLINE Lane<float> round_to_half(Lane<float> x) { return from_half(to_half(x)); }

OPTEXT_INLINE Lane<int32_t> max_of_parts(const Group<int32_t>& pack) {
  Lane<int32_t> peak = pack[0];
  OPTEXT_UNROLL
  for (int k = 1; k < kParts; ++k) {
    const Lane<int32_t> part = pack[k];  // GCC finds the max instruction only for a copy
    peak = part > peak ? part : peak;
  }
  return peak;
}

OPTEXT_INLINE int32_t group_max(const Group<int32_t>& pack) {
  return max_across(max_of_parts(pack));
}

}  // namespace
}  // namespace optext
