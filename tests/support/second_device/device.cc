// A Paddle custom device, "npu", whose memory is the host's. Work is synchronous, so streams and
// events do nothing but count the times that the host would have waited.
#include "device.h"

#include <cstring>
#include <numeric>

namespace second_device {
namespace {

constexpr size_t kDevices = 8, kAlignment = 256, kMemory = size_t{8} << 30;
thread_local int current_device = 0;

constexpr auto succeed = [](auto...) { return C_SUCCESS; };

constexpr auto count_a_wait = [](auto...) {
  ++counters.waits;
  return C_SUCCESS;
};

// Fresh memory is poisoned, so that reading it shows as NaN.
C_Status allocate(C_Device, void** data, size_t size) {
  if (posix_memalign(data, kAlignment, size) != 0) return C_FAILED;
  std::memset(*data, 0xff, size);
  return C_SUCCESS;
}

C_Status release(C_Device, void* data, size_t) {
  std::free(data);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t size) {
  std::memmove(to, from, size);
  return C_SUCCESS;
}

C_Status queue_copy(C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return copy(device, to, from, size);
}

void add_memory(C_DeviceInterface& api) {
  api.device_memory_allocate = api.host_memory_allocate = allocate;
  api.device_memory_deallocate = api.host_memory_deallocate = release;
  api.memory_copy_h2d = api.memory_copy_d2h = api.memory_copy_d2d = copy;
  api.async_memory_copy_h2d = api.async_memory_copy_d2h = api.async_memory_copy_d2d = queue_copy;
  api.device_memory_set = [](C_Device, void* data, unsigned char value, size_t size) {
    std::memset(data, value, size);
    return C_SUCCESS;
  };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = *free = kMemory;
    return C_SUCCESS;
  };
  api.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = kAlignment;
    return C_SUCCESS;
  };
}

void add_devices(C_DeviceInterface& api) {
  api.get_device_count = [](size_t* count) {
    *count = kDevices;
    return C_SUCCESS;
  };
  api.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + kDevices, 0);
    return C_SUCCESS;
  };
  api.set_device = [](C_Device device) {
    current_device = device->id;
    return C_SUCCESS;
  };
  api.get_device = [](C_Device device) {
    device->id = current_device;
    return C_SUCCESS;
  };
}

void add_streams(C_DeviceInterface& api) {
  api.create_stream = [](C_Device, C_Stream* stream) {
    *stream = reinterpret_cast<C_Stream>(new char);
    return C_SUCCESS;
  };
  api.create_event = [](C_Device, C_Event* event) {
    *event = reinterpret_cast<C_Event>(new char);
    return C_SUCCESS;
  };
  api.destroy_stream = api.query_stream = succeed;
  api.destroy_event = api.query_event = succeed;
  api.record_event = api.stream_wait_event = succeed;
  api.synchronize_device = count_a_wait;
  api.synchronize_stream = count_a_wait;
  api.synchronize_event = count_a_wait;
}

}  // namespace
}  // namespace second_device

extern "C" {

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("npu");  // Paddle's wrappers know this name
  params->sub_device_type = const_cast<char*>("host");
  second_device::add_devices(*params->interface);
  second_device::add_streams(*params->interface);
  second_device::add_memory(*params->interface);
  second_device::add_collectives(*params->interface);
}

long device_waits() { return second_device::counters.waits; }
long device_collectives() { return second_device::counters.collectives; }
long device_bytes_sent() { return second_device::counters.bytes_sent; }
}
