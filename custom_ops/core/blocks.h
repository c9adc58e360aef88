// Adam-mini's passes: sum g^2 along rows or columns, fold the lines into blocks, advance each
// block's v, and hand every line its preconditioner.
#pragma once

namespace optext {
namespace {

template <class Real>
OPTEXT_INLINE Real* in_workspace(const Context& context, int64_t offset) {
  return reinterpret_cast<Real*>(context.workspace + offset);
}

template <class Real>
OPTEXT_INLINE Real* partials_of(const Item& item, int64_t segment) {
  const Job& job = item.job();
  return in_workspace<Real>(item.context, job.lines.partials) +
         segment * round_up(job.lines.count, kGroup);
}

// For sums of columns: one segment of what a shard holds of one matrix. Its rows begin where that
// part does, which in a flat slice may be at any column.
struct Segment {
  OPTEXT_INLINE Segment(const Item& item, int64_t stack, int64_t number) {
    const Job& job = item.job();
    const Settings& s = job.settings;
    const LinePlan& p = job.lines;
    int64_t begin = 0, size = job.size;
    if (item.kind.stacked) {
      begin = larger<int64_t>(stack * s.stack_size - s.first_column, 0);
      size = smaller((stack + 1) * s.stack_size - s.first_column, job.size) - begin;
    }
    const int64_t whole_rows = size / p.count;
    const bool is_rest = s.width && number == p.segments - 1;
    const int64_t top = is_rest ? whole_rows : number * p.segment_length;
    first = begin + top * p.count;
    rows = is_rest ? 1 : smaller(p.segment_length, whole_rows - top);
    columns = is_rest ? size - whole_rows * p.count : rows > 0 ? p.count : 0;
  }
  int64_t first, rows, columns;
};

template <class Rule>
struct SumLines {
  static constexpr Domain kOver = kLineTiles;
  static constexpr Reads kReads = kGradient;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    if (item.job().settings.by_column) return columns<Real>(item);
    rows<Real>(item);
  }

  // A warp takes one segment of one row at a time.
  template <class Real>
  OPTEXT_INLINE static void rows(const Item& item) {
    const Operands<Real> tensor(item);
    const auto s = item.scalars<Rule, Real>();
    const LinePlan p = item.job().lines;
    const int64_t first_column = item.job().settings.first_column;
    const int64_t first = item.number * p.pieces_per_tile;
    const int64_t last = smaller(first + p.pieces_per_tile, p.segments * p.count);
    for (int64_t piece = first + warps().rank; piece < last; piece += warps().count) {
      const int64_t row = piece / p.segments, segment = piece % p.segments;
      // A flat slice may begin and end inside a row.
      const int64_t start = row * p.length - first_column, from = segment * p.segment_length;
      const int64_t begin = clamp<int64_t>(start + from, 0, tensor.size);
      const int64_t end =
          clamp(start + smaller(from + p.segment_length, p.length), begin, tensor.size);
      Pack<Real, Whole> sum{};
      tensor.template sweep<2>(begin, end, warp(), [&](auto at) OPTEXT_LAMBDA {
        tensor.prefetch_gradient(at.index + kFarAhead);
        auto g = tensor.gradient(at, s);
        OPTEXT_UNROLL
        for (int k = 0; k < at.kParts; ++k) sum[k] += g[k] * g[k];
      });
      OPTEXT_UNROLL
      for (int k = 1; k < Whole::kParts; ++k) sum[0] += sum[k];
      const double total = warp_sum(lane_sum<Real>(sum[0]));
      if (warp().rank == 0) partials_of<Real>(item, segment)[row] = static_cast<Real>(total);
    }
  }

