// The update rules. Each has a header in rules/, and turns a gradient g into a direction r.
// The passes do what all share:
//
//   u = r + decay w         w <- w - rate trust u         (trust is 1 without layer norms)
//
// A rule has
//   kDeclaration              its buffers, and the sums that it needs
//   Scalars<Real>             what it makes of its constants at step t, in double, rounded once
//   update(g, state, s)       which returns the new state and r
// That takes lanes L: one number on CUDA, and a vector of them on the CPU. The rest of a rule is
// optional, and inherited from RuleDefaults.
//
// Like the other kernel headers, this one is compiled once for each instruction set, after that
// set's lanes.h. The unnamed namespace keeps the linker from merging the copies.
#pragma once

#include "core/declaration.h"

namespace optext {
namespace {

// Each platform has overloads for its lanes.
template <class L>
L root(L x);

// These four pass on a NaN in their first argument.
template <class L>
OPTEXT_INLINE L larger(L a, L b) {
  return b > a ? b : a;
}
template <class L>
OPTEXT_INLINE L smaller(L a, L b) {
  return b < a ? b : a;
}
template <class L>
OPTEXT_INLINE L clamp(L x, L low, L high) {
  return smaller(larger(x, low), high);
}
template <class L>
OPTEXT_INLINE L sign(L x) {
  const L zero{};
  return x > zero ? zero + 1 : x < zero ? zero - 1 : x;
}

// The buffers of one lane, in the order of the declaration.
template <class L>
struct State {
  OPTEXT_INLINE L& operator[](int buffer) { return values[buffer]; }
  L values[kMostBuffers];
  bool has_optional[kMostBuffers];  // one that is absent starts as 0, and is not stored
};

template <class L>
struct Updated {
  State<L> state;
  L direction;
};

struct RuleDefaults {
  // If set, r includes the rate, which Scalars then takes as a third argument.
  static constexpr bool kAppliesRate = false;
  // Whether bfloat16 and int8 moments get code of their own, which takes long to compile. Without
  // it they run as General; see variants.h.
  static constexpr bool kTunesCompactMoments = true;
};

}  // namespace
}  // namespace optext

#include "core/rules/adam.h"
#include "core/rules/adam_mini.h"
#include "core/rules/factored.h"
#include "core/rules/lamb.h"
#include "core/rules/lion.h"
#include "core/rules/momentum.h"
#include "core/rules/muon.h"
#include "core/rules/rmsprop.h"
#include "core/rules/sgd.h"

namespace optext {
namespace {

template <class... Rule>
struct RuleList {
  // Calls action(Rule{}) for the rule in that place of the list, if there is one.
  template <class Action>
  static void with(int64_t number, Action action) {
    int64_t place = 0;
    ((place++ == number ? action(Rule{}) : void()), ...);
  }
};

// A rule's place here is the `number` of its twin in paddle_opt_ext/rules/.
using Rules = RuleList<Adam, AdamMini, Lamb, Momentum, Muon, Sgd, RmsProp, Factored, Lion>;

}  // namespace
}  // namespace optext
