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
    const bool ragged = p.ragged > 0 && segment == p.segments - 1;
    const int64_t left = item.number % panels * kPanel;
    const int64_t right = clamp(ragged ? p.ragged : width, left, left + kPanel);
    const int64_t top = ragged ? p.length : segment * p.segment_length;
    const int64_t bottom = ragged ? top + 1 : smaller(top + p.segment_length, p.length);
    Real* partials = partials_of<Real>(item, segment);
    Operands<Real> tensor(item);
    tensor.aligned = tensor.aligned && width % Whole::kSize == 0;
    const int64_t spread = ceil_div(bottom - top, kRowsAtOnce);
    for (int64_t row = top; row < top + spread; ++row) {
      const int64_t height = ceil_div(bottom - row, spread);
      tensor.sweep(left, right, team(), [&](auto at) OPTEXT_LAMBDA {
        using At = decltype(at);
        const At running{at.index};  // the partial sums have room for whole groups
        auto sum = row == top ? Pack<Real, At>{} : load<Real>(partials, running);
        at.index += row * width;
        OPTEXT_UNROLL_BY(4)
        for (int64_t i = 0; i < height; ++i, at.index += spread * width) {
          auto g = tensor.gradient(at, s);
          sum = each(at, [&](int k) OPTEXT_LAMBDA { return sum[k] + g[k] * g[k]; });
        }
        store<Real>(partials, running, sum);
      });
    }
  }
};

struct Block {
  OPTEXT_INLINE Block(const Settings& s, int64_t block) : number(block) {
    int64_t start = block;
    lines = 1;
    if (s.head_width > 1) {
      const int64_t pattern = s.heads + s.singles, place = block % pattern;
      start = block / pattern * (s.heads * s.head_width + s.singles) + place +
              smaller(place, s.heads) * (s.head_width - 1);
      lines = place < s.heads ? s.head_width : 1;
    }
    begin = larger<int64_t>(start - s.first_line, 0);
    end = smaller(start + lines - s.first_line, s.local_lines);
  }
  int64_t number, lines;  // over all shards
  int64_t begin, end;     // its lines in this shard
};

template <class Body>
OPTEXT_INLINE void for_each_block(const Item& item, Body body) {
  const Job& job = item.job();
  const int64_t first = item.number * kBlockTile;
  const int64_t last = smaller(first + kBlockTile, job.lines.blocks);
  for (int64_t number = first + team().rank; number < last; number += team().count) {
    Block block(job.settings, number);
    if (job.size == 0) block.end = block.begin;
    body(block, item.context.sums[job.lines.block_sums + number]);
  }
}

struct FoldLines {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const LinePlan p = item.job().lines;
    const Settings& s = item.job().settings;
    // The sums of columns count from the slice's first one.
    const int64_t local_lines = s.local_lines, shift = s.by_column ? s.first_column : 0;
    for_each_block(item, [&](const Block& block, double& sum) OPTEXT_LAMBDA {
      double total = 0;
      for (int64_t segment = 0; segment < p.segments; ++segment) {
        const Real* partials = partials_of<Real>(item, segment);
        const int64_t count = p.ragged > 0 && segment == p.segments - 1 ? p.ragged : p.count;
        for (int64_t line = block.begin; line < block.end; ++line) {
          const int64_t first = line - shift + (line < shift ? local_lines : 0);
          for (int64_t i = first; i < count; i += local_lines) total += partials[i];
        }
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
    const double line_length = static_cast<double>(job.settings.total_size) / job.settings.lines;
    constexpr Declaration kDeclared = Rule::kDeclaration;
    Real* buffers[kMostBuffers];
    OPTEXT_UNROLL
    for (int i = 0; i < kMostBuffers; ++i) {
      const bool used = kDeclared.buffers[i] == kForBlocks;
      buffers[i] = used ? static_cast<Real*>(job.data[kFirstBuffer + 2 * i]) : nullptr;
    }
    Real* factors = in_workspace<Real>(item.context, job.lines.factors);
    for_each_block(item, [&](const Block& block, double sum) OPTEXT_LAMBDA {
      State<Real> x{{}, item.kind.last_buffer};
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) x[i] = buffers[i] ? buffers[i][block.number] : 0;
      const auto mean = static_cast<Real>(sum / (block.lines * line_length));
      const Real factor = Rule::advance_block(mean, x, s.rule);
      OPTEXT_UNROLL
      for (int i = 0; i < kMostBuffers; ++i) {
        if (buffers[i]) buffers[i][block.number] = x[i];
      }
      for (int64_t line = block.begin; line < block.end; ++line) {
        // Repeated past the end, for the packs that run on into the next row.
        for (int64_t i = line; i < local_lines + kGroup; i += local_lines) factors[i] = factor;
      }
    });
  }
};

// For a rule without blocks.
template <bool kHasBlocks, class Real>
struct BlockFactors {
  OPTEXT_INLINE explicit BlockFactors(const Item&) {}
  template <class At>
  OPTEXT_INLINE Pack<Real, At> times(At, const Pack<Real, At>& r) {
    return r;
  }
};

// Multiplies each pack of a sweep by its blocks' factors. For whole packs it keeps row and column
// up to date by addition, because a 64-bit division would cost more than the update.
template <class Real>
class BlockFactors<true, Real> {
 public:
  OPTEXT_INLINE explicit BlockFactors(const Item& item)
      : factors_(in_workspace<Real>(item.context, item.job().lines.factors)),
        by_column_(item.job().settings.by_column),
        width_(by_column_ ? item.job().settings.local_lines : item.job().lines.length),
        job_(item.job()) {
    const int stride = team().count * Whole::kSize;
    row_stride_ = width_ > stride ? 0 : stride / static_cast<int>(width_);
    column_stride_ = width_ > stride ? stride : stride % static_cast<int>(width_);
    seek(item.begin() + team().rank * Whole::kSize);
  }

  template <class At>
  OPTEXT_INLINE Pack<Real, At> times(At at, const Pack<Real, At>& r) {
    if (!At::kWhole) seek(at.index);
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

  const Real* factors_;
  bool by_column_;
  int64_t width_;
  const Job& job_;
  int64_t row_, column_;
  int row_stride_, column_stride_;
};

}  // namespace
}  // namespace optext
