#include "cuda_runtime.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "cpu/cpu.h"
#include "cuda/cuda.h"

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
bool reversed, capturing, failing;
int launches;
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

cudaError_t simulate_launch(std::function<void()> kernel, unsigned blocks, unsigned threads) {
  if (failing || blocks == 0 || threads > kMostThreads) return cudaErrorLaunchFailure;
  ++launches;
  auto grid = [=] {
    running = &kernel;
    block_size = threads;
    for (unsigned block = 0; block < blocks; ++block) {
      blockIdx = in_order(block, blocks);
      run_block();
    }
  };
  capturing ? graph.push_back(grid) : grid();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// The tests' controls.
extern "C" {
void simulator_reverse(bool on) { reversed = on; }
void simulator_fail(bool on) { failing = on; }
int simulator_launches() { return launches; }
void simulator_capture(bool on) {
  capturing = on;
  if (on) graph.clear();
}
void simulator_replay() {
  for (const auto& grid : graph) grid();
}
}
