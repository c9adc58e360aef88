// A small thread pool. OpenMP will not do: Paddle loads its own runtime and sets it to one thread,
// and GNU's hangs in a forked child.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#if defined(__SSE2__)
#include <immintrin.h>
#endif
#if !defined(_WIN32)
#include <pthread.h>
#endif

#include "cpu/cpu.h"

namespace optext::cpu {
namespace {

// The moments of rarely used weights decay into subnormals and stay there, and on many x86 cores
// each such operand costs a hundred cycles. Setting the mode also makes all threads round alike.
struct FlushSubnormals {
#if defined(__SSE2__)
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
  const unsigned saved = _mm_getcsr();
#endif
};

// Several runs in a share leave the other threads something to help with.
constexpr int64_t kRunsInShare = 8, kLongestRun = 8;

constexpr std::chrono::microseconds kPatience{200};

struct alignas(64) Share {
  int64_t begin, size;
  std::atomic<int64_t> taken{0};
};

struct Loop {
  void work(size_t first_share) {
    [[maybe_unused]] const FlushSubnormals mode;
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(first_share + i) % shares.size()];
      // Items are taken in runs, and a run always goes forwards, which memory serves faster.
      const int64_t run = std::clamp<int64_t>(share.size / kRunsInShare, 1, kLongestRun);
      for (int64_t n; (n = share.taken.fetch_add(run, std::memory_order_relaxed)) < share.size;) {
        const int64_t count = std::min(run, share.size - n);
        const int64_t first = share.begin + (backwards ? share.size - n - count : n);
        for (int64_t item = first; item < first + count; ++item) task(context, item);
      }
    }
  }

  Task task;
  const Context& context;
  bool backwards;
  std::vector<Share> shares;
};

class Pool {
 public:
  void run(Loop& loop) {
    // Another Python thread may be stepping; this one then works alone.
    const std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn) return loop.work(0);
    hire(loop.shares.size() - 1);
    loop_ = &loop;
    {
      const std::lock_guard<std::mutex> lock(sleep_);
      ++generation_;
    }
    wake_.notify_all();
    loop.work(0);
    // A worker that comes after this point finds no loop, so nobody waits for a slow wake-up.
    loop_ = nullptr;
    // The others are about to finish, and on a busy machine a yield would cost a whole time slice.
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (inside_ > 0) {
      if (std::chrono::steady_clock::now() > deadline) std::this_thread::yield();
    }
  }

 private:
  void hire(size_t wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // Out of threads: those that exist take over the other shares.
    }
  }

  void serve(size_t rank) {
    for (uint64_t seen = 0;;) {
      await_change(seen);
      seen = generation_;
      ++inside_;
      if (Loop* loop = loop_; loop && rank < loop->shares.size()) loop->work(rank);
      --inside_;
    }
  }

  // Stays awake from one pass to the next, but leaves the core to Paddle soon after the step.
  void await_change(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (generation_ == seen && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    if (generation_ != seen) return;
    std::unique_lock<std::mutex> lock(sleep_);
    wake_.wait(lock, [&] { return generation_ != seen; });
  }

  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  std::atomic<Loop*> loop_{nullptr};
  std::atomic<uint64_t> generation_{0};
  std::atomic<int> inside_{0};
  size_t workers_ = 0;
};

// Never destroyed, since its threads live as long as the process. A forked child has none of them
// and may have inherited a held lock, so it starts a new pool.
Pool* pool = new Pool;
#if !defined(_WIN32)
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
std::atomic<int> threads{1};

}  // namespace

int thread_count() { return threads; }
void set_thread_count(int count) { threads = count; }

void parallel_for(Task task, const Context& context, int64_t begin, int64_t end, bool backwards,
                  int64_t min_share) {
  const int64_t size = end - begin;
  if (size == 0) return;
  const int64_t count = std::clamp<int64_t>(size / min_share, 1, threads);
  Loop loop{task, context, backwards, std::vector<Share>(count)};
  for (int64_t i = 0; i < count; ++i) {
    loop.shares[i].begin = begin + size * i / count;
    loop.shares[i].size = size * (i + 1) / count - size * i / count;
  }
  if (count == 1) return loop.work(0);
  pool->run(loop);
}

}  // namespace optext::cpu
