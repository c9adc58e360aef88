// Calls into CUDA's runtime, with its errors as exceptions.
#pragma once

namespace optext {
namespace {

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check would report it again
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(error));
}

// Before CUDA 12.5 the runtime takes a kernel only in this form. The simulator has its own.
#ifdef __CUDACC__
template <class... Arguments>
const void* handle_of(void (*kernel)(Arguments...)) {
  return reinterpret_cast<const void*>(kernel);
}
#endif

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, cudaStream_t stream,
            Arguments... arguments) {
  void* addresses[] = {&arguments...};
  check(cudaLaunchKernel(handle_of(kernel), dim3(static_cast<unsigned>(blocks)), dim3(kThreads),
                         addresses, 0, stream),
        "launch a kernel");
}

// CUDA loads a kernel when it is first asked about it, and that can fail.
cudaError_t load_kernel(const void* handle) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, handle);
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "ask for the driver's version");
  return version;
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

}  // namespace
}  // namespace optext
