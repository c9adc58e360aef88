// Packs: the run of elements that one thread loads, updates and stores at a time.
//
// A platform's lanes.h provides Lane<T> of kWidth elements, read() and write() for
// whole packs, read_some() and write_some() for the rest, and the few operations that C++ has no
// operator for.
#pragma once

namespace optext {
namespace {

using Floats = Lane<float>;
using Ints = Lane<int32_t>;
using Bits = Lane<uint32_t>;

// Where a pack lies in its tensor. Whole packs are full and aligned. The others run the same
// arithmetic on `count` elements, on CUDA even none, padded with zeros.
template <bool kIsWhole>
struct Span {
  static constexpr bool kWhole = kIsWhole;
  static constexpr int kParts = kWhole ? kWholeParts : kTailParts;
  static constexpr int kSize = kParts * kWidth;
  int64_t index;
  int count = kSize;
};
using Whole = Span<true>;
using Tail = Span<false>;

template <class T, class At>
using Pack = Lanes<Lane<T>, At::kParts>;

template <class Function, int... k>
OPTEXT_INLINE auto each_of(Function lane_at, std::integer_sequence<int, k...>) {
  return Lanes<decltype(lane_at(0)), sizeof...(k)>{{lane_at(k)...}};
}

// The pack whose lane k is lane_at(k).
template <class At, class Function>
OPTEXT_INLINE auto each(At, Function lane_at) {
  return each_of(lane_at, std::make_integer_sequence<int, At::kParts>{});
}

template <class T>
OPTEXT_INLINE Lane<T> splat(T value) {
  return value - Lane<T>{};
}

OPTEXT_INLINE Floats magnitude(Floats x) {
  return bit_cast<Floats>(bit_cast<Bits>(x) & 0x7fffffffu);
}

template <class T, class At>
OPTEXT_INLINE auto load(const void* base, At at) {
  const T* source = static_cast<const T*>(base) + at.index;
  if constexpr (At::kWhole) {
    return read(source);
  } else {
    return read_some(source, at.count);
  }
}

template <class To, class T, class At>
OPTEXT_INLINE Pack<To, At> load_as(const void* base, At at) {
  auto pack = load<T>(base, at);
  return each(at, [&](int k) OPTEXT_LAMBDA { return convert<To>(pack[k]); });
}

// Integers must fit T.
template <class T, class At, class P>
OPTEXT_INLINE void store(void* base, At at, const P& pack) {
  T* target = static_cast<T*>(base) + at.index;
  if constexpr (At::kWhole) {
    write(target, pack);
  } else {
    write_some(target, at.count, pack);
  }
}

// A sum of squares that neither overflows nor vanishes. It runs in Real, and if the values turn
// out too large or too small for that, retry() asks for one more round at another scale.
// Zeros take that round too, from cache: their sum does not tell them from tiny values.
template <class Real>
class SquareSum {
 public:
  template <int kParts>
  OPTEXT_INLINE void add(const Lanes<Lane<Real>, kParts>& pack) {
    Lane<Real> squares{};
    OPTEXT_UNROLL
    for (int k = 0; k < kParts; ++k) {
      const Lane<Real> scaled = pack[k] * scale_;
      squares = k ? squares + scaled * scaled : scaled * scaled;
    }
    sum_ += squares;
  }

  OPTEXT_INLINE bool retry() {
    const double sum = lane_sum<Real>(sum_);
    const bool rescale = scale_ == 1 && (sum > 0x1p100 || sum < 0x1p-80);
    if (rescale) scale_ = sum > 1 ? Real(0x1p-80) : Real(0x1p80);
    return rescale;
  }

  OPTEXT_INLINE void restart() { sum_ = Lane<Real>{}; }
  OPTEXT_INLINE double total() const {
    const double inverse = scale_ == 1 ? 1 : scale_ < 1 ? 0x1p160 : 0x1p-160;
    return lane_sum<Real>(sum_) * inverse;
  }

 private:
  Lane<Real> sum_{};
  Real scale_ = 1;
};

}  // namespace
}  // namespace optext
