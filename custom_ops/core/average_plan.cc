#include "core/average_plan.h"

#include <algorithm>
#include <optional>

#include "core/check.h"

namespace optext {
namespace {

bool is_copied(Dtype dtype) { return dtype >= Dtype::kInt8 && dtype < Dtype::kOther; }

std::optional<Weights> format_of(const AverageRow& row) {
  static constexpr struct {
    Dtype tensor, master;
    Weights format;
  } kFormats[] = {{Dtype::kFloat32, Dtype::kAbsent, Weights::kFloat32},
                  {Dtype::kFloat64, Dtype::kAbsent, Weights::kFloat64},
                  {Dtype::kFloat16, Dtype::kAbsent, Weights::kFloat16},
                  {Dtype::kBfloat16, Dtype::kAbsent, Weights::kBfloat16},
                  {Dtype::kFloat16, Dtype::kFloat32, Weights::kFloat16Master},
                  {Dtype::kBfloat16, Dtype::kFloat32, Weights::kBfloat16Master},
                  {Dtype::kBfloat16, Dtype::kInt16, Weights::kSplit32},
                  {Dtype::kBfloat16, Dtype::kInt8, Weights::kSplit24}};
  for (const auto& known : kFormats) {
    if (row.tensor.dtype == known.tensor && row.master.dtype == known.master) return known.format;
  }
  return std::nullopt;
}

AverageJob checked_job(const AverageRow& row, const View& home, int64_t index) {
  const Dtype dtype = row.tensor.dtype;
  const bool copied = is_copied(dtype), has_master = row.master.dtype != Dtype::kAbsent;
  const std::optional<Weights> format = format_of(row);
  if (!format && has_master) throw Refusal(index, "the master's dtype does not fit the tensor's");
  if (!format && !copied) throw Refusal(index, "the tensor is not a dense tensor of real numbers");
  if (row.average.shape_hash != row.tensor.shape_hash) {
    throw Refusal(index, "the average has another shape than the tensor");
  }
  if (has_master && row.master.shape_hash != row.tensor.shape_hash) {
    throw Refusal(index, "the master has another shape than the tensor");
  }

  const int64_t size = row.tensor.size;
  const Dtype stored = copied || dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
  check_view(row.average, {"average", stored, size}, home, index);
  check_view(row.tensor, {"tensor", dtype, size}, home, index);
  check_view(row.master, {"master", row.master.dtype, size}, home, index);

  auto is_aligned = [](const View& view) {
    return reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  };
  AverageJob job{};
  job.average = row.average.data;
  job.tensor = row.tensor.data;
  job.master = row.master.data;
  job.size = copied ? size * bytes_of(dtype) : size;
  job.format = format.value_or(Weights{});
  job.is_copied = copied;
  job.aligned = is_aligned(row.average) && is_aligned(row.tensor) && is_aligned(row.master);
  return job;
}

// Tensors that are only read may share memory. An average that shared any would be a data race.
void check_overlap(const std::vector<AverageRow>& rows) {
  struct Range {
    uintptr_t begin, end;
    int64_t row;
    bool is_written;
  };
  std::vector<Range> ranges;
  ranges.reserve(3 * rows.size());
  for (int64_t index = 0; index < static_cast<int64_t>(rows.size()); ++index) {
    const AverageRow& row = rows[index];
    for (const View* view : {&row.average, &row.tensor, &row.master}) {
      const auto begin = reinterpret_cast<uintptr_t>(view->data);
      const uintptr_t end = begin + view->size * bytes_of(view->dtype);
      if (end > begin) ranges.push_back({begin, end, index, view == &row.average});
    }
  }
  std::sort(ranges.begin(), ranges.end(),
            [](const Range& a, const Range& b) { return a.begin < b.begin; });

  constexpr const char* kShared = "the average shares memory with another tensor";
  uintptr_t furthest_end = 0;
  Range last_written{};
  for (const Range& range : ranges) {
    if (range.is_written && range.begin < furthest_end) throw Refusal(range.row, kShared);
    if (range.begin < last_written.end) throw Refusal(last_written.row, kShared);
    if (range.is_written) last_written = range;
    furthest_end = std::max(furthest_end, range.end);
  }
}

}  // namespace

AveragePlan::AveragePlan(const AverageRequest& request) : factors(request.factors) {
  jobs.reserve(request.rows.size());
  int64_t index = 0;
  for (const AverageRow& row : request.rows) {
    if (jobs.empty()) home = row.average;
    AverageJob job = checked_job(row, home, index++);
    if (job.size == 0) continue;
    job.first_chunk = chunks;
    chunks += ceil_div(job.size, kChunk);
    jobs.push_back(job);
  }
  check_overlap(request.rows);
}

}  // namespace optext
