// Checks every address for dtype, size, contiguity, place and overlap, in the step that uses it:
// Paddle's wrappers swap storage between steps.
#include <algorithm>
#include <array>
#include <tuple>

#include "core/check.h"
#include "core/plan.h"

namespace optext {
namespace {

// Called only to refuse.
std::string name_of(int role, const Settings& s) {
  static constexpr const char* kNames[] = {"parameter", "gradient", "master weight", "step count"};
  if (role < kFirstBuffer) return kNames[role];
  const Declaration& rule = *declaration_of(s.rule);
  const int place = (role - kFirstBuffer) / 2, buffer = rule.buffers_in_use(s).in_place(place);
  const char* name = rule.names[buffer < 0 ? place : buffer];
  return std::string(name ? name : "unused buffer") + ((role - kFirstBuffer) % 2 ? " scale" : "");
}

struct DtypeFacts {
  const char* name;
  int64_t bytes;
};

const DtypeFacts& facts(Dtype dtype) {
  static constexpr DtypeFacts kTable[] = {
      {"absent", 1}, {"float32", 4}, {"float64", 8}, {"float16", 2}, {"bfloat16", 2}, {"int8", 1},
      {"uint8", 1},  {"int16", 2},   {"int64", 8},   {"bool", 1},    {"int32", 4},    {"other", 1}};
  return kTable[static_cast<int>(dtype)];
}

// The dtypes of a parameter and of its master.
std::pair<Dtype, Dtype> dtypes_of(Weights weights) {
  switch (weights) {
    case Weights::kFloat32:
      return {Dtype::kFloat32, Dtype::kAbsent};
    case Weights::kFloat64:
      return {Dtype::kFloat64, Dtype::kAbsent};
    case Weights::kFloat16:
      return {Dtype::kFloat16, Dtype::kAbsent};
    case Weights::kFloat16Master:
      return {Dtype::kFloat16, Dtype::kFloat32};
    case Weights::kBfloat16Master:
      return {Dtype::kBfloat16, Dtype::kFloat32};
    case Weights::kSplit32:
      return {Dtype::kBfloat16, Dtype::kInt16};
    case Weights::kSplit24:
      return {Dtype::kBfloat16, Dtype::kInt8};
    default:
      return {Dtype::kBfloat16, Dtype::kAbsent};
  }
}

struct Checker {
  const View& home;  // every tensor must be where this one is
  int64_t index;

  [[noreturn]] void refuse(const std::string& what, const std::string& fault) const {
    throw Refusal(index, "the " + what + " " + fault);
  }

  // `what()` is the tensor's name.
  template <class Name>
  void expect(const View& view, Name what, Dtype dtype, int64_t size) const {
    if (view.dtype != dtype) {
      refuse(what(),
             std::string("is ") + facts(view.dtype).name + ", expected " + facts(dtype).name);
    }
    if (dtype == Dtype::kAbsent) return;
    if (view.size != size) {
      refuse(what(),
             "has " + std::to_string(view.size) + " elements, expected " + std::to_string(size));
    }
    if (size == 0) return;
    if (!view.data) refuse(what(), "has no dense storage");
    if (!view.contiguous) refuse(what(), "is not contiguous");
    if (reinterpret_cast<uintptr_t>(view.data) & (facts(dtype).bytes - 1)) {
      refuse(what(), "is not aligned to its dtype");
    }
    // A GPU reads and writes pinned host memory in place, which is how offloading works.
    const bool offloaded = home.memory == Memory::kCuda && view.memory == Memory::kCudaPinned;
    if (!offloaded && (view.memory != home.memory || view.device != home.device)) {
      refuse(what(), "is on another device than the rest of the step");
    }
  }

  void expect_if_there(const View& view, const char* what, Dtype dtype, int64_t size = 1) const {
    if (view.dtype != Dtype::kAbsent) expect(view, [&] { return what; }, dtype, size);
  }

