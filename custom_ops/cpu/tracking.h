// On the CPU, tracking surrounds the task that steps a chunk, so that task's code stays as it is.
#pragma once

namespace optext {
namespace {

template <class Pass>
constexpr bool kWritesWeights = false;
template <class Rule>
constexpr bool kWritesWeights<Apply<Rule>> = true;
template <class Rule>
constexpr bool kWritesWeights<Descend<Rule>> = true;

// Runs `step` on a chunk, whose old weights stay in cache meanwhile, and reports both sums.
template <class Real>
[[gnu::noinline]] void track_chunk(cpu::Task step, const Context& context, int64_t number) {
  const Item item = find_item<kChunks>(context, context.run.kind, number);
  const Operands<Real> tensor(item);
  const int64_t begin = item.begin(), end = item.end();
  Group<Real> before[kChunk / kGroup];
  tensor.sweep(begin, end, team(), [&](auto at) OPTEXT_LAMBDA {
    before[(at.index - begin) / kGroup] = tensor.weight(at);
  });

  step(context, number);

  SquareSum<Real> weights, changes;
  do {
    weights.restart();
    changes.restart();
    tensor.sweep(begin, end, team(), [&](auto at) OPTEXT_LAMBDA {
      tensor.prefetch_weight(at.index + kChunk);
      auto after = tensor.weight(at);
      const Group<Real>& old = before[(at.index - begin) / kGroup];
      weights.add(old);
      changes.add(each(at, [&](int k) OPTEXT_LAMBDA { return after[k] - old[k]; }));
    });
  } while (int{weights.retry()} + int{changes.retry()} > 0);
  item.report(0, weights.total());
  item.report(1, changes.total());
}

template <class Platform, class Pass>
void tracked_task(const Context& context, int64_t number) {
  if (context.skipped()) return;
  Kind kind = context.run.kind;
  kind.tracks = false;  // which would rule out the variants
  const auto track = kind.weights == Weights::kFloat64 ? track_chunk<double> : track_chunk<float>;
  track(code_for<Platform, Pass>(kind), context, number);
}

}  // namespace
}  // namespace optext
