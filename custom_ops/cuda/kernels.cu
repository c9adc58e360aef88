// One kernel for each pass, and one launch of it for all tensors.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "cuda/cuda.h"
#include "cuda/lanes.h"
#include "core/passes.h"

namespace optext {
namespace {

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check would report it again
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(error));
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, cudaStream_t stream,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the step is too large for one launch");
  void* addresses[] = {&arguments...};
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads), addresses, 0,
                         stream),
        "launch a kernel");
}

// float64 has kernels of its own, because it needs twice the registers.
template <class Pass, class Real>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 2 : 1)
    pass_kernel(const Context context) {
  run_item<Pass, Real>(context, blockIdx.x);
}

// The jobs reach the device as kernel arguments. Unlike a copy from host memory, that never
// waits, needs no pinned buffer, and is recorded by value in a CUDA graph.
// Only from CUDA 13 on do all supported cards and drivers take arguments above 4 KB.
struct Parcel {
  static constexpr int64_t kWords = (CUDART_VERSION >= 13000 ? 32000 : 4000) / sizeof(uint64_t);
  uint64_t words[kWords];
};

__global__ void __launch_bounds__(kThreads)
    upload_kernel(const Parcel parcel, uint64_t* target, int64_t words) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < words) target[index] = parcel.words[index];
}

void upload(const std::vector<Job>& jobs, void* target, cudaStream_t stream) {
  static_assert(sizeof(Job) % sizeof(uint64_t) == 0);
  const int64_t total = jobs.size() * sizeof(Job) / sizeof(uint64_t);
  Parcel parcel{};
  for (int64_t done = 0; done < total; done += Parcel::kWords) {
    const int64_t words = std::min(Parcel::kWords, total - done);
    std::memcpy(parcel.words, reinterpret_cast<const char*>(jobs.data()) + done * sizeof(uint64_t),
                words * sizeof(uint64_t));
    launch(upload_kernel, ceil_div(words, kThreads), stream, parcel,
           static_cast<uint64_t*>(target) + done, words);
  }
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (device_ != previous_) check(cudaSetDevice(device_), "switch to the tensors' device");
  }
  ~OnDevice() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

struct Launcher {
  template <class Pass>
  void operator()(Pass) const {
    const int64_t items = Pass::kOver == kOnce ? 1 : plan.first_item(Pass::kOver, context.count);
    launch(pass_kernel<Pass, float>, items, stream, context);
    if constexpr (Pass::kOver != kOnce) {
      if (plan.has_double) launch(pass_kernel<Pass, double>, items, stream, context);
    }
  }

  const Plan& plan;
  Context context;
  cudaStream_t stream;
};

}  // namespace

void cuda::run(const Plan& plan) {
  const Request& request = plan.request;
  const OnDevice device(request.sums.device);
  const auto stream = static_cast<cudaStream_t>(request.stream);
  upload(plan.jobs, request.workspace.data, stream);
  const Launcher launcher{plan, plan.context(static_cast<Job*>(request.workspace.data)), stream};
  decide_step(plan, launcher);
  take_step(plan, launcher);
}

bool cuda::is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace optext
