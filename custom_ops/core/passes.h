// The passes over the elements.
#pragma once

namespace optext {
namespace {

// Caution: x where m g > 0, else 0. The product itself could underflow.
template <class L>
OPTEXT_INLINE L where_agreeing(L m, L g, L x) {
  const L zero{};
  return (g > zero ? m : g < zero ? -m : zero) > zero ? x : zero;
}

// What caution compares with the gradient.
template <class Rule, class L>
OPTEXT_INLINE L compared_by_caution(Updated<L> next) {
  if constexpr (Rule::kDeclaration.caution == kByDirection) {
    return next.direction;
  } else {
    return next.state[Rule::kDeclaration.caution];
  }
}

// A pack of a tensor with its state, on its way through the rule.
// Declare none const: GCC would then keep it out of registers.
template <class Rule, class Real, class At>
struct Elements {
  OPTEXT_INLINE Elements(const Operands<Real>& of, At where, const Scalars<Rule, Real>& scalars)
      : tensor(of), at(where), s(scalars), w(tensor.weight(at)) {
    for_each_buffer<Rule>(tensor.kind, [&](auto b) OPTEXT_LAMBDA {
      buffers[b.kIndex] = tensor.template buffer<b.kBuffer, b.kIndex>(at);
    });
  }

  OPTEXT_INLINE State<Lane<Real>> state(int k) const {
    return state_of(tensor.kind, buffers[0][k], buffers[1][k], buffers[2][k]);
  }

  OPTEXT_INLINE void read_gradient() { g = tensor.gradient(at, s, w); }

  // Updates the buffers, and returns the direction r.
  OPTEXT_INLINE Pack<Real, At> update() {
    auto next = [&](int k) OPTEXT_LAMBDA { return Rule::update(g[k], state(k), s.rule); };
    auto keep = [&](int k, Updated<Lane<Real>> x) OPTEXT_LAMBDA {
      buffers[0][k] = x.state[0], buffers[1][k] = x.state[1], buffers[2][k] = x.state[2];
      return x.direction;
    };
    if constexpr (kWidth > 1) {
      return each(at, [&](int k) OPTEXT_LAMBDA { return keep(k, next(k)); });
    } else {
      // CUDA takes all states first, so that no register holds g during the roots and quotients.
      // The compiler still works out each term only once.
      auto old = each(at, [&](int k) { return state(k); });
      OPTEXT_UNROLL
      for (int k = 0; k < At::kParts; ++k) keep(k, next(k));
      return each(at, [&](int k) { return Rule::update(g[k], old[k], s.rule).direction; });
    }
  }

  OPTEXT_INLINE Pack<Real, At> last_direction() const {
    return each(at, [&](int k) OPTEXT_LAMBDA { return Rule::last_direction(state(k), s.rule); });
  }

  // The u of rules.h.
  OPTEXT_INLINE Pack<Real, At> with_caution_and_decay(Pack<Real, At> r) const {
    if constexpr (Rule::kDeclaration.caution != kNoCaution) {
      if (tensor.kind.caution) {
        r = each(at, [&](int k) OPTEXT_LAMBDA {
          const auto compared = compared_by_caution<Rule, Lane<Real>>({state(k), r[k]});
          return where_agreeing(compared, g[k], r[k] * s.caution_scale);
        });
      }
    }
    return each(at, [&](int k) OPTEXT_LAMBDA { return r[k] + s.decay * w[k]; });
  }

  OPTEXT_INLINE void store_state(Noise noise) const {
    for_each_buffer<Rule>(tensor.kind, [&](auto b) OPTEXT_LAMBDA {
      tensor.template set_buffer<b.kBuffer, b.kIndex>(at, buffers[b.kIndex], noise);
    });
  }

  OPTEXT_INLINE Pack<Real, At> next_weight(const Pack<Real, At>& u) const {
    return each(at, [&](int k) OPTEXT_LAMBDA { return w[k] - s.step_size * u[k]; });
  }

  const Operands<Real>& tensor;
  At at;
  const Scalars<Rule, Real>& s;
  Pack<Real, At> w, buffers[kMostBuffers] = {}, g = {};
};

struct MeasureGradients {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kRawGradient;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const Operands<Real> tensor(item);
    SquareSum<Real> squares;
    do {
      squares.restart();
      tensor.template sweep<4>(item.begin(), item.end(), team(), [&](auto at) OPTEXT_LAMBDA {
        tensor.prefetch_gradient(at.index + kFarAhead);
        squares.add(tensor.raw_gradient(at));
      });
    } while (squares.retry());
    item.report(0, squares.total());
  }
};

template <class Rule>
struct CountAgreeing {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kNoElements;  // caution has no kernels for single formats

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const Operands<Real> tensor(item);
    const auto s = item.scalars<Rule, Real>();
    Lane<Real> count{};
    tensor.sweep(item.begin(), item.end(), team(), [&](auto at) OPTEXT_LAMBDA {
      tensor.prefetch_gradient(at.index + kFarAhead);
      auto g = tensor.gradient(at, s);
      Pack<Real, decltype(at)> buffers[kMostBuffers] = {};
      for_each_buffer<Rule>(tensor.kind, [&](auto b) OPTEXT_LAMBDA {
        // A momentum that comes first needs no other buffer.
        if constexpr (Rule::kDeclaration.caution != 0 || decltype(b)::kIndex == 0) {
          buffers[b.kIndex] = tensor.template buffer<b.kBuffer, b.kIndex>(at);
        }
      });
      OPTEXT_UNROLL
      for (int k = 0; k < at.kParts; ++k) {
        auto x = state_of(tensor.kind, buffers[0][k], buffers[1][k], buffers[2][k]);
        const auto compared = compared_by_caution<Rule>(Rule::update(g[k], x, s.rule));
        count += where_agreeing(compared, g[k], splat(Real(1)));
      }
    });
    item.report(0, lane_sum<Real>(count));
  }
};