  // A team goes across a panel of columns, on kRowsAtOnce rows that are spread over the segment.
  // A column's running sum is always touched by the same thread.
  template <class Real>
  OPTEXT_INLINE static void columns(const Item& item) {
    const auto s = item.scalars<Rule, Real>();
    const LinePlan p = item.job().lines;
    const int64_t width = p.count;
    const int64_t panels = ceil_div(width, kPanel), segment = item.number / panels;
    const Segment own(item, segment / p.segments, segment % p.segments);
    const int64_t left = item.number % panels * kPanel;
    const int64_t right = clamp(own.columns, left, left + kPanel);
    Real* partials = partials_of<Real>(item, segment);
    Operands<Real> tensor(item);
    tensor.aligned = tensor.aligned && (width | own.first) % Whole::kSize == 0;
    // Each row is fetched a little ahead, and a small tensor fetches the next one.
    const int64_t ahead = tensor.size <= kChunk ? tensor.size : 4 * kGroup;
    const int64_t spread = ceil_div(own.rows, kRowsAtOnce);
    for (int64_t row = 0; row < spread; ++row) {
      const int64_t height = ceil_div(own.rows - row, spread);
      tensor.sweep(left, right, team(), [&](auto at) OPTEXT_LAMBDA {
        using At = decltype(at);
        const At running{at.index};  // the partial sums have room for whole groups
        auto sum = row == 0 ? Pack<Real, At>{} : load<Real>(partials, running);
        at.index += own.first + row * width;
        OPTEXT_UNROLL_BY(4)
        for (int64_t i = 0; i < height; ++i, at.index += spread * width) {
          tensor.prefetch_gradient(at.index + ahead);
          auto g = tensor.gradient(at, s);
          sum = each(at, [&](int k) OPTEXT_LAMBDA { return sum[k] + g[k] * g[k]; });
        }
        store<Real>(partials, running, sum);
      });
    }
  }
};

// `runs` runs of `length` lines, a period apart. Only a pooled block has more than one.
struct Block {
  OPTEXT_INLINE Block(const Item& item, int64_t block, bool is_one_line)
      : number(block), s(item.job().settings) {
    if (!is_one_line && s.stacks > 1) {
      stack = block / blocks_in_stack(s) - s.first_stack;
      block %= blocks_in_stack(s);
    }
    is_here = stack >= 0 && stack < item.job().lines.stacks;
    const int64_t in_heads = s.heads * s.head_width;
    period = in_heads + s.singles;
    start = block;
    if (is_one_line) return;
    if (s.pooled && block == blocks_in_stack(s) - 1) {
      start = in_heads, length = s.singles, runs = s.lines / period;
    } else if (s.head_width > 1 || s.pooled) {
      const int64_t pattern = s.heads + (s.pooled ? 0 : s.singles), place = block % pattern;
      start = block / pattern * period + place + smaller(place, s.heads) * (s.head_width - 1);
      length = place < s.heads ? s.head_width : 1;
    }
  }

  // Those in this shard, counted from its first.
  template <class Body>
  OPTEXT_INLINE void for_each_line(Body body) const {
    for (int64_t run = 0; is_here && run < runs; ++run) {
      const int64_t first = start + run * period - s.first_line;
      const int64_t end = smaller(first + length, s.local_lines);
      for (int64_t line = larger<int64_t>(first, 0); line < end; ++line) body(line);
    }
  }

  int64_t number;  // over all shards
  const Settings& s;
  int64_t stack = 0;  // counted from this shard's first
  int64_t start, period, length = 1, runs = 1;
  bool is_here;
};

template <class Body>
OPTEXT_INLINE void for_each_block(const Item& item, Body body) {
  const LinePlan& p = item.job().lines;
  const int64_t first = item.number * kBlockTile, last = smaller(first + kBlockTile, p.blocks);
  double* sums = item.context.sums + p.block_sums;
  auto loop = [&](bool is_one_line) OPTEXT_LAMBDA {
    for (int64_t number = first + team().rank; number < last; number += team().count) {
      body(Block(item, number, is_one_line), sums[number]);
    }
  };
  // A LoRA factor has a block for every few elements, so the plain kind gets a loop of its own.
  const Settings& s = item.job().settings;
  s.stacks == 1 && s.head_width == 1 && !s.pooled ? loop(true) : loop(false);
}

// Whether block i is line i, and this shard holds them all. Such blocks are taken in packs.
OPTEXT_INLINE bool has_plain_blocks(const Job& job) {
  const Settings& s = job.settings;
  const bool is_whole = s.local_lines == s.lines && !s.width && job.size > 0;
  return is_whole && s.stacks == 1 && s.head_width == 1 && !s.pooled && s.lines >= kGroup;
}

template <class Body>
OPTEXT_INLINE void for_each_pack_of_blocks(const Item& item, Body body) {
  const int64_t first = item.number * kBlockTile;
  const int count = static_cast<int>(smaller(kBlockTile, item.job().lines.blocks - first));
  for (int i = team().rank * Tail::kSize; i < count; i += team().count * Tail::kSize) {
    body(Tail{first + i, smaller(count - i, Tail::kSize)});
  }
}

struct FoldLines {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    has_plain_blocks(item.job()) ? in_packs<Real>(item) : one_by_one<Real>(item);
  }

