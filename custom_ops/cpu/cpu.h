// The CPU kernels: choice of instruction set, and threads.
#pragma once

#include <string>
#include <vector>

#include "core/plan.h"

namespace optext::cpu {

void run(const Plan& plan);

// The instruction sets that this build has and this CPU runs, slowest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
bool use_instruction_set(const std::string& name);

int thread_count();
void set_thread_count(int count);

// Calls task(context, i) for each i in [begin, end). Each thread has its own share and helps the
// others when that is done. `backwards` starts a share at the end that the last pass left in cache.
using Task = void (*)(const Context&, int64_t);
void parallel_for(Task task, const Context& context, int64_t begin, int64_t end, bool backwards,
                  int64_t min_share);

void run_baseline(const Plan& plan);
void run_avx2(const Plan& plan);
void run_avx512(const Plan& plan);

}  // namespace optext::cpu
