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

#if defined(__x86_64__)
bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Returns a bit for each set of registers that the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

// It asks the CPU itself, since __builtin_cpu_supports does not link for Windows.
std::vector<Kernels> detect() {
  std::vector<Kernels> found = {{"baseline", run_baseline, average_baseline}};
#if defined(__x86_64__)
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  unsigned basic = 0, extended = 0, eax, ebx, ecx, edx;
  __get_cpuid(1, &eax, &ebx, &basic, &edx);
  __get_cpuid_count(7, 0, &eax, &extended, &ecx, &edx);
  if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_F16C)) return found;
  if (!has_all(extended, bit_AVX2) || !has_all(saved_registers(), kAvxRegisters)) return found;
  found.push_back({"avx2", run_avx2, average_avx2});
  if (has_all(extended, kAvx512) && has_all(saved_registers(), kAvx512Registers)) {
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
