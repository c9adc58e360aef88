// The registered Paddle op: a second way to the kernels of the Python extension. It is compiled
// against the user's Paddle, and is told the kernels' address when it is loaded.
#include <cstring>
#include <vector>

#include "paddle/extension.h"

#include "core/request.h"

namespace optext {
namespace {

Entry kernels = nullptr;

// The attribute `plan` holds a Preamble and then a Row for each update, as 64-bit words.
// A tensor is named by its index in `written` followed by `read`; -1 means absent.
struct Preamble {
  int64_t sums, device_rate, found_inf, loss_scale;
  int64_t clip_groups, measure, skip_nonfinite, tracks, first_stage, last_stage;
  double rate;
};

struct Row {
  int64_t tensors[kRoles];
  Settings settings;
};

Dtype dtype_of(paddle::DataType dtype) {
  using From = paddle::DataType;
  static constexpr std::pair<From, Dtype> kKnown[] = {
      {From::FLOAT32, Dtype::kFloat32}, {From::FLOAT64, Dtype::kFloat64},
      {From::FLOAT16, Dtype::kFloat16}, {From::BFLOAT16, Dtype::kBfloat16},
      {From::INT8, Dtype::kInt8},       {From::UINT8, Dtype::kUint8},
      {From::INT16, Dtype::kInt16},     {From::INT64, Dtype::kInt64},
      {From::BOOL, Dtype::kBool}};
  for (const auto& [from, to] : kKnown) {
    if (from == dtype) return to;
  }
  return Dtype::kOther;
}

Memory memory_of(const paddle::Place& place) {
  if (place.GetType() == phi::AllocationType::CPU) return Memory::kCpu;
  if (place.GetType() == phi::AllocationType::GPU) return Memory::kCuda;
  return place.GetType() == phi::AllocationType::GPUPINNED ? Memory::kCudaPinned : Memory::kOther;
}

View view_of(const paddle::Tensor& tensor) {
  View view;
  view.dtype = Dtype::kOther;
  if (!tensor.is_dense_tensor()) return view;
  const std::vector<int64_t> shape = tensor.shape();
  view.set_shape(shape.data(), shape.size());
  view.dtype = dtype_of(tensor.dtype());
  if (view.size == 0 || !tensor.initialized()) return view;
  view.data = const_cast<void*>(tensor.data());
  view.contiguous = true;  // Paddle makes a custom op's inputs so, and Python checks it before
  view.memory = memory_of(tensor.place());
  view.device = view.memory == Memory::kCuda ? tensor.place().GetDeviceId() : 0;
  return view;
}

void fused_step(std::vector<paddle::Tensor>& written, const std::vector<paddle::Tensor>& read,
                const std::vector<int64_t>& plan) {
  PD_CHECK(kernels, "the op was loaded without paddle_opt_ext's kernels");
  const size_t bytes = plan.size() * sizeof(int64_t);
  PD_CHECK(bytes >= sizeof(Preamble) && (bytes - sizeof(Preamble)) % sizeof(Row) == 0,
           "the op is stale: run `python -m paddle_opt_ext build-op`");
  Preamble preamble;
  std::memcpy(&preamble, plan.data(), sizeof preamble);
  auto view = [&](int64_t index) {
    if (index < 0) return View{};
    const auto position = static_cast<size_t>(index);
    return view_of(position < written.size() ? written[position]
                                             : read.at(position - written.size()));
  };

  std::vector<Update> updates((bytes - sizeof(Preamble)) / sizeof(Row));
  const char* rows = reinterpret_cast<const char*>(plan.data()) + sizeof(Preamble);
  for (size_t i = 0; i < updates.size(); ++i) {
    Row row;
    std::memcpy(&row, rows + i * sizeof(Row), sizeof row);
    for (int role = 0; role < kRoles; ++role) updates[i].views[role] = view(row.tensors[role]);
    updates[i].settings = row.settings;
  }

  Request request{};
  request.updates = updates.data();
  request.count = updates.size();
  request.clip_groups = preamble.clip_groups;
  request.sums = view(preamble.sums);
  request.rate = preamble.rate;
  request.device_rate = view(preamble.device_rate);
  request.found_inf = view(preamble.found_inf);
  request.loss_scale = view(preamble.loss_scale);
  request.measure = preamble.measure;
  request.skip_nonfinite = preamble.skip_nonfinite;
  request.tracks = preamble.tracks;
  request.first_stage = preamble.first_stage;
  request.last_stage = preamble.last_stage;
  const paddle::Tensor& sums = written.at(preamble.sums);
#ifdef PADDLE_WITH_CUDA
  if (request.sums.memory == Memory::kCuda) request.stream = sums.stream();
#endif

  Outcome outcome;
  kernels(&request, &outcome);
  if (outcome.status == Outcome::kNeedsWorkspace) {
    // From Paddle's pool, which reuses it in stream order.
    const paddle::Tensor workspace =
        paddle::empty({outcome.workspace_bytes}, paddle::DataType::UINT8, sums.place());
    request.workspace = view_of(workspace);
    kernels(&request, &outcome);
  }
  PD_CHECK(outcome.status == Outcome::kDone, outcome.message, " (update ", outcome.tensor, ")");
}

}  // namespace
}  // namespace optext

extern "C" __attribute__((visibility("default"))) void paddle_opt_ext_connect(optext::Entry entry) {
  optext::kernels = entry;
}

PD_BUILD_OP(paddle_opt_ext_step)
    .Inputs({paddle::Vec("Written"), paddle::Vec("Read")})
    .Outputs({paddle::Vec("WrittenOut")})
    .Attrs({"plan: std::vector<int64_t>"})
    .SetInplaceMap({{paddle::Vec("Written"), paddle::Vec("WrittenOut")}})
    .SetKernelFn(PD_KERNEL(optext::fused_step));
