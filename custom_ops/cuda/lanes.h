// CUDA's lanes: a lane is one number. A whole pack is the eight that a thread moves in wide loads.
// In a tail or a misaligned view, each thread takes one element.
#pragma once

#define OPTEXT_INLINE __device__ __forceinline__
#define OPTEXT_LAMBDA
#ifdef __CUDACC__
#define OPTEXT_PRAGMA(text) _Pragma(#text)
#define OPTEXT_UNROLL OPTEXT_PRAGMA(unroll)
#define OPTEXT_UNROLL_BY(count) OPTEXT_PRAGMA(unroll count)
#else
#define OPTEXT_UNROLL
#define OPTEXT_UNROLL_BY(count)
#endif

#include "core/lanes.h"

namespace optext {
namespace {

constexpr int kWidth = 1, kWholeParts = 8, kTailParts = 1;
constexpr bool kNeedsAlignment = true;
constexpr int64_t kRowsAtOnce = INT32_MAX;  // a sum of columns stays in registers to its end
constexpr int kThreads = 256;
constexpr int kWarp = 32;
static_assert(kPanel == kThreads / kWarp * kStrip);

using Offset = int;  // within an item

template <class T>
using Lane = T;

// A block is the team that does one item.
OPTEXT_INLINE Workers team() { return {static_cast<int>(threadIdx.x), kThreads}; }
OPTEXT_INLINE Workers warp() { return {team().rank % kWarp, kWarp}; }
OPTEXT_INLINE Workers warps() { return {team().rank / kWarp, kThreads / kWarp}; }

OPTEXT_INLINE double warp_sum(double value) {
  OPTEXT_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  return value;
}

// Every thread of the block must call this. The order of the additions is fixed.
OPTEXT_INLINE double team_sum(double value) {
  __shared__ double of_warp[kThreads / kWarp];
  value = warp_sum(value);
  if (warp().rank == 0) of_warp[warps().rank] = value;
  __syncthreads();
  double total = 0;
  OPTEXT_UNROLL
  for (int i = 0; i < kThreads / kWarp; ++i) total += of_warp[i];
  __syncthreads();  // before the next call overwrites them
  return total;
}

// Over the neighbouring threads that hold one group.
template <int kParts>
OPTEXT_INLINE int32_t group_max(const Lanes<int32_t, kParts>& pack) {
  constexpr int kHolders = kGroup / kParts;
  const unsigned holders = ~0u >> (kWarp - kHolders) << (warp().rank / kHolders * kHolders);
  int32_t peak = pack[0];
  OPTEXT_UNROLL
  for (int k = 1; k < kParts; ++k) peak = pack[k] > peak ? pack[k] : peak;
  OPTEXT_UNROLL
  for (int distance = kHolders / 2; distance > 0; distance /= 2) {
    const int32_t other = __shfl_xor_sync(holders, peak, distance);
    peak = other > peak ? other : peak;
  }
  return peak;
}

OPTEXT_INLINE void prefetch(const void*, int64_t, int) {}

template <class To, class From>
OPTEXT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, class From>
OPTEXT_INLINE To convert(From x) {
  return static_cast<To>(x);
}

OPTEXT_INLINE uint32_t lane_index() { return 0; }

template <class T, class Function>
OPTEXT_INLINE T lane_of(Function next) {
  return next();
}

template <class Real>
OPTEXT_INLINE double lane_sum(Real x) {
  return x;
}

OPTEXT_INLINE float root(float x) { return sqrtf(x); }
OPTEXT_INLINE double root(double x) { return sqrt(x); }

OPTEXT_INLINE int32_t absolute(int32_t x) { return x < 0 ? -x : x; }
OPTEXT_INLINE int32_t times_sign(int32_t x, int32_t of) { return of < 0 ? -x : x; }

OPTEXT_INLINE float from_half(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
OPTEXT_INLINE uint16_t to_half(float x) { return __half_as_ushort(__float2half_rn(x)); }
OPTEXT_INLINE float round_to_half(float x) { return from_half(to_half(x)); }

// Types of one or two bytes travel in 32-bit words, or nvcc would move only four at a time.
template <class T>
constexpr int kInWord = sizeof(T) < 4 ? 4 / sizeof(T) : 1;

template <class T>
struct Words {
  std::conditional_t<(sizeof(T) < 4), uint32_t, T> word[kWholeParts / kInWord<T>];
};

// The same bytes, as the loads and stores move them.
template <class T>
struct Accesses {
  using Access = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  static constexpr int kCount = sizeof(Words<T>) / sizeof(Access);
  Access access[kCount];
};

// Written out, because nvcc splits some plain wide stores into words. The simulator has its own.
#ifdef __CUDACC__
OPTEXT_INLINE uint4 load_wide(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(__cvta_generic_to_global(source))
               : "memory");
  return v;
}
OPTEXT_INLINE uint2 load_wide(const uint2* source) {
  uint2 v;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(__cvta_generic_to_global(source))
               : "memory");
  return v;
}
OPTEXT_INLINE void store_wide(uint4* target, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(target)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}
OPTEXT_INLINE void store_wide(uint2* target, uint2 v) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(target)), "r"(v.x),
               "r"(v.y)
               : "memory");
}
#endif

