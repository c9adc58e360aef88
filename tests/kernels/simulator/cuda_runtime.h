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
#define CUDART_VERSION 11080  // whose small kernel arguments make a batch need several uploads

struct dim3 {
  dim3(unsigned extent = 0) : x(extent) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

void __syncthreads();
double simulate_shuffle(unsigned mask, double value, int distance);
cudaError_t simulate_launch(std::function<void()> kernel, unsigned blocks, unsigned threads);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status);

inline const char* cudaGetErrorString(cudaError_t) { return "simulated failure"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return static_cast<T>(simulate_shuffle(mask, value, distance));
}

// As on a GPU, the arguments are copied at the launch.
template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void** addresses,
                             size_t, cudaStream_t) {
  auto next = [&] { return *addresses++; };
  const std::tuple<Arguments...> copies{*static_cast<Arguments*>(next())...};
  return simulate_launch([=] { std::apply(kernel, copies); }, grid.x, block.x);
}
