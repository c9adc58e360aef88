// The passes of a factored second moment: sum g^2 along rows and columns in one reading, fold the
// partial sums, advance the rows' and columns' v, and hand out their roots.
//
// A matrix's blocks are its rows and then its columns. In this file a stack, a row or a column is
// counted from this shard's first, unless it is that of a block.
#pragma once

namespace optext {
namespace {

struct Rectangle {
  OPTEXT_INLINE bool has_column(int64_t column) const {
    return top < bottom && left <= column && column < right;
  }
  int64_t top, bottom, left, right;
};

// What a shard holds of one matrix. Only a flat slice may hold less than all of it.
struct Matrix {
  OPTEXT_INLINE Matrix(const Job& job, int64_t stack) : plan(job.lines) {
    const Settings& s = job.settings;
    origin = stack * s.stack_size - s.first_column;
    const int64_t begin = larger<int64_t>(-origin, 0);
    const int64_t end = smaller(job.size - origin, s.stack_size);
    const int64_t width = plan.count, top = ceil_div(begin, width);
    whole = {top, larger(end / width, top), 0, width};
    head = {begin / width, top, begin % width, smaller(end - begin / width * width, width)};
    tail = {whole.bottom, ceil_div(end, width), 0, end % width};
    whole_segments = plan.segments - (s.width ? 2 : 0);
  }

  // The whole rows are cut into segments. The two rows that a slice may cut are two more.
  OPTEXT_INLINE Rectangle segment(int64_t number) const {
    if (number == whole_segments) return head;
    if (number > whole_segments) return tail;
    const int64_t top = smaller(whole.top + number * plan.segment_length, whole.bottom);
    return {top, smaller(top + plan.segment_length, whole.bottom), whole.left, whole.right};
  }

  const LinePlan& plan;
  int64_t origin;  // where its first element would be in the tensor
  Rectangle head, whole, tail;
  int64_t whole_segments;
};

// Each warp of a team sums a strip of its panel of columns.
OPTEXT_INLINE int64_t strip_width() { return kPanel / warps().count; }

// The rows' sums over one strip. They follow the columns' sums over each segment.
template <class Real>
OPTEXT_INLINE Real* row_partials_of(const Item& item, int64_t stack, int64_t strip) {
  const LinePlan& p = item.job().lines;
  return partials_of<Real>(item, p.stacks * p.segments) + (strip * p.stacks + stack) * p.length;
}

template <class Rule>
struct SumRowsAndColumns {
  static constexpr Domain kOver = kLineTiles;
  static constexpr Reads kReads = kGradient;
  // Memory serves several streams faster than one. More would evict each other from a CPU's cache.
  static constexpr int kRowsTogether = 4;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const auto s = item.scalars<Rule, Real>();
    const LinePlan& p = item.job().lines;
    const int64_t panels = ceil_div(p.count, kPanel);
    const int64_t segment = item.number / panels, stack = segment / p.segments;
    const int64_t strip = item.number % panels * warps().count + warps().rank;
    if (strip * strip_width() >= p.count) return;

    const Matrix matrix(item.job(), stack);
    const Rectangle own = matrix.segment(segment % p.segments);
    const int height = static_cast<int>(own.bottom - own.top);
    const int left = static_cast<int>(larger(own.left, strip * strip_width()));
    const int right = static_cast<int>(smaller(own.right, (strip + 1) * strip_width()));
    const int64_t first = matrix.origin + own.top * p.count;
    Real* of_columns = partials_of<Real>(item, segment);
    Real* of_rows = row_partials_of<Real>(item, stack, strip) + own.top;

    // Takes `count` rows that are `spread` apart. A column is always touched by the same thread.
    auto add_rows = [&](auto count, int row, int spread) OPTEXT_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      // These are read anew each time, or CUDA would spill what it derives from them.
      const int64_t width = p.count;
      Operands<Real> tensor(item);
      tensor.aligned = tensor.aligned && (width | first) % Whole::kSize == 0;
      Lane<Real> rows[kCount] = {};
      tensor.sweep(left, larger(left, right), warp(), [&](auto at) OPTEXT_LAMBDA {
        auto columns = row == 0 ? Pack<Real, decltype(at)>{} : load<Real>(of_columns, at);
        auto in_row = at;
        in_row.index += first + row * width;
        OPTEXT_UNROLL_BY(kCount)
        for (int i = 0; i < kCount; ++i, in_row.index += spread * width) {
          prefetch(tensor.data[kGrad], in_row.index + 6 * kGroup, tensor.gradient_bytes());
          auto g = tensor.gradient(in_row, s);
          auto squares = each(at, [&](int k) OPTEXT_LAMBDA { return g[k] * g[k]; });
          columns = each(at, [&](int k) OPTEXT_LAMBDA { return columns[k] + squares[k]; });
          OPTEXT_UNROLL
          for (int k = 1; k < at.kParts; ++k) squares[0] += squares[k];
          rows[i] += squares[0];
        }
        store<Real>(of_columns, at, columns);
      });
      OPTEXT_UNROLL_BY(kCount)
      for (int i = 0; i < kCount; ++i) {
        const double total = warp_sum(lane_sum<Real>(rows[i]));
        if (warp().rank == 0) of_rows[row + i * spread] = static_cast<Real>(total);
      }
    };
    // The odd rows come first, so that nothing of theirs waits in a register during the others.
    const int spread = height / kRowsTogether, odd = height % kRowsTogether;
    OPTEXT_UNROLL_BY(1)
    for (int row = 0; row < odd; ++row) add_rows(std::integral_constant<int, 1>{}, row, 0);
    OPTEXT_UNROLL_BY(1)
    for (int row = odd; row < odd + spread; ++row) {
      add_rows(std::integral_constant<int, kRowsTogether>{}, row, spread);
    }
  }
};

