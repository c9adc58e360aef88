// The floor: moves the 28 bytes an element that float32 AdamW moves, and computes next to nothing.
#include <cstdint>
#include <thread>
#include <vector>

extern "C" void move_bytes(float* __restrict w, const float* __restrict g, float* __restrict m,
                           float* __restrict v, int64_t size, int threads) {
  auto work = [=](int rank) {
    for (int64_t i = size * rank / threads, end = size * (rank + 1) / threads; i < end; ++i) {
      const float x = g[i];
      w[i] += x;
      m[i] += x;
      v[i] += x;
    }
  };
  std::vector<std::thread> others;
  for (int rank = 1; rank < threads; ++rank) others.emplace_back(work, rank);
  work(0);
  for (std::thread& thread : others) thread.join();
}