  void expect_blocks(const Settings& s, int64_t size) const {
    const int64_t period = s.heads * s.head_width + s.singles;
    const bool pattern_fits = s.heads >= 0 && s.singles >= 0 && s.head_width > 0 && period > 0 &&
                              s.lines > 0 && s.lines % period == 0 && s.stacks > 0;
    const bool lines_fit =
        s.first_line >= 0 && s.local_lines >= (size > 0) && s.first_line + s.local_lines <= s.lines;
    auto stacks_fit = [&] {
      const bool is_whole = s.first_column == 0 && size % s.stack_size == 0;
      return s.by_column && s.stack_size > 0 && s.stack_size % s.local_lines == 0 &&
             (s.width ? s.width == s.local_lines : is_whole) && s.first_column >= 0 &&
             s.first_column < s.stack_size && s.first_stack >= 0 &&
             s.first_stack + ceil_div(s.first_column + size, s.stack_size) <= s.stacks;
    };
    auto elements_fit = [&] {
      if (s.stack_size != 0) return stacks_fit();
      if (s.stacks != 1 || s.first_stack != 0) return false;
      if (s.width == 0) return s.first_column == 0 && size % s.local_lines == 0;
      return s.first_column >= 0 && s.first_column < s.width &&
             s.local_lines == (s.by_column ? s.width : ceil_div(s.first_column + size, s.width));
    };
    if (!pattern_fits || !lines_fit || (size > 0 && !elements_fit())) {
      refuse("partition", "does not fit the parameter");
    }
  }

  // For a factored rule, whose blocks have been checked.
  void expect_rows(const Settings& s, int64_t size) const {
    const bool is_plain = s.by_column && blocks_in_stack(s) == s.rows + s.lines && s.rows > 0;
    auto rows_fit = [&] {
      return s.stack_size > 0 && s.first_row >= 0 &&
             s.first_row + s.stack_size / s.local_lines <= s.rows;
    };
    if (!is_plain || (size > 0 && !rows_fit())) refuse("partition", "does not fit the parameter");
    // The kernels count them in 32 bits, and up to a matrix past the end.
    if (s.stacks * blocks_in_stack(s) > INT32_MAX / 4) {
      refuse("partition", "has too many rows and columns");
    }
  }

  void expect_buffer_choice(const Declaration& rule, const Settings& s, BuffersInUse in_use) const {
    int count = 0;
    bool is_declared = true;
    for (int i = 0; i < kMostBuffers; ++i) {
      count += in_use.has[i];
      is_declared &= in_use.has[i] ? rule.buffers[i] != kNoBuffer : i >= rule.required;
    }
    if (!is_declared || count != s.buffers) refuse("rule", "has another number of buffers");
    if (s.caution && rule.caution == kNoCaution) {
      refuse("rule", "has no momentum, which caution needs");
    }
    if (rule.objection && rule.objection(s)) refuse("rule", rule.objection(s));
  }