// The norms of w and u. u is worked out here and again when it is applied, so it needs no buffer.
template <class Rule>
struct MeasureLayers {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kEverything;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const auto s = item.scalars<Rule, Real>();
    const bool stores = item.kind.stores_early && item.kind.moments == Moments::kFull;
    bool stored = false;
    SquareSum<Real> weights, updates;
    do {
      weights.restart();
      updates.restart();
      const Access access{true, !stored && stores, false};
      sweep_chunk<Rule, Real>(item, access, s.noise_key, [&](auto& tensor, auto at) OPTEXT_LAMBDA {
        Elements<Rule, Real, decltype(at)> x(tensor, at, s);
        x.read_gradient();  // also when it is not needed: CUDA then starts all loads at once
        if (!stored) x.update();
        if (access.writes_state) x.store_state(Noise(s.noise_key, at));
        weights.add(x.w);
        updates.add(x.with_caution_and_decay(x.last_direction()));
      });
      stored = stores;
    } while (int{weights.retry()} + int{updates.retry()} > 0);
    item.report(0, weights.total());
    item.report(1, updates.total());
  }
};

template <class Rule>
struct Apply {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = Rule::kTunesCompactMoments ? kEverything : kEverythingPlain;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const auto s = item.scalars<Rule, Real>();
    Preconditioner<Rule, Real> of_blocks(item);
    const Access access{true, true, true};
    sweep_chunk<Rule, Real>(item, access, s.noise_key, [&](auto& tensor, auto at) OPTEXT_LAMBDA {
      Elements<Rule, Real, decltype(at)> x(tensor, at, s);
      x.read_gradient();
      auto w = x.next_weight(x.with_caution_and_decay(of_blocks.times(at, x.update(), s.rule)));
      const Noise noise(s.noise_key, at);
      x.store_state(noise);
      tensor.set_weight(at, w, noise);
    });
  }
};

// Advances the momentum, and hands out the direction.
template <class Rule>
struct Propose {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kGradient;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const Operands<Real> tensor(item);
    const auto s = item.scalars<Rule, Real>();
    const int state_bytes = sizeof(Real) >> static_cast<int>(item.kind.moments);
    tensor.sweep(item.begin(), item.end(), team(), [&](auto at) OPTEXT_LAMBDA {
      const int64_t ahead = smaller(at.index + kFarAhead / 2, tensor.size - 1);
      tensor.prefetch_gradient(ahead);
      prefetch(tensor.data[kFirstBuffer], ahead, state_bytes);
      auto g = tensor.gradient(at, s), m = tensor.template buffer<kSigned, 0>(at);
      auto r = each(at, [&](int k) OPTEXT_LAMBDA {
        auto next = Rule::update(g[k], state_of(tensor.kind, m[k]), s.rule);
        m[k] = next.state[0];
        return next.direction;
      });
      tensor.template set_buffer<kSigned, 0>(at, m, Noise(s.noise_key, at));
      tensor.set_direction(at, r);
    });
  }
};

// Steps along the direction that the caller has made of it.
template <class Rule>
struct Descend {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kDirectionOnly;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const auto s = item.scalars<Rule, Real>();
    const Access access{false, false, true, false};
    sweep_chunk<Rule, Real>(item, access, s.noise_key, [&](auto& tensor, auto at) OPTEXT_LAMBDA {
      auto r = load<Real>(tensor.data[kDirection], at);
      auto w = tensor.weight(at);
      w = each(at,
               [&](int k) OPTEXT_LAMBDA { return w[k] - s.step_size * (r[k] + s.decay * w[k]); });
      tensor.set_weight(at, w, Noise(s.noise_key, at));
    });
  }
};

// After MeasureLayers has stored the state.
template <class Rule>
struct ApplyStored {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kStoredState;

  template <class Real>
  OPTEXT_INLINE static void run(Item item) {
    item.kind.moments = Moments::kFull;
    item.kind.drop_rare_options();
    const auto s = item.scalars<Rule, Real>();
    const Access access{false, false, true};
    sweep_chunk<Rule, Real>(item, access, s.noise_key, [&](auto& tensor, auto at) OPTEXT_LAMBDA {
      Elements<Rule, Real, decltype(at)> x(tensor, at, s);
      auto w = x.next_weight(x.with_caution_and_decay(x.last_direction()));
      tensor.set_weight(at, w, Noise(s.noise_key, at));
    });
  }
};

// Weights are tracked where they are written. This serves a step that writes none.
struct TrackSkipped {
  static constexpr Domain kOver = kChunks;
  static constexpr Reads kReads = kNoElements;  // tracking has no kernels for single formats

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    if (!item.context.skipped()) return;
    const Operands<Real> tensor(item);
    SquareSum<Real> weights;
    do {
      weights.restart();
      tensor.sweep(item.begin(), item.end(), team(),
                   [&](auto at) OPTEXT_LAMBDA { weights.add(tensor.weight(at)); });
    } while (weights.retry());
    item.report(0, weights.total());
    item.report(1, 0);
  }
};

}  // namespace
}  // namespace optext