// An item's blocks, which all belong to one matrix.
struct BlockTile {
  OPTEXT_INLINE explicit BlockTile(const Item& item)
      : s(item.job().settings), plan(item.job().lines), tiles(tiles_in_stack(s)) {
    stack = item.number / tiles - s.first_stack;
    number = item.number % tiles;
    is_here = stack >= 0 && stack < plan.stacks;
  }

  // Calls of_row(block, row) or of_column(block, column) for each, also if it is another shard's.
  template <class OfRow, class OfColumn>
  OPTEXT_INLINE void for_each(OfRow of_row, OfColumn of_column) const {
    const int64_t count = s.rows + s.lines, first = (s.first_stack + stack) * count;
    const int64_t end = smaller((number + 1) * kBlockTile, count);
    for (int64_t i = number * kBlockTile + team().rank; i < end; i += team().count) {
      i < s.rows ? of_row(first + i, i - s.first_row)
                 : of_column(first + i, i - s.rows - s.first_line);
    }
  }

  // For each of the matrix's tiles, the sum of its columns' v.
  OPTEXT_INLINE double* column_sums(const Context& context) const {
    return in_workspace<double>(context, plan.tile_sums) + stack * tiles;
  }

  const Settings& s;
  const LinePlan& plan;
  int64_t tiles, stack, number;
  bool is_here;
};

struct FoldRowsAndColumns {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const BlockTile tile(item);
    const LinePlan& p = item.job().lines;
    double* sums = item.context.sums + p.block_sums;
    if (!tile.is_here) {
      auto clear = [&](int64_t block, int64_t) OPTEXT_LAMBDA { sums[block] = 0; };
      return tile.for_each(clear, clear);
    }
    const Matrix matrix(item.job(), tile.stack);
    auto of_row = [&](int64_t block, int64_t row) OPTEXT_LAMBDA {
      const bool is_held = row >= matrix.head.top && row < matrix.tail.bottom;
      double total = 0;
      for (int64_t strip = 0; is_held && strip * strip_width() < p.count; ++strip) {
        total += row_partials_of<Real>(item, tile.stack, strip)[row];
      }
      sums[block] = total;
    };
    const int64_t held_segments =
        ceil_div(matrix.whole.bottom - matrix.whole.top, p.segment_length);
    auto of_column = [&](int64_t block, int64_t column) OPTEXT_LAMBDA {
      auto partial = [&](int64_t segment) OPTEXT_LAMBDA {
        return partials_of<Real>(item, tile.stack * p.segments + segment)[column];
      };
      double total = 0;
      if (matrix.whole.has_column(column)) {
        for (int64_t segment = 0; segment < held_segments; ++segment) total += partial(segment);
      }
      if (matrix.head.has_column(column)) total += partial(matrix.whole_segments);
      if (matrix.tail.has_column(column)) total += partial(matrix.whole_segments + 1);
      sums[block] = total;
    };
    tile.for_each(of_row, of_column);
  }
};

template <class Rule, class Real>
OPTEXT_INLINE Real* factored_moment(const Item& item) {
  return static_cast<Real*>(item.job().data[BufferOf<Rule, Rule::v>::kRole]);
}

template <class Rule>
struct AdvanceRowsAndColumns {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const BlockTile tile(item);
    const auto s = item.scalars<Rule, Real>();
    const double* sums = item.context.sums + tile.plan.block_sums;
    Real* moment = factored_moment<Rule, Real>(item);
    auto advance = [&](int64_t block, int64_t length) OPTEXT_LAMBDA {
      State<Real> x{};
      x[Rule::v] = moment[block];
      Rule::advance_second(static_cast<Real>(sums[block] / length), x, s.rule);
      return moment[block] = x[Rule::v];
    };
    double columns = 0;
    tile.for_each([&](int64_t block, int64_t) OPTEXT_LAMBDA { advance(block, tile.s.lines); },
                  [&](int64_t block, int64_t)
                      OPTEXT_LAMBDA { columns += advance(block, tile.s.rows); });
    columns = team_sum(columns);
    if (tile.is_here && team().rank == 0) tile.column_sums(item.context)[tile.number] = columns;
  }
};

