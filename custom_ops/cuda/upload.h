// The table of a step reaches the device as kernel arguments. Unlike a copy from host memory, that
// never waits, needs no pinned buffer, and is recorded by value in a CUDA graph.
#pragma once

namespace optext {
namespace {

// Arguments above 4 KB need a toolkit and a driver of CUDA 12.1, and sm_70.
constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};  // in rising order
constexpr int kLargeSince = 12010;
constexpr int64_t kFewWords = 4064 / sizeof(uint64_t);
constexpr int64_t kManyWords = CUDART_VERSION >= kLargeSince && kArchitectures[0] >= 700
                                   ? 32736 / sizeof(uint64_t)
                                   : kFewWords;

template <int64_t kWords>
struct Argument {
  uint64_t words[kWords];
};

template <int64_t kWords>
__global__ void __launch_bounds__(kThreads)
    upload_kernel(const Argument<kWords> source, uint64_t* target, int64_t words) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < words) target[index] = source.words[index];
}

// Returns how many of the words it took.
template <int64_t kWords>
int64_t upload_some(const uint64_t* source, int64_t words, uint64_t* target, cudaStream_t stream) {
  words = std::min(words, kWords);
  Argument<kWords> argument{};
  std::copy_n(source, words, argument.words);
  launch(upload_kernel<kWords>, ceil_div(words, kThreads), stream, argument, target, words);
  return words;
}

void upload(const Plan& plan, cudaStream_t stream) {
  static_assert(sizeof(Job) % sizeof(uint64_t) == 0 && sizeof(Turn) % sizeof(uint64_t) == 0);
  const size_t jobs = plan.jobs.size() * sizeof(Job), turns = plan.turns.size() * sizeof(Turn);
  std::vector<uint64_t> table((jobs + turns) / sizeof(uint64_t));
  auto* bytes = reinterpret_cast<char*>(table.data());
  std::copy_n(reinterpret_cast<const char*>(plan.jobs.data()), jobs, bytes);
  std::copy_n(reinterpret_cast<const char*>(plan.turns.data()), turns, bytes + jobs);

  const bool takes_many = driver_version() >= kLargeSince;
  auto* target = static_cast<uint64_t*>(plan.request.workspace.data);
  for (int64_t done = 0, left; (left = table.size() - done) > 0;) {
    const auto some =
        takes_many && left > kFewWords ? upload_some<kManyWords> : upload_some<kFewWords>;
    done += some(&table[done], left, target + done, stream);
  }
}

}  // namespace
}  // namespace optext
