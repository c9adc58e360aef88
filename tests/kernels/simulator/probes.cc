// Kernels that do wrong on purpose, to show that the simulator notices.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "core/plan.h"
#include "cuda/lanes.h"

namespace {

template <class T>
void move_pack(const T* source, T* target) {
  optext::write(target, optext::read(source));
}

template <class T>
const char* launch_move(void* source, void* target) {
  void* arguments[] = {&source, &target};
  return cudaGetErrorString(
      cudaLaunchKernel(handle_of(move_pack<T>), 1, 32, arguments, 0, nullptr));
}

}  // namespace

// Moves one whole pack with the product's wide accesses, and returns CUDA's verdict.
extern "C" const char* simulator_move_pack(int element_bytes, void* source, void* target) {
  if (element_bytes == 1) return launch_move<int8_t>(source, target);
  return element_bytes == 2 ? launch_move<int16_t>(source, target)
                            : launch_move<float>(source, target);
}
