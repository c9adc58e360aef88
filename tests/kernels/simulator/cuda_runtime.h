// Just enough of CUDA to run the real kernel source on the host. Each thread is a fibre that runs
// until it has to wait. Warps run one after another, each as far as it can get, which is the order
// most likely to expose a missing barrier.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __CUDA_ARCH_LIST__ 800
#define CUDART_VERSION 12040

struct dim3 {
  dim3(unsigned extent = 0) : x(extent) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx;

struct uint2 {
  uint32_t x, y;
};
struct uint4 {
  uint32_t x, y, z, w;
};

using cudaStream_t = void*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorMisalignedAddress,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorMemoryAllocation,
  cudaErrorNotSupported
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
struct cudaFuncAttributes {};

void __syncthreads();
cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** addresses, size_t,
                             cudaStream_t);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* handle);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

double simulate_shuffle(unsigned mask, double value, int distance);

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return static_cast<T>(simulate_shuffle(mask, value, distance));
}

// As on a GPU, an access that is not aligned to its size does not happen, and fails the kernel.
bool simulate_access(const void* address, size_t bytes);

template <class T>
T load_wide(const T* source) {
  T value{};
  if (simulate_access(source, sizeof(T))) value = *source;
  return value;
}

template <class T>
void store_wide(T* target, T value) {
  if (simulate_access(target, sizeof(T))) *target = value;
}

struct SimulatedKernel {
  size_t argument_bytes;
  std::function<std::function<void()>(void** addresses)> bind;
};
const void* simulate_handle(const void* address, SimulatedKernel kernel);

// As on a GPU, the arguments are copied at the launch.
template <class... Arguments>
const void* handle_of(void (*kernel)(Arguments...)) {
  auto bind = [kernel](void** addresses) -> std::function<void()> {
    auto next = [&] { return *addresses++; };
    const std::tuple<Arguments...> copies{*static_cast<Arguments*>(next())...};
    return [=] { std::apply(kernel, copies); };
  };
  return simulate_handle(reinterpret_cast<const void*>(kernel), {(sizeof(Arguments) + ...), bind});
}