  template <class Real>
  OPTEXT_INLINE static void in_packs(const Item& item) {
    const LinePlan p = item.job().lines;
    for_each_pack_of_blocks(item, [&](Tail at) OPTEXT_LAMBDA {
      Pack<double, Tail> total{};
      for (int64_t segment = 0; segment < p.segments; ++segment) {
        for (int64_t first = 0; first < p.count; first += p.blocks) {
          auto part = load_as<double, Real>(partials_of<Real>(item, segment) + first, at);
          total = each(at, [&](int k) OPTEXT_LAMBDA { return total[k] + part[k]; });
        }
      }
      store<double>(item.context.sums + p.block_sums, at, total);
    });
  }

  template <class Real>
  OPTEXT_INLINE static void one_by_one(const Item& item) {
    const LinePlan p = item.job().lines;
    const Settings& s = item.job().settings;
    const int64_t local_lines = s.local_lines;
    const bool is_slice = s.by_column && s.width;
    for_each_block(item, [&](const Block& block, double& sum) OPTEXT_LAMBDA {
      const int64_t shift = is_slice && block.stack == 0 ? s.first_column % s.width : 0;
      double total = 0;
      for (int64_t segment = 0; block.is_here && segment < p.segments; ++segment) {
        const Real* partials = partials_of<Real>(item, block.stack * p.segments + segment);
        const int64_t count = is_slice ? Segment(item, block.stack, segment).columns : p.count;
        block.for_each_line([&](int64_t line) OPTEXT_LAMBDA {
          const int64_t first = line - shift + (line < shift ? local_lines : 0);
          for (int64_t i = first; i < count; i += local_lines) total += partials[i];
        });
      }
      sum = total;
    });
  }
};

template <class Rule>
struct AdvanceBlocks {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const Job& job = item.job();
    const auto s = item.scalars<Rule, Real>();
    const int64_t local_lines = job.settings.local_lines;
    const double line_length =
        static_cast<double>(job.settings.total_size) / (job.settings.stacks * job.settings.lines);
    constexpr Buffer kDeclared[] = {BufferOf<Rule, 0>::kBuffer, BufferOf<Rule, 1>::kBuffer,
                                    BufferOf<Rule, 2>::kBuffer};
    Real* buffers[kMostBuffers];
    OPTEXT_UNROLL
    for (int i = 0; i < kMostBuffers; ++i) {
      const bool used = kDeclared[i] == kForBlocks;
      buffers[i] = used ? static_cast<Real*>(job.data[kFirstBuffer + 2 * i]) : nullptr;
    }
    Real* factors = in_workspace<Real>(item.context, job.lines.factors);
    if (has_plain_blocks(job)) return in_packs(item, buffers, factors, line_length, s.rule);
    for_each_block(item, [&](const Block& block, double sum) OPTEXT_LAMBDA {
      auto x = state_of(item.kind, Real{});
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) x[i] = buffers[i] ? buffers[i][block.number] : 0;
      const auto mean = static_cast<Real>(sum / (block.runs * block.length * line_length));
      const Real factor = Rule::advance_block(mean, x, s.rule);
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) {
        if (buffers[i]) buffers[i][block.number] = x[i];
      }
      // The last are repeated past the end, for the packs that run on into the next row.
      const int64_t end = local_lines + (block.stack == job.lines.stacks - 1 ? kGroup : 0);
      Real* own = factors + (block.is_here ? block.stack * local_lines : 0);
      block.for_each_line([&](int64_t line) OPTEXT_LAMBDA {
        for (int64_t i = line; i < end; i += local_lines) own[i] = factor;
      });
    });
  }

  template <class Real, class S>
  OPTEXT_INLINE static void in_packs(const Item& item, Real* const* buffers, Real* factors,
                                     double line_length, const S& s) {
    const LinePlan& p = item.job().lines;
    for_each_pack_of_blocks(item, [&](Tail at) OPTEXT_LAMBDA {
      auto sums = load<double>(item.context.sums + p.block_sums, at);
      Pack<Real, Tail> state[kMostBuffers] = {};
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) {
        if (buffers[i]) state[i] = load<Real>(buffers[i], at);
      }
      auto factor = each(at, [&](int k) OPTEXT_LAMBDA {
        auto x = state_of(item.kind, state[0][k], state[1][k], state[2][k]);
        auto result = Rule::advance_block(convert<Real>(sums[k] / line_length), x, s);
        state[0][k] = x[0], state[1][k] = x[1], state[2][k] = x[2];
        return result;
      });
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) {
        if (buffers[i]) store<Real>(buffers[i], at, state[i]);
      }
      store<Real>(factors, at, factor);
      if (at.index < kGroup) store<Real>(factors + p.blocks, at, factor);
    });
  }
};