// The roots of all rows come first, and then those of all columns.
OPTEXT_INLINE int64_t first_column_root(const LinePlan& p) {
  return round_up(p.stacks * p.length, kGroup);
}

template <class Rule>
struct TakeRoots {
  static constexpr Domain kOver = kBlockTiles;
  static constexpr Reads kReads = kNoElements;

  template <class Real>
  OPTEXT_INLINE static void run(const Item& item) {
    const BlockTile tile(item);
    if (!tile.is_here) return;
    double sum = 0;
    for (int64_t i = tile.s.rows / kBlockTile + team().rank; i < tile.tiles; i += team().count) {
      sum += tile.column_sums(item.context)[i];
    }
    const double mean = team_sum(sum) / tile.s.lines;
    const Real* moment = factored_moment<Rule, Real>(item);
    const int64_t width = tile.plan.count, height = tile.plan.length;
    Real* roots = in_workspace<Real>(item.context, tile.plan.factors);
    Real* rows = roots + tile.stack * height;
    Real* columns = roots + first_column_root(tile.plan) + tile.stack * width;
    auto of_row = [&](int64_t block, int64_t row) OPTEXT_LAMBDA {
      if (row >= 0 && row < height) rows[row] = Real(Rule::root_of_row(moment[block]));
    };
    auto of_column = [&](int64_t block, int64_t column) OPTEXT_LAMBDA {
      if (column < 0 || column >= width) return;
      columns[column] = Real(Rule::root_of_column(moment[block], mean));
    };
    tile.for_each(of_row, of_column);
  }
};

// Gives each pack of a sweep the preconditioner of its elements' v. Like Adam-mini's, it keeps its
// place up to date by addition.
template <class Rule, class Real>
class Preconditioner<Rule, Real, kRowsAndColumns> {
 public:
  OPTEXT_INLINE explicit Preconditioner(const Item& item)
      : roots_(in_workspace<Real>(item.context, item.job().lines.factors)),
        job_(item.job()),
        width_(static_cast<int>(job_.lines.count)),
        row_stride_(team().count * Whole::kSize / width_),
        column_stride_(team().count * Whole::kSize % width_) {
    seek(item.begin() + team().rank * Whole::kSize);
  }

  template <class At, class S>
  OPTEXT_INLINE Pack<Real, At> times(At at, const Pack<Real, At>& r, const S& s) {
    if (At::kSize != Whole::kSize) seek(at.index);
    if (place_.row >= place_.end_row) find_matrix();
    auto root_of_v = roots(at);
    place_.row += row_stride_;
    place_.column += column_stride_;
    if (place_.column >= width_) {
      place_.column -= width_;
      ++place_.row;
    }
    return each(at, [&](int k) OPTEXT_LAMBDA { return r[k] * Rule::of_root(root_of_v[k], s); });
  }

 private:
  // Rows are counted on through the matrices. 32 bits spare CUDA's registers.
  struct Place {
    int row, column;
    int end_row, first_column;  // of its matrix, among the roots
  };

  OPTEXT_INLINE void seek(int64_t index) {
    index += job_.settings.first_column;
    place_ = {static_cast<int>(index / width_), static_cast<int>(index % width_), 0, 0};
  }

  OPTEXT_INLINE void find_matrix() {
    const int height = static_cast<int>(job_.lines.length), stack = place_.row / height;
    place_.end_row = (stack + 1) * height;
    place_.first_column = static_cast<int>(first_column_root(job_.lines)) + stack * width_;
  }

  template <class At>
  OPTEXT_INLINE Pack<Real, At> roots(At at) const {
    const int first = place_.first_column + place_.column;
    const bool is_full = At::kWhole || at.count == At::kSize;
    const bool is_aligned = !kNeedsAlignment || first % At::kSize == 0;
    if (is_full && is_aligned && place_.column + At::kSize <= width_) {
      const Real row = roots_[place_.row];
      auto columns = load<Real>(roots_, At{first});
      return each(at, [&](int k) OPTEXT_LAMBDA { return row * columns[k]; });
    }
    Place next = place_;
    int left = at.count;
    return each(at, [&](int) OPTEXT_LAMBDA {
      return lane_of<Real>([&]() OPTEXT_LAMBDA {
        if (!At::kWhole && left-- <= 0) return Real(0);
        const Real product = roots_[next.row] * roots_[next.first_column + next.column];
        if (++next.column < width_) return product;
        next.column = 0;
        if (++next.row == next.end_row) {
          next.end_row += static_cast<int>(job_.lines.length);
          next.first_column += width_;
        }
        return product;
      });
    });
  }

  const Real* roots_;
  const Job& job_;
  int width_, row_stride_, column_stride_;
  Place place_;
};

}  // namespace
}  // namespace optext
