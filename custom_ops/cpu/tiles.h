// On the CPU a rule sees only plain weights. Those in another format are decoded into a tile in
// cache, and encoded from there. So there is one short loop for each weight format and one for each
// moment format, and their combinations run as fast as a loop of their own would.
#pragma once

namespace optext {
namespace {

constexpr int64_t kTile = 512;
constexpr int64_t kAhead = 512;  // elements to fetch ahead: the next tile's weights

// Calls body(tensor, span, place in the tile), in a loop that is compiled for the weights' format.
template <Weights... kFormats, class Body>
OPTEXT_INLINE void walk_tile(Operands<float> tensor, int64_t begin, int64_t end, float* tile,
                             Body body) {
  auto walk = [&](Weights format) OPTEXT_LAMBDA {
    if (tensor.kind.weights != format) return;
    tensor.sweep(begin, end, team(),
                 [&](auto at) OPTEXT_LAMBDA { body(format, at, tile + (at.index - begin)); });
  };
  (walk(kFormats), ...);
}

template <bool kEncode>
[[gnu::noinline]] void code_weights(const Operands<float>& tensor, int64_t begin, int64_t end,
                                    float* tile, uint64_t noise_key) {
  void *param = tensor.data[kParam], *master = tensor.data[kMaster];
  using W = Weights;
  walk_tile<W::kFloat16, W::kBfloat16, W::kFloat16Master, W::kBfloat16Master, W::kSplit32,
            W::kSplit24, W::kStochastic>(
      tensor, begin, end, tile, [&](Weights format, auto at, float* place) OPTEXT_LAMBDA {
        if constexpr (kEncode) {
          store_weight(format, param, master, at, read(place), Noise(noise_key, at));
        } else {
          write(place, load_weight(format, param, master, at));
        }
      });
}

template <class Rule, class Real, class Body>
OPTEXT_INLINE void sweep_chunk(const Item& item, Access access, uint64_t noise_key, Body body) {
  constexpr bool kDouble = Operands<Real>::kDouble;
  const Operands<float> stored(item);
  Operands<Real> tensor(item);
  alignas(kCacheLine) float tile[kTile];
  const bool tiled = !kDouble && item.kind.weights != Weights::kFloat32;
  if (tiled) tensor.data[kParam] = tile;
  tensor.kind.weights = kDouble ? Weights::kFloat64 : Weights::kFloat32;

  // All fetches start in the rule's loop, which has time to spare and spreads them evenly.
  const Weights format = item.kind.weights;
  const int master_bytes = format == Weights::kSplit24 ? 1 : format == Weights::kSplit32 ? 2 : 4;
  const int state_bytes = sizeof(Real) >> static_cast<int>(item.kind.moments);
  const int grad_bytes = tensor.gradient_bytes();
  auto fetch_from = [&](void* const* data, int64_t index) OPTEXT_LAMBDA {
    tiled ? prefetch(data[kParam], index, 2) : prefetch(data[kParam], index, sizeof(Real));
    if (data[kMaster]) prefetch(data[kMaster], index, master_bytes);
    if (access.reads_gradient) prefetch(data[kGrad], index, grad_bytes);
    if (!access.reads_state) return prefetch(data[kDirection], index, sizeof(Real));
    for_each_buffer<Rule>(item.kind, [&](auto buffer) OPTEXT_LAMBDA {
      prefetch(data[buffer.kRole], index, state_bytes);
    });
  };
  // They run on into the next tensor, which usually has the same formats.
  const Job& next = item.context.jobs[smaller(item.tensor + 1, item.context.count - 1)];
  auto fetch = [&](int64_t index) OPTEXT_LAMBDA {
    index < tensor.size ? fetch_from(stored.data, index)
                        : fetch_from(next.data, index - tensor.size);
  };

  const int64_t step = tiled ? kTile : kChunk, chunk_end = item.end();
  for (int64_t begin = item.begin(); begin < chunk_end; begin += step) {
    const int64_t end = smaller(begin + step, chunk_end);
    if (tiled) code_weights<false>(stored, begin, end, tile, noise_key);
    tensor.first_weight = tiled ? begin : 0;
    tensor.sweep(begin, end, team(), [&](auto at) OPTEXT_LAMBDA {
      if (at.kWhole) fetch(at.index + kAhead);
      body(tensor, at);
    });
    if (tiled && access.writes_weight) code_weights<true>(stored, begin, end, tile, noise_key);
  }
}

}  // namespace
}  // namespace optext
