#include <atomic>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "cpu/average.h"
#include "cpu/cpu.h"

namespace optext::cpu {
namespace {

struct Kernels {
  const char* name;
  void (*run)(const Plan&);
  void (*average)(const AveragePlan&);
};

std::vector<Kernels> detect() {
  std::vector<Kernels> found = {{"baseline", run_baseline, average_baseline}};
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  __builtin_cpu_init();
  if (f16c && __builtin_cpu_supports("avx2")) found.push_back({"avx2", run_avx2, average_avx2});
  if (f16c && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", run_avx512, average_avx2});
  }
#endif
  return found;
}

const std::vector<Kernels> available = detect();
std::atomic<const Kernels*> chosen{&available.back()};

}  // namespace

void run(const Plan& plan) { chosen.load()->run(plan); }
void average(const AveragePlan& plan) { chosen.load()->average(plan); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : available) names.emplace_back(kernels.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

bool use_instruction_set(const std::string& name) {
  for (const Kernels& kernels : available) {
    if (name == kernels.name) chosen = &kernels;
  }
  return name == instruction_set();
}

}  // namespace optext::cpu
