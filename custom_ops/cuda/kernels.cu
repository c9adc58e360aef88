// One kernel for each pass and combination of formats, and one launch of it for all such tensors.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <set>
#include <type_traits>
#include <utility>

#include "cuda/cuda.h"
#include "cuda/lanes.h"
#include "cuda/runtime.h"
#include "cuda/upload.h"
#include "core/step.h"
#include "cuda/average.h"

namespace optext {
namespace {

// If it tracks, it reads back the weights, so that their change is the one that their format kept.
template <class Rule, class Real, class Body>
OPTEXT_INLINE void sweep_chunk(const Item& item, Access access, uint64_t, Body body) {
  const bool tracks = item.kind.tracks && access.writes_weight;
  double weights = 0, changes = 0;  // no SquareSums, since a pass that writes has no second round
  // The addresses are read anew for each pack, from cache. Keeping them would take 14 registers.
  Operands<Real>(item).sweep(item.begin(), item.end(), team(), [&](auto at) {
    const Operands<Real> tensor(item);
    const auto before = tracks ? tensor.weight(at) : Pack<Real, decltype(at)>{};
    body(tensor, at);
    if (!tracks) return;
    const auto after = tensor.weight(at);
    OPTEXT_UNROLL
    for (int k = 0; k < at.kParts; ++k) {
      const double weight = before[k], change = after[k] - before[k];
      weights += weight * weight;
      changes += change * change;
    }
  });
  if (tracks) item.report(0, weights), item.report(1, changes);
}

// Three blocks on a multiprocessor hide the memory's latency, and leave a thread 80 registers.
// The general kernels need more, and float64 twice as many.
template <class Real, class V>
constexpr int kBlocksAtOnce = sizeof(Real) == 8            ? 1
                              : std::is_same_v<V, General> ? 2
                                                           : 3;

template <class Pass, class Real, class V>
__global__ void __launch_bounds__(kThreads, (kBlocksAtOnce<Real, V>))
    pass_kernel(const Context context) {
  run_item<Pass, Real>(context, V::narrow(context.run.kind), blockIdx.x);
}

using Kernel = void (*)(Context);

struct Kernels {
  template <class Pass, class Real, class V>
  static Kernel code() {
    return pass_kernel<Pass, Real, V>;
  }

  // A gradient is float32 or has its parameter's dtype. Other pairs are left to General.
  template <Reads kReads, Weights kWeights, Dtype kOwn, class Visit>
  static void for_each_state(Visit visit) {
    auto with = [&](auto grad) {
      constexpr Dtype kGrad = decltype(grad)::value;
      visit(Variant<kReads, kGrad, kWeights, Moments::kFull>{});
      if constexpr (kReads == kEverything) {
        visit(Variant<kReads, kGrad, kWeights, Moments::kBfloat16>{});
        visit(Variant<kReads, kGrad, kWeights, Moments::kInt8>{});
      }
    };
    if constexpr (kReads == kDirectionOnly) {
      visit(Variant<kReads, kAnyGrad, kWeights>{});
    } else if constexpr (kReads == kStoredState) {
      visit(Variant<kReads, kAnyGrad, kWeights, Moments::kFull>{});
    } else {
      with(std::integral_constant<Dtype, Dtype::kFloat32>{});
      with(std::integral_constant<Dtype, kOwn>{});
    }
  }

  template <Reads kReads, class Visit>
  static void for_each_variant(Visit visit) {
    if constexpr (kReads == kRawGradient || kReads == kGradient) {
      for_each_gradient<kReads>(visit);
    } else if constexpr (kReads != kNoElements) {
      for_each_state<kReads, Weights::kFloat32, Dtype::kFloat32>(visit);
      for_each_state<kReads, Weights::kFloat16, Dtype::kFloat16>(visit);
      for_each_state<kReads, Weights::kFloat16Master, Dtype::kFloat16>(visit);
      for_each_state<kReads, Weights::kBfloat16, Dtype::kBfloat16>(visit);
      for_each_state<kReads, Weights::kBfloat16Master, Dtype::kBfloat16>(visit);
      for_each_state<kReads, Weights::kSplit32, Dtype::kBfloat16>(visit);
      for_each_state<kReads, Weights::kSplit24, Dtype::kBfloat16>(visit);
      for_each_state<kReads, Weights::kStochastic, Dtype::kBfloat16>(visit);
    }
  }
};

struct Launch {
  Kernel kernel;
  int64_t blocks;
  Run run;
};

std::vector<Launch> launches_of(const Plan& plan) {
  std::vector<Launch> launches;
  auto add = [&](auto pass, const Run& run) {
    using Pass = decltype(pass);
    const int64_t blocks = plan.items(Pass::kOver, run);
    if (blocks > INT32_MAX) throw std::runtime_error("the step is too large for one launch");
    if (blocks > 0) launches.push_back({code_for<Kernels, Pass>(run.kind), blocks, run});
  };
  decide_step(plan, add);
  for (const Run& run : plan.runs) take_step(plan, run, add);
  close_step(plan, add);
  return launches;
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void cuda::run(const Plan& plan) {
  const Request& request = plan.request;
  const OnDevice device(request.sums.device);
  const auto stream = static_cast<cudaStream_t>(request.stream);
  const std::vector<Launch> launches = launches_of(plan);
  // A kernel that failed to load later would leave half a step behind.
  thread_local std::set<std::pair<int, const void*>> loaded;
  for (const Launch& each : launches) {
    const std::pair key(request.sums.device, handle_of(each.kernel));
    if (loaded.count(key)) continue;
    check(load_kernel(key.second), "load a kernel");
    loaded.insert(key);
  }

  if (!request.has_table) upload(plan, stream);
  const auto* jobs = static_cast<const Job*>(request.workspace.data);
  Context context = plan.context(jobs, reinterpret_cast<const Turn*>(jobs + request.count));
  for (const Launch& each : launches) {
    context.run = each.run;
    launch(each.kernel, each.blocks, stream, context);
  }
}

std::string cuda::obstacle(int number) {
  const std::string built = "CUDA " + version_text(CUDART_VERSION);
  const int driver = driver_version();
  if (driver == 0) return "there is no NVIDIA driver";
  const std::string too_old = "the driver is for CUDA " + version_text(driver) +
                              ", too old for kernels built with " + built;
  // A driver runs the machine code of any toolkit with its major version.
  if (driver / 1000 < CUDART_VERSION / 1000) return too_old;
  try {
    const OnDevice device(number);
    const cudaError_t error = load_kernel(handle_of(code_for<Kernels, Decide>({})));
    if (error == cudaSuccess) return "";
    cudaGetLastError();
    if (error == cudaErrorUnsupportedPtxVersion) return too_old + " for another card";
    int major = 0, minor = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, number),
          "see the card");
    check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, number),
          "see the card");
    std::string has;
    for (const int architecture : kArchitectures) has += " sm_" + std::to_string(architecture / 10);
    return "this card is sm_" + std::to_string(10 * major + minor) + ", and the kernels built for" +
           has + " do not load on it (" + cudaGetErrorString(error) + ")";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

bool cuda::is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace optext