// The factor on a rule's direction that comes from its blocks. This one is for a rule without any.
template <class Rule, class Real, Needs = Rule::kDeclaration.needs>
struct Preconditioner {
  OPTEXT_INLINE explicit Preconditioner(const Item&) {}
  template <class At, class S>
  OPTEXT_INLINE Pack<Real, At> times(At, const Pack<Real, At>& r, const S&) {
    return r;
  }
};

// Multiplies each pack of a sweep by its blocks' factors. For whole packs it keeps row and column
// up to date by addition, because a 64-bit division would cost more than the update.
template <class Rule, class Real>
class Preconditioner<Rule, Real, kBlockMeans> {
 public:
  OPTEXT_INLINE explicit Preconditioner(const Item& item)
      : factors_(in_workspace<Real>(item.context, item.job().lines.factors)),
        by_column_(item.job().settings.by_column),
        stacked_(item.kind.stacked),
        width_(by_column_ ? item.job().settings.local_lines : item.job().lines.length),
        job_(item.job()) {
    const int stride = team().count * Whole::kSize;
    row_stride_ = width_ > stride ? 0 : stride / static_cast<int>(width_);
    column_stride_ = width_ > stride ? stride : stride % static_cast<int>(width_);
    seek(item.begin() + team().rank * Whole::kSize);
  }

  template <class At, class S>
  OPTEXT_INLINE Pack<Real, At> times(At at, const Pack<Real, At>& r, const S&) {
    if (At::kSize != Whole::kSize) seek(at.index);
    auto factor = current(at);
    row_ += row_stride_;
    column_ += column_stride_;
    if (column_ >= width_) {
      column_ -= width_;
      ++row_;
    }
    return each(at, [&](int k) OPTEXT_LAMBDA { return r[k] * factor[k]; });
  }

 private:
  OPTEXT_INLINE void seek(int64_t index) {
    index += job_.settings.first_column;
    row_ = index / width_;
    column_ = index % width_;
  }

  // The factors past the last line are there, so padding may read them.
  template <class At>
  OPTEXT_INLINE Pack<Real, At> current(At at) const {
    if (stacked_) return in_stack(at);
    if (by_column_ && (!kNeedsAlignment || uint64_t(column_) % At::kSize == 0)) {
      return load<Real>(factors_, At{column_});
    }
    if (!by_column_ && column_ + At::kSize <= width_) {
      return each(at, [&](int) OPTEXT_LAMBDA { return splat(factors_[row_]); });
    }
    int64_t row = row_, column = column_;
    return each(at, [&](int) OPTEXT_LAMBDA {
      return lane_of<Real>([&]() OPTEXT_LAMBDA {
        const Real factor = factors_[by_column_ ? column : row];
        if (++column == width_) column = 0, ++row;
        return factor;
      });
    });
  }

  template <class At>
  OPTEXT_INLINE Pack<Real, At> in_stack(At at) const {
    const int64_t size = job_.settings.stack_size,
                  last = job_.settings.first_column + job_.size - 1;
    int64_t index = row_ * width_ + column_;
    const int64_t place = smaller(index, last) / size * width_ + column_;
    if (column_ + At::kSize <= width_ && (!kNeedsAlignment || place % At::kSize == 0)) {
      return load<Real>(factors_, At{place});
    }
    return each(at, [&](int) OPTEXT_LAMBDA {
      return lane_of<Real>([&]() OPTEXT_LAMBDA {
        const int64_t element = smaller(index++, last);
        return factors_[element / size * width_ + element % width_];
      });
    });
  }

  const Real* factors_;
  bool by_column_, stacked_;
  int64_t width_;
  const Job& job_;
  int64_t row_, column_;
  int row_stride_, column_stride_;
};

}  // namespace
}  // namespace optext
