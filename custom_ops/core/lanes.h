// The types that every platform's lanes.h builds on. It defines OPTEXT_INLINE first.
#pragma once

namespace optext {
namespace {

template <class L, int kCount>
struct Lanes {
  OPTEXT_INLINE L& operator[](int k) { return part[k]; }
  OPTEXT_INLINE const L& operator[](int k) const { return part[k]; }
  L part[kCount];
};

struct Half {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

// What an element is loaded as: integers become int32, and the half types float.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, int32_t,
                                std::conditional_t<std::is_class_v<T>, float, T>>;

// This thread's place among those that share some work.
struct Workers {
  int rank, count;
};

}  // namespace
}  // namespace optext