  void expect_update(const Update& update, int64_t clip_groups) const {
    const Settings& s = update.settings;
    const View* views = update.views;
    const int64_t size = views[kParam].size;
    const Declaration* rule = declaration_of(s.rule);
    if (!rule) refuse("rule", "is unknown to these kernels");
    auto expect_role = [&](int role, Dtype dtype, int64_t count) {
      expect(views[role], [&] { return name_of(role, s); }, dtype, count);
    };
    auto expect_elementwise = [&](int role, Dtype dtype) {
      expect_role(role, dtype, size);
      if (dtype != Dtype::kAbsent && views[role].shape_hash != views[kParam].shape_hash) {
        refuse(name_of(role, s), "has another shape than the parameter");
      }
    };
    const Dtype real = s.weights == Weights::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
    auto expect_buffer = [&](int role, Buffer buffer) {
      const bool scaled =
          s.moments == Moments::kInt8 && (buffer == kSigned || buffer == kNonnegative);
      expect_role(role + 1, scaled ? Dtype::kBfloat16 : Dtype::kAbsent, ceil_div(size, kGroup));
      if (buffer == kNoBuffer) return expect_role(role, Dtype::kAbsent, 0);
      if (buffer == kForBlocks) return expect_role(role, real, s.stacks * blocks_in_stack(s));
      if (scaled) return expect_elementwise(role, buffer == kSigned ? Dtype::kInt8 : Dtype::kUint8);
      expect_elementwise(role, s.moments == Moments::kBfloat16 ? Dtype::kBfloat16 : real);
    };

    const auto [param, master] = dtypes_of(s.weights);
    expect_role(kParam, param, size);
    const Dtype grad = views[kGrad].dtype;
    if (grad < Dtype::kFloat32 || grad > Dtype::kBfloat16) {
      refuse("gradient", "is not a dense floating-point tensor");
    }
    expect_elementwise(kGrad, grad);
    expect_elementwise(kMaster, master);
    if (s.padding < 0 || s.padding > size) refuse("padding", "does not fit the parameter");
    const bool is_factored = rule->needs == kRowsAndColumns;
    if (is_factored || rule->needs == kBlockMeans) expect_blocks(s, size - s.padding);
    if (is_factored) expect_rows(s, size - s.padding);
    if (s.rows && !is_factored) refuse("rule", "is not factored");
    if (s.adapt && rule->needs != kLayerNorms) refuse("rule", "has no trust ratio");
    if (real == Dtype::kFloat64 && s.moments != Moments::kFull) refuse("moments", "need float64");
    const BuffersInUse in_use = rule->buffers_in_use(s);
    expect_buffer_choice(*rule, s, in_use);
    const Dtype direction = rule->needs == kOrthogonal ? views[kDirection].dtype : Dtype::kAbsent;
    if (direction != Dtype::kAbsent) expect_role(kDirection, real, size);
    for (int place = 0; place < kMostBuffers; ++place) {
      const int role = kFirstBuffer + 2 * place;
      if (role == kDirection && direction != Dtype::kAbsent) continue;
      expect_buffer(role, place < s.buffers ? rule->buffers[in_use.in_place(place)] : kNoBuffer);
    }
    expect_role(kStep, Dtype::kInt64, 1);
    if (s.clip_group < 0 || s.clip_group >= clip_groups) refuse("clip group", "is out of range");
  }
};

// Two written tensors that share memory would be a data race.
void check_overlap(const Request& request) {
  using Range = std::tuple<uintptr_t, uintptr_t, int64_t>;  // begin, end, tensor * kRoles + role
  // Sorting is the costly part, and addresses rarely move from one step to the next. A program may
  // have a few optimizers that take turns.
  thread_local std::vector<Range> ranges;
  thread_local std::array<std::vector<Range>, 4> known_disjoint;
  ranges.clear();
  for (int64_t index = 0; index < request.count; ++index) {
    for (int role = 0; role < kRoles; ++role) {
      const View& view = request.updates[index].views[role];
      if (role == kGrad || view.size == 0) continue;
      const auto begin = reinterpret_cast<uintptr_t>(view.data);
      ranges.emplace_back(begin, begin + view.size * facts(view.dtype).bytes,
                          index * kRoles + role);
    }
  }
  if (std::count(known_disjoint.begin(), known_disjoint.end(), ranges)) return;
  std::vector<Range> sorted = ranges;
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 1; i < sorted.size(); ++i) {
    const auto [begin, end, owner] = sorted[i];
    if (begin < std::get<1>(sorted[i - 1])) {
      const std::string name = name_of(owner % kRoles, request.updates[owner / kRoles].settings);
      throw Refusal(owner / kRoles,
                    "the " + name + " shares memory with another tensor that the step writes");
    }
  }
  std::rotate(known_disjoint.begin(), known_disjoint.begin() + 1, known_disjoint.end());
  known_disjoint.back().swap(ranges);
}

}  // namespace

int64_t bytes_of(Dtype dtype) { return facts(dtype).bytes; }

void check_view(const View& view, const Expected& expected, const View& home, int64_t index) {
  Checker{home, index}.expect(view, [&] { return expected.name; }, expected.dtype, expected.size);
}

void check_request(const Request& request) {
  Checker checker{request.sums, -1};
  if (request.clip_groups < 1) checker.refuse("number of clip groups", "is below 1");
  if (request.tracks && !request.measure) checker.refuse("step", "tracks without measuring");
  checker.expect(
      request.sums, [] { return "buffer for sums"; }, Dtype::kFloat64, request.sums.size);
  checker.expect_if_there(request.workspace, "workspace", Dtype::kUint8, request.workspace.size);
  if (reinterpret_cast<uintptr_t>(request.workspace.data) % 16 != 0) {
    checker.refuse("workspace", "is not aligned");
  }
  checker.expect_if_there(request.device_rate, "learning rate", Dtype::kFloat64);
  checker.expect_if_there(request.found_inf, "found_inf flag", Dtype::kBool);
  checker.expect_if_there(request.loss_scale, "loss scale", Dtype::kFloat32);
  for (checker.index = 0; checker.index < request.count; ++checker.index) {
    checker.expect_update(request.updates[checker.index], request.clip_groups);
  }
  check_overlap(request);
}

}  // namespace optext
