#include "cuda_runtime.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx;

namespace {

constexpr unsigned kMostThreads = 256, kWarp = 32;
constexpr size_t kStack = 96 * 1024;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Fibre {
  ucontext_t context;
  bool done;
  const Barrier* waits_at;
  unsigned generation;
  double shuffled;
};

Fibre fibres[kMostThreads];
ucontext_t scheduler;
Barrier block_barrier;
std::map<std::pair<unsigned, unsigned>, Barrier> warp_barriers;
const std::function<void()>* running;
unsigned block_size;
bool reversed, capturing, failing, misaligned;
int launches, uploads, calls, driver = CUDART_VERSION, loads_before_error;
cudaError_t load_error = cudaSuccess;
std::map<const void*, SimulatedKernel> kernels;
std::vector<std::function<void()>> graph;

[[noreturn]] void fail(const char* why) {
  std::fprintf(stderr, "simulator: %s in block %u\n", why, blockIdx.x);
  std::abort();
}

void wait_at(Barrier& barrier, unsigned members) {
  Fibre& self = fibres[threadIdx.x];
  self.waits_at = &barrier;
  self.generation = barrier.generation;
  if (++barrier.arrived == members) barrier = {0, barrier.generation + 1};
  swapcontext(&self.context, &scheduler);
}

// Fibres are kept from block to block, because making one is slow under a sanitizer.
void fibre_main() {
  for (;;) {
    (*running)();
    fibres[threadIdx.x].done = true;
    swapcontext(&fibres[threadIdx.x].context, &scheduler);
  }
}

bool resume(unsigned thread) {
  Fibre& fibre = fibres[thread];
  if (fibre.done || (fibre.waits_at && fibre.waits_at->generation == fibre.generation))
    return false;
  if (!fibre.context.uc_mcontext.fpregs) {
    getcontext(&fibre.context);
    void* stack = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fibre.context.uc_stack = {stack, 0, kStack};
    makecontext(&fibre.context, fibre_main, 0);
    fibre.context.uc_stack = {};  // or ASan would clear this stack's redzones at every switch
  }
  fibre.waits_at = nullptr;
  threadIdx = thread;
  swapcontext(&scheduler, &fibre.context);
  return true;
}

unsigned in_order(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

bool run_warp(unsigned warp) {
  bool moved = false;
  for (unsigned lane = 0; lane < kWarp; ++lane)
    moved |= resume(warp * kWarp + in_order(lane, kWarp));
  return moved;
}

void run_block() {
  for (unsigned thread = 0; thread < block_size; ++thread) fibres[thread].done = false;
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned warp = 0; warp < block_size / kWarp; ++warp) {
      while (run_warp(in_order(warp, block_size / kWarp))) moved = true;
    }
  }
  for (unsigned thread = 0; thread < block_size; ++thread) {
    if (!fibres[thread].done) fail("a thread waits for one that has left");
  }
}

cudaError_t enter_runtime() {
  ++calls;
  return driver / 1000 < CUDART_VERSION / 1000 ? cudaErrorInsufficientDriver : cudaSuccess;
}

}  // namespace

void __syncthreads() { wait_at(block_barrier, block_size); }

double simulate_shuffle(unsigned mask, double value, int distance) {
  const unsigned self = threadIdx.x, partner = self ^ distance;
  if (!(mask >> self % kWarp & mask >> partner % kWarp & 1)) fail("a shuffle leaves its mask");
  Barrier& barrier = warp_barriers[{self / kWarp, mask}];
  fibres[self].shuffled = value;
  wait_at(barrier, __builtin_popcount(mask));
  value = fibres[partner].shuffled;
  wait_at(barrier, __builtin_popcount(mask));
  return value;
}

bool simulate_access(const void* address, size_t bytes) {
  misaligned |= reinterpret_cast<uintptr_t>(address) % bytes != 0;
  return !misaligned;
}

const void* simulate_handle(const void* address, SimulatedKernel kernel) {
  return &kernels.try_emplace(address, kernel).first->second;
}

cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** addresses, size_t,
                             cudaStream_t) {
  const auto& kernel = *static_cast<const SimulatedKernel*>(handle);
  if (const cudaError_t error = enter_runtime()) return error;
  if (failing || grid.x == 0 || block.x > kMostThreads) return cudaErrorLaunchFailure;
  if (kernel.argument_bytes > (driver >= 12010 ? 32764 : 4096)) return cudaErrorNotSupported;
  ++(kernel.argument_bytes > 1024 ? uploads : launches);
  auto run_grid = [=, thread = kernel.bind(addresses)] {
    running = &thread;
    block_size = block.x;
    for (unsigned index = 0; index < grid.x; ++index) {
      blockIdx = in_order(index, grid.x);
      run_block();
    }
  };
  capturing ? graph.push_back(run_grid) : run_grid();
  return std::exchange(misaligned, false) ? cudaErrorMisalignedAddress : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  if (const cudaError_t error = enter_runtime()) return error;
  return loads_before_error-- > 0 ? cudaSuccess : load_error;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return enter_runtime();
}

cudaError_t cudaDriverGetVersion(int* version) {
  enter_runtime();
  *version = driver;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 7 : 5;
  return enter_runtime();
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return enter_runtime();
}

const char* cudaGetErrorString(cudaError_t error) {
  static constexpr const char* kTexts[] = {
      "no error",        "launch failure",  "misaligned address", "driver too old",
      "no kernel image", "unsupported PTX", "out of memory",      "not supported"};
  return kTexts[error];
}

// The tests' controls.
extern "C" {
void simulator_reset() {
  reversed = failing = false;
  driver = CUDART_VERSION;
  load_error = cudaSuccess;
}
void simulator_reverse(bool on) { reversed = on; }
void simulator_fail(bool on) { failing = on; }
void simulator_driver(int version) { driver = version; }
void simulator_fail_loads(cudaError_t error, int after) {
  load_error = error;
  loads_before_error = after;
}
int simulator_launches() { return launches; }
int simulator_uploads() { return uploads; }
int simulator_calls() { return calls; }
void simulator_capture(bool on) {
  capturing = on;
  if (on) graph.clear();
}
void simulator_replay() {
  for (const auto& grid : graph) grid();
}
}
