// What the parts of the second device share. __init__.py says what the device is for.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "paddle/phi/backends/device_ext.h"

namespace second_device {

// Totals so far, on this rank.
struct Counters {
  std::atomic<long> waits{0}, collectives{0}, bytes_sent{0};
};
inline Counters counters;

[[noreturn]] inline void die(const char* why) {
  std::fprintf(stderr, "second device: %s\n", why);
  std::abort();
}

void add_collectives(C_DeviceInterface& api);

}  // namespace second_device
