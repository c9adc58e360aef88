// The CPU's walk over a chunk: stretch by stretch, it decodes, runs the pass's body, and encodes.
#pragma once

namespace optext {
namespace {

template <class Rule, class Real, class Body>
OPTEXT_INLINE void sweep_chunk(const Item& item, Access access, uint64_t noise_key, Body body) {
  constexpr bool kDouble = Operands<Real>::kDouble;
  const Kind kind = item.kind;
  const bool tiled_weights = !kDouble && kind.weights != Weights::kFloat32;
  const bool tiled_moments = !kDouble && kind.moments == Moments::kInt8 && access.reads_state;
  const bool encodes_weights = tiled_weights && access.writes_weight;
  const bool encodes_moments = tiled_moments && access.writes_state;
  const bool needs_noise = encodes_moments || (encodes_weights && is_stochastic(kind.weights));

  // The tensor as the body sees it, with tiles in the place of some of its arrays.
  Operands<Real> tensor(item);
  tensor.kind.weights = kDouble ? Weights::kFloat64 : Weights::kFloat32;
  tensor.kind.moments = kind.moments == Moments::kBfloat16 ? Moments::kBfloat16 : Moments::kFull;
  Tile weights, moments[kMostBuffers];
  StretchNoise noise;

  // Fetches what no decoder does.
  const int grad_bytes = tensor.gradient_bytes();
  const int state_bytes = sizeof(Real) >> static_cast<int>(tensor.kind.moments);
  auto fetch = [&](void* const* data, int64_t index) OPTEXT_LAMBDA {
    if (!tiled_weights) prefetch(data[kParam], index, sizeof(Real));
    if (access.reads_gradient) prefetch(data[kGrad], index, grad_bytes);
    if (!access.reads_state) return prefetch(data[kDirection], index, sizeof(Real));
    for_each_buffer<Rule>(kind, [&](auto b) OPTEXT_LAMBDA {
      if (!tiled_moments) prefetch(data[b.kRole], index, state_bytes);
    });
  };

  // A stretch is also how far ahead memory is fetched. Only int8 gains from a long one.
  const int64_t length = tiled_moments ? kTile : kTile / 4, chunk_end = item.end();
  for (int64_t begin = item.begin(); begin < chunk_end; begin += length) {
    const int64_t end = smaller(begin + length, chunk_end);
    const Stretch stretch(item, begin, end);
    if (tiled_weights) {
      decode_weights(stretch, kind.weights, weights);
      tensor.data[kParam] = weights.as_elements_from(begin);
    }
    for_each_buffer<Rule>(kind, [&](auto b) OPTEXT_LAMBDA {
      if (!tiled_moments) return;
      decode_int8<b.kBuffer == kNonnegative>(stretch, b.kRole, moments[b.kIndex]);
      tensor.data[b.kRole] = moments[b.kIndex].as_elements_from(begin);
    });

    const Position next = stretch.next;
    tensor.sweep(begin, end, team(), [&](auto at) OPTEXT_LAMBDA {
      if (at.kWhole || kDouble) fetch(next.data, next.index + (at.index - begin));
      body(tensor, at);
    });

    if (needs_noise) noise.draw(noise_key, stretch);
    for_each_buffer<Rule>(kind, [&](auto b) OPTEXT_LAMBDA {
      if (!encodes_moments) return;
      encode_int8<b.kBuffer == kNonnegative, b.kIndex>(stretch, moments[b.kIndex], noise);
    });
    if (encodes_weights) encode_weights(stretch, kind.weights, weights, noise);
  }
}

}  // namespace
}  // namespace optext
