// Walking over a tensor pack by pack, in whatever formats it is stored.
#pragma once

namespace optext {
namespace {

// One tensor's constants for one step, worked out in double and rounded once.
template <class Rule, class Real>
struct Scalars {
  typename Rule::template Scalars<Real> rule;
  Real grad_scale;  // loss scale, clipping by norm and grad_factor in one
  Real grad_low, grad_high, l1, l2;
  Real decay, caution_scale, step_size;
  uint64_t noise_key;
};

// One piece of a pass: the `number`th item of tensor `tensor`.
struct Item {
  OPTEXT_INLINE const Job& job() const { return context.jobs[tensor]; }
  // A later tensor, or the last one, to fetch from. It usually has the same formats.
  OPTEXT_INLINE const Job& job_ahead(int tensors = 1) const {
    return context.jobs[smaller(tensor + tensors, context.count - 1)];
  }
  OPTEXT_INLINE int64_t begin() const { return number * kChunk; }
  OPTEXT_INLINE int64_t end() const { return smaller(begin() + kChunk, job().size); }

  template <class Rule, class Real>
  OPTEXT_INLINE Scalars<Rule, Real>& scalars() const {
    static_assert(sizeof(Scalars<Rule, Real>) <= kScalarBytes);
    return *reinterpret_cast<Scalars<Rule, Real>*>(context.scalars + tensor * kScalarBytes);
  }

  OPTEXT_INLINE double& chunk_sum(int64_t chunk, int which) const {
    return context.chunk_sums[2 * (job().first_chunk_sum + chunk) + which];
  }

  // Adds up `value` over the team, and keeps it as this chunk's sum.
  OPTEXT_INLINE void report(int which, double value) const {
    const double total = team_sum(value);
    if (team().rank == 0) chunk_sum(number, which) = total;
  }

  const Context& context;
  Kind kind;
  int64_t tensor, number;
};

// What a pass reads of the tensors, and so which of their formats its code depends on.
// kEverythingPlain stands for a rule whose variants all have float32 moments, or none.
enum Reads {
  kNoElements,
  kRawGradient,
  kGradient,
  kDirectionOnly,
  kStoredState,
  kEverythingPlain,
  kEverything
};

// How many elements ahead the CPU fetches in a pass over the gradient alone.
constexpr int64_t kFarAhead = 1024;

// One tensor and its state, as packs of Real. Held by value, so that no store can alias a field.
template <class Real>
struct Operands {
  static constexpr bool kDouble = sizeof(Real) == 8;

  OPTEXT_INLINE explicit Operands(const Item& item)
      : next_gradient(item.job_ahead().data[kGrad]),
        kind(item.kind),
        size(item.job().size),
        aligned(item.job().aligned) {
    OPTEXT_UNROLL
    for (int role = 0; role < kRoles; ++role) data[role] = item.job().data[role];
  }

  OPTEXT_INLINE int gradient_bytes() const {
    const bool is_half = kind.grad == Dtype::kFloat16 || kind.grad == Dtype::kBfloat16;
    return is_half ? 2 : kind.grad == Dtype::kFloat32 ? 4 : 8;
  }

  // Past the end, it runs on into the next tensor.
  OPTEXT_INLINE void prefetch_gradient(int64_t index) const {
    if (index < size) return prefetch(data[kGrad], index, gradient_bytes());
    prefetch(next_gradient, index - size, gradient_bytes());
  }

  OPTEXT_INLINE void prefetch_weight(int64_t index) const {
    prefetch(data[kParam], index, kDouble ? 8 : kind.weights == Weights::kFloat32 ? 4 : 2);
    if (data[kMaster]) prefetch(data[kMaster], index, master_bytes(kind.weights));
  }

  template <class At>
  OPTEXT_INLINE Pack<Real, At> raw_gradient(At at) const {
    return load_gradient<Real>(kind.grad, data[kGrad], at);
  }

  // The g of the equations: unscaled, clipped, signed and regularized.
  template <class At, class S>
  OPTEXT_INLINE Pack<Real, At> gradient(At at, const S& s, const Pack<Real, At>& w) const {
    const Lane<Real> zero{};
    auto g = raw_gradient(at);
    g = each(at, [&](int k) OPTEXT_LAMBDA { return g[k] * s.grad_scale; });
    if (kind.clips_values) {
      g = each(at, [&](int k) OPTEXT_LAMBDA {
        const Lane<Real> clipped = clamp(g[k], splat(s.grad_low), splat(s.grad_high));
        // Padding must stay zero, also when the clip's range excludes zero.
        const Lane<Real> position = convert<Real>(bit_cast<Ints>(lane_index())) + Real(k * kWidth);
        return At::kWhole ? clipped : position < Real(at.count) ? clipped : zero;
      });
    }
    if (kind.l2) g = each(at, [&](int k) OPTEXT_LAMBDA { return g[k] + s.l2 * w[k]; });
    if (!kind.l1) return g;
    return each(at, [&](int k) OPTEXT_LAMBDA {
      return g[k] + (w[k] > zero ? zero + s.l1 : w[k] < zero ? zero - s.l1 : zero);
    });
  }