// `bits` starts with the element's.
template <class T>
OPTEXT_INLINE Wide<T> widen(uint32_t bits) {
  if constexpr (std::is_same_v<T, Half>) {
    return from_half(bits);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return bit_cast<float>(bits << 16);
  } else {
    return static_cast<T>(bits);
  }
}

template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;

template <class T>
OPTEXT_INLINE Unsigned<T> narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else {
    return static_cast<Unsigned<T>>(value);
  }
}

template <class T>
OPTEXT_INLINE auto read(const T* source) {
  Accesses<T> raw;
  OPTEXT_UNROLL
  for (int i = 0; i < raw.kCount; ++i) {
    raw.access[i] = load_wide(reinterpret_cast<const typename Accesses<T>::Access*>(source) + i);
  }
  const auto stored = bit_cast<Words<T>>(raw);
  Lanes<Wide<T>, kWholeParts> pack;
  OPTEXT_UNROLL
  for (int k = 0; k < kWholeParts; ++k) {
    if constexpr (sizeof(T) < 4) {
      pack[k] = widen<T>(stored.word[k / kInWord<T>] >> (k % kInWord<T> * 8 * sizeof(T)));
    } else {
      pack[k] = stored.word[k];
    }
  }
  return pack;
}

template <class T>
OPTEXT_INLINE void write(T* target, const Lanes<Wide<T>, kWholeParts>& pack) {
  Words<T> stored{};
  OPTEXT_UNROLL
  for (int k = 0; k < kWholeParts; ++k) {
    if constexpr (sizeof(T) < 4) {
      stored.word[k / kInWord<T>] |= uint32_t{narrow<T>(pack[k])}
                                     << (k % kInWord<T> * 8 * sizeof(T));
    } else {
      stored.word[k] = pack[k];
    }
  }
  const auto raw = bit_cast<Accesses<T>>(stored);
  OPTEXT_UNROLL
  for (int i = 0; i < raw.kCount; ++i) {
    store_wide(reinterpret_cast<typename Accesses<T>::Access*>(target) + i, raw.access[i]);
  }
}

template <class T>
OPTEXT_INLINE Lanes<Wide<T>, 1> read_some(const T* source, int count) {
  if constexpr (sizeof(T) < 4) {
    return {{widen<T>(count ? *reinterpret_cast<const Unsigned<T>*>(source) : 0)}};
  } else {
    return {{count ? *source : 0}};
  }
}

template <class T>
OPTEXT_INLINE void write_some(T* target, int count, const Lanes<Wide<T>, 1>& pack) {
  if constexpr (sizeof(T) < 4) {
    if (count) *reinterpret_cast<Unsigned<T>*>(target) = narrow<T>(pack[0]);
  } else {
    if (count) *target = pack[0];
  }
}

}  // namespace
}  // namespace optext
