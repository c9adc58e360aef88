#include "core/plan.h"

#include <algorithm>
#include <tuple>

namespace optext {
namespace {

// For sums of columns: a row this long fills the lanes, and so few rows are not worth splitting.
constexpr int64_t kWideEnough = 256, kFewRows = 128;

// CUDA loads up to 16 bytes at once, from addresses that are multiples of that.
bool aligned(const Job& job) {
  uintptr_t bits = 0;
  auto include = [&](int role) { bits |= reinterpret_cast<uintptr_t>(job.data[role]); };
  for (int role : {kParam, kGrad, kMaster}) include(role);
  for (int role = kFirstBuffer; role < kRoles; role += 2) include(role);
  return bits % 16 == 0;
}

Kind kind_of(const Update& update, const Request& request) {
  const Settings& s = update.settings;
  const Declaration& rule = *declaration_of(s.rule);
  const BuffersInUse in_use = rule.buffers_in_use(s);
  Kind kind{};
  kind.rule = static_cast<int32_t>(s.rule);
  kind.grad = update.views[kGrad].dtype;
  kind.weights = s.weights;
  kind.moments = s.buffers > 0 ? s.moments : Moments::kFull;
  kind.l2 = s.l2 != 0;
  kind.l1 = s.l1 != 0;
  kind.clips_values = s.clip == Clip::kValue;
  kind.caution = s.caution != 0;
  for (int i = rule.required; i < kMostBuffers; ++i) kind.has_optional[i] = in_use.has[i];
  kind.adapt = s.adapt != 0;
  kind.stacked = s.stack_size != 0 && rule.needs == kBlockMeans;
  kind.tracks = request.tracks;
  if (rule.needs == kOrthogonal) kind.direction = update.views[kDirection].dtype;
  // The same u must come from the stored state alone: so no rounding of it, and no caution, which
  // needs g. A step taken in stages may be abandoned between them, and ApplyStored does not track.
  kind.stores_early = kind.adapt && s.moments == Moments::kFull && s.buffers == rule.required &&
                      !kind.caution && !kind.tracks && request.first_stage <= kNorm &&
                      request.last_stage == kApply;
  return kind;
}

auto fields(const Kind& k) {
  return std::tie(k.rule, k.grad, k.weights, k.moments, k.l2, k.l1, k.clips_values, k.caution,
                  k.has_optional[0], k.has_optional[1], k.has_optional[2], k.adapt, k.stacked,
                  k.direction);
}

// Moves each buffer, with its scales, from the caller's place to the declared one.
void spread_buffers(Job& job, BuffersInUse in_use) {
  void** buffers = job.data + kFirstBuffer;
  for (int place = static_cast<int>(job.settings.buffers) - 1; place >= 0; --place) {
    const int declared = in_use.in_place(place);
    if (declared == place) return;
    std::swap_ranges(buffers + 2 * place, buffers + 2 * place + 2, buffers + 2 * declared);
  }
}

int64_t line_tiles(const Job& job) {
  const LinePlan& p = job.lines;
  if (p.count == 0) return 0;
  return job.settings.by_column ? p.stacks * p.segments * ceil_div(p.count, kPanel)
                                : ceil_div(p.segments * p.count, p.pieces_per_tile);
}

int64_t block_tiles(const Job& job) {
  const Settings& s = job.settings;
  return s.rows ? s.stacks * tiles_in_stack(s) : ceil_div(job.lines.blocks, kBlockTile);
}

int64_t real_bytes(const Settings& s) {
  return s.weights == Weights::kFloat64 ? sizeof(double) : sizeof(float);
}

}  // namespace

Plan::Plan(const Request& checked) : request(checked) {
  check_request(request);
  sums_size_ = kHeaderSize + request.clip_groups + kTensorSums * request.count;
  reserve(request.count * sizeof(Job) + (request.count + 1) * sizeof(Turn));
  scalars_ = reserve(request.count * kScalarBytes);
  jobs.reserve(request.count);
  for (int64_t index = 0; index < request.count; ++index) add(request.updates[index]);
  take_turns();
  chunk_sums_ = reserve(2 * chunks_ * sizeof(double));
  if (request.sums.size < sums_size_) throw Refusal(-1, "the buffer for sums is too small");
}

int64_t Plan::reserve(int64_t bytes) {
  const int64_t offset = workspace_bytes;
  workspace_bytes += round_up(bytes, 64);
  return offset;
}

void Plan::add(const Update& update) {
  const Settings& s = update.settings;
  const Declaration& rule = *declaration_of(s.rule);
  Job& job = jobs.emplace_back();
  for (int role = 0; role < kRoles; ++role) job.data[role] = update.views[role].data;
  job.size = update.views[kParam].size - s.padding;
  job.settings = s;
  spread_buffers(job, rule.buffers_in_use(s));
  job.aligned = aligned(job);
  job.first_chunk_sum = chunks_;
  chunks_ += ceil_div(job.size, kChunk);
  if (rule.needs != kBlockMeans && rule.needs != kRowsAndColumns) return;

  job.lines.blocks = s.stacks * blocks_in_stack(s);
  job.lines.block_sums = sums_size_;
  sums_size_ += job.lines.blocks;
  if (job.size == 0) return;
  job.lines.count = s.local_lines;
  job.lines.stacks = s.stack_size ? ceil_div(s.first_column + job.size, s.stack_size) : 1;
  rule.needs == kBlockMeans ? plan_lines(job) : plan_rows_and_columns(job);
}

// The caps on segments keep the partial sums small.
void Plan::plan_lines(Job& job) {
  const Settings& s = job.settings;
  LinePlan& p = job.lines;
  p.length = s.width && !s.by_column ? s.width : (s.stack_size ? s.stack_size : job.size) / p.count;
  // Pairs of rows are joined for as long as the rows come in pairs.
  while (s.by_column && p.count < kWideEnough && p.length > kFewRows && p.length % 2 == 0) {
    p.count *= 2;
    p.length /= 2;
  }
  p.segment_length = s.by_column ? std::max(kFewRows, ceil_div(p.length, 16))
                                 : std::max<int64_t>(2048, ceil_div(p.length, 1024));
  p.segment_length = round_up(p.segment_length, kGroup);
  // A flat slice may end in a part of a row, which is a last segment of the columns.
  p.segments = ceil_div(p.length, p.segment_length) + (s.by_column && s.width);
  p.pieces_per_tile =
      std::max<int64_t>(8, kChunk / std::clamp<int64_t>(p.length, 1, p.segment_length));
  p.partials = reserve(p.stacks * p.segments * round_up(p.count, kGroup) * real_bytes(s));
  p.factors = reserve((p.stacks * s.local_lines + kGroup) * real_bytes(s));
}

// Segments stay short, so that a tall embedding is work for many teams.
void Plan::plan_rows_and_columns(Job& job) {
  const Settings& s = job.settings;
  LinePlan& p = job.lines;
  p.length = s.stack_size / p.count;
  const int64_t whole_rows = std::min(p.length, job.size / p.count);
  p.segment_length = whole_rows > 16 * kFewRows ? 2 * kFewRows : kFewRows;
  p.segments = ceil_div(whole_rows, p.segment_length) + (s.width ? 2 : 0);
  const int64_t of_columns = p.segments * round_up(p.count, kGroup);
  const int64_t of_rows = ceil_div(p.count, kStrip) * p.length;
  p.partials = reserve(p.stacks * (of_columns + of_rows) * real_bytes(s));
  p.factors = reserve((p.stacks * (p.count + p.length) + kGroup) * real_bytes(s));
  p.tile_sums = reserve(p.stacks * tiles_in_stack(s) * sizeof(double));
}

void Plan::take_turns() {
  std::vector<std::vector<int64_t>> members;
  for (int64_t tensor = 0; tensor < request.count; ++tensor) {
    const Kind kind = kind_of(request.updates[tensor], request);
    size_t run = 0;
    while (run < runs.size() && fields(runs[run].kind) != fields(kind)) ++run;
    if (run == runs.size()) runs.push_back({kind, 0, 0}), members.emplace_back();
    members[run].push_back(tensor);
  }
  Turn next{};
  turns.reserve(request.count + 1);
  for (size_t run = 0; run < runs.size(); ++run) {
    runs[run].first = turns.size();
    for (const int64_t tensor : members[run]) {
      next.tensor = tensor;
      turns.push_back(next);
      next.first_item[kChunks] += ceil_div(jobs[tensor].size, kChunk);
      next.first_item[kLineTiles] += line_tiles(jobs[tensor]);
      next.first_item[kBlockTiles] += block_tiles(jobs[tensor]);
    }
    runs[run].last = turns.size();
  }
  turns.push_back(next);
}

int64_t Plan::items(Domain domain, const Run& run) const {
  if (domain == kOnce) return 1;
  if (domain == kTensors) return run.last - run.first;
  return turns[run.last].first_item[domain] - turns[run.first].first_item[domain];
}

Context Plan::context(const Job* readable_jobs, const Turn* readable_turns) const {
  char* workspace = static_cast<char*>(request.workspace.data);
  return {{},
          readable_jobs,
          readable_turns,
          request.count,
          request.clip_groups,
          workspace,
          workspace + scalars_,
          reinterpret_cast<double*>(workspace + chunk_sums_),
          static_cast<double*>(request.sums.data),
          request.rate,
          static_cast<const double*>(request.device_rate.data),
          static_cast<const bool*>(request.found_inf.data),
          static_cast<const float*>(request.loss_scale.data),
          request.measure,
          request.skip_nonfinite};
}

}  // namespace optext