  template <class At, class S>
  OPTEXT_INLINE Pack<Real, At> gradient(At at, const S& s) const {
    return gradient(at, s, kind.l1 || kind.l2 ? weight(at) : Pack<Real, At>{});
  }

  template <class At>
  OPTEXT_INLINE Pack<Real, At> weight(At at) const {
    if constexpr (kDouble) {
      return load<double>(data[kParam], at);
    } else {
      return load_weight(kind.weights, data[kParam], data[kMaster], at);
    }
  }

  template <class At>
  OPTEXT_INLINE void set_weight(At at, const Pack<Real, At>& w, Noise noise) const {
    if constexpr (kDouble) {
      store<double>(data[kParam], at, w);
    } else {
      store_weight(kind.weights, data[kParam], data[kMaster], at, w, noise);
    }
  }

  template <Buffer kBuffer, int kIndex, class At>
  OPTEXT_INLINE Pack<Real, At> buffer(At at) const {
    constexpr int kRole = kFirstBuffer + 2 * kIndex;
    if constexpr (kDouble) {
      return load<double>(data[kRole], at);
    } else {
      return load_moment<kBuffer == kNonnegative>(kind.moments, data[kRole], data[kRole + 1], at);
    }
  }

  template <Buffer kBuffer, int kIndex, class At>
  OPTEXT_INLINE void set_buffer(At at, const Pack<Real, At>& x, Noise noise) const {
    constexpr int kRole = kFirstBuffer + 2 * kIndex;
    if constexpr (kDouble) {
      store<double>(data[kRole], at, x);
    } else {
      store_moment<kBuffer == kNonnegative>(kind.moments, data[kRole], data[kRole + 1], at, x,
                                            noise.for_buffer(kIndex));
    }
  }

  template <class At>
  OPTEXT_INLINE void set_direction(At at, const Pack<Real, At>& r) const {
    store<Real>(data[kDirection], at, r);
  }

  // Calls body(span) for this worker's packs of [begin, end), in order. CUDA has kAtOnce of them
  // in flight.
  template <int kAtOnce = 1, class Body>
  OPTEXT_INLINE void sweep(int64_t begin, int64_t end, Workers workers, Body body) const {
    // Where a tail can be a whole pack, float64 needs no second loop, which is slow to compile.
    constexpr bool kOnlyTails = kDouble && Tail::kSize == Whole::kSize;
    const bool wide = !kOnlyTails && (!kNeedsAlignment || (aligned && begin % Whole::kSize == 0));
    const int length = static_cast<int>(end - begin), whole = wide ? length & -kGroup : 0;
    if constexpr (!kOnlyTails) {
      OPTEXT_UNROLL_BY(kAtOnce)
      for (Offset offset = workers.rank * Whole::kSize; offset < whole;
           offset += workers.count * Whole::kSize) {
        body(Whole{begin + offset});
      }
    }
    // Up to the group's end, because the CUDA threads of one group find its scale together.
    OPTEXT_UNROLL_BY(1)
    for (int offset = whole + workers.rank * Tail::kSize; (offset & -kGroup) < length;
         offset += workers.count * Tail::kSize) {
      body(Tail{begin + offset, clamp(length - offset, 0, Tail::kSize)});
    }
  }

  void* data[kRoles];
  const void* next_gradient;
  Kind kind;
  int64_t size;
  bool aligned;
};

template <class Rule, int kNumber>
struct BufferOf {
  static constexpr int kIndex = kNumber, kRole = kFirstBuffer + 2 * kIndex;
  static constexpr Buffer kBuffer = Rule::kDeclaration.buffers[kIndex];
  static constexpr bool kRequired = kIndex < Rule::kDeclaration.required;
};

// Calls action(BufferOf) for each buffer in use that has a value for each element.
template <class Rule, int kIndex = 0, class Action>
OPTEXT_INLINE void for_each_buffer(const Kind& kind, Action action) {
  if constexpr (kIndex < kMostBuffers) {
    using B = BufferOf<Rule, kIndex>;
    if constexpr (B::kBuffer == kSigned || B::kBuffer == kNonnegative) {
      if (B::kRequired || kind.has_optional[kIndex]) action(B{});
    }
    for_each_buffer<Rule, kIndex + 1>(kind, action);
  }
}

template <class L>
OPTEXT_INLINE State<L> state_of(const Kind& kind, L first, L second = L{}, L third = L{}) {
  static_assert(kMostBuffers == 3);
  return {{first, second, third},
          {kind.has_optional[0], kind.has_optional[1], kind.has_optional[2]}};
}

struct Access {
  bool reads_gradient, writes_state, writes_weight, reads_state = true;
};

// Calls body(tensor, span) for this worker's packs of the item's chunk, in order. Each platform
// defines it.
template <class Rule, class Real, class Body>
OPTEXT_INLINE void sweep_chunk(const Item& item, Access access, uint64_t noise_key, Body body);

}  // namespace
}  // namespace optext
