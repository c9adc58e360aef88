// A pass is written once, with branches on its tensors' Kind. A variant sets some of the Kind's
// fields to constants, so that those branches fold away. Each platform lists the variants that it
// compiles; whatever none of them serves runs as General.
#pragma once

namespace optext {
namespace {

struct General {
  OPTEXT_INLINE static Kind narrow(Kind kind) { return kind; }
};

constexpr auto kAnyGrad = Dtype{-1};
constexpr auto kAnyWeights = Weights{-1};
constexpr auto kAnyMoments = Moments{-1};

// No variant has the rare options. An L2 term is not one of them, except where it would bring the
// weights into a pass over the gradient.
template <Reads kReads, Dtype kGrad, Weights kWeights = kAnyWeights, Moments kMoments = kAnyMoments>
struct Variant {
  static bool serves(const Kind& kind) {
    return (kGrad == kAnyGrad || kGrad == kind.grad) &&
           (kWeights == kAnyWeights || kWeights == kind.weights) &&
           (kMoments == kAnyMoments || kMoments == kind.moments) &&
           (kReads == kRawGradient || !kind.has_rare_option()) && (kReads != kGradient || !kind.l2);
  }

  OPTEXT_INLINE static Kind narrow(Kind kind) {
    if (kGrad != kAnyGrad) kind.grad = kGrad;
    if (kWeights != kAnyWeights) kind.weights = kWeights;
    if (kMoments != kAnyMoments) kind.moments = kMoments;
    if (kReads == kGradient) kind.l2 = false;
    kind.drop_rare_options();
    return kind;
  }
};

template <Reads kReads, class Visit>
void for_each_gradient(Visit visit) {
  visit(Variant<kReads, Dtype::kFloat32>{});
  visit(Variant<kReads, Dtype::kFloat16>{});
  visit(Variant<kReads, Dtype::kBfloat16>{});
}

// Platform::for_each_variant<kReads>(visit) lists the variants, and Platform::code<Pass, Real,
// Variant>() is the address of one.
template <class Platform, class Pass>
auto code_for(const Kind& kind) {
  if constexpr (Pass::kOver != kOnce) {
    if (kind.weights == Weights::kFloat64) return Platform::template code<Pass, double, General>();
  }
  auto code = Platform::template code<Pass, float, General>();
  Platform::template for_each_variant<Pass::kReads>([&](auto variant) {
    if (variant.serves(kind)) code = Platform::template code<Pass, float, decltype(variant)>();
  });
  return code;
}

}  // namespace
}  // namespace optext
