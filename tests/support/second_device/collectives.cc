// The second device's collectives. Ranks exchange files in the folder $SECOND_DEVICE_MAIL, so a
// send never blocks. It aborts on a dtype that NCCL lacks, and when ranks disagree on a size.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "device.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

struct C_CCLComm_st {
  std::string name;
  size_t rank, ranks;
  std::vector<size_t> sent, received;  // the letters so far, for each other rank
};

namespace second_device {
namespace {

using Parts = std::vector<std::vector<char>>;  // what each rank has sent

constexpr int kPollMicroseconds = 200, kMostPolls = 600'000;

// Inside a group, receiving waits for the group's end, so that all sends go first.
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> deferred;

size_t size_of(C_DataType type) {
  if (type == BOOL || type == UINT8 || type == INT8) return 1;
  if (type == FLOAT16 || type == BFLOAT16) return 2;
  if (type == INT32 || type == UINT32 || type == FLOAT32) return 4;
  if (type == INT64 || type == UINT64 || type == FLOAT64) return 8;
  die("NCCL has no such dtype");  // int16 among them
}

std::string letter(C_CCLComm comm, size_t from, size_t to, size_t number) {
  return std::string(std::getenv("SECOND_DEVICE_MAIL")) + "/" + comm->name + "-" +
         std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
}

void send(C_CCLComm comm, size_t to, const void* data, size_t bytes) {
  const std::string path = letter(comm, comm->rank, to, comm->sent[to]++);
  const std::string draft = path + ".draft";
  std::ofstream(draft, std::ios::binary).write(static_cast<const char*>(data), bytes);
  std::rename(draft.c_str(), path.c_str());
  if (to != comm->rank) counters.bytes_sent += bytes;
}

void send_to_all(C_CCLComm comm, const void* data, size_t bytes) {
  for (size_t to = 0; to < comm->ranks; ++to) send(comm, to, data, bytes);
}

void receive(C_CCLComm comm, size_t from, void* data, size_t bytes) {
  const std::string path = letter(comm, from, comm->rank, comm->received[from]++);
  for (int polls = 0; access(path.c_str(), F_OK) != 0; ++polls) {
    if (polls > kMostPolls) die("a rank never joined a collective");
    usleep(kPollMicroseconds);
  }
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (static_cast<size_t>(file.tellg()) != bytes) die("ranks disagree on a collective's size");
  file.seekg(0).read(static_cast<char*>(data), bytes);
  unlink(path.c_str());
}

template <class Number>
Number combine(Number total, Number next, C_CCLReduceOp op) {
  if (op == MAX) return std::max(total, next);
  if (op == MIN) return std::min(total, next);
  if (op == PRODUCT) return total * next;
  return total + next;
}

template <class Stored, class Wide = Stored>
void fold(const Parts& parts, void* out, size_t count, C_CCLReduceOp op) {
  auto element = [&](size_t rank, size_t index) {
    return static_cast<Wide>(reinterpret_cast<const Stored*>(parts[rank].data())[index]);
  };
  for (size_t index = 0; index < count; ++index) {
    Wide total = element(0, index);
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      total = combine(total, element(rank, index), op);
    }
    if (op == AVG) total /= static_cast<Wide>(parts.size());
    static_cast<Stored*>(out)[index] = static_cast<Stored>(total);
  }
}

void receive_reduced(C_CCLComm comm, void* out, size_t count, C_DataType type, C_CCLReduceOp op) {
  Parts parts(comm->ranks, std::vector<char>(count * size_of(type)));
  for (size_t from = 0; from < comm->ranks; ++from) {
    receive(comm, from, parts[from].data(), parts[from].size());
  }
  if (type == FLOAT16) return fold<phi::dtype::float16, float>(parts, out, count, op);
  if (type == BFLOAT16) return fold<phi::dtype::bfloat16, float>(parts, out, count, op);
  if (type == FLOAT32) return fold<float>(parts, out, count, op);
  if (type == FLOAT64) return fold<double>(parts, out, count, op);
  if (type == INT32 || type == UINT32) return fold<int32_t>(parts, out, count, op);
  if (type == INT64 || type == UINT64) return fold<int64_t>(parts, out, count, op);
  if (type == INT8) return fold<int8_t>(parts, out, count, op);
  fold<uint8_t>(parts, out, count, op);
}

C_Status count_a_collective() {
  ++counters.collectives;
  return C_SUCCESS;
}

void add_communicators(C_DeviceInterface& api) {
  api.xccl_get_unique_id_size = [](size_t* size) {
    *size = 16;
    return C_SUCCESS;
  };
  api.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n(static_cast<char*>(id->data), id->sz, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  api.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    const std::string name(static_cast<char*>(id->data), id->sz);
    const std::vector<size_t> zeros(ranks);
    *comm = new C_CCLComm_st{name, rank, ranks, zeros, zeros};
    return C_SUCCESS;
  };
  api.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
}

void add_reductions(C_DeviceInterface& api) {
  api.xccl_all_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                           C_CCLComm comm, C_Stream) {
    send_to_all(comm, in, count * size_of(type));
    receive_reduced(comm, out, count, type, op);
    return count_a_collective();
  };
  api.xccl_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                       size_t root, C_CCLComm comm, C_Stream) {
    send(comm, root, in, count * size_of(type));
    if (comm->rank == root) receive_reduced(comm, out, count, type, op);
    return count_a_collective();
  };
  api.xccl_reduce_scatter = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                               C_CCLComm comm, C_Stream) {
    const size_t bytes = count * size_of(type);
    for (size_t to = 0; to < comm->ranks; ++to) {
      send(comm, to, static_cast<char*>(in) + to * bytes, bytes);
    }
    receive_reduced(comm, out, count, type, op);
    return count_a_collective();
  };
}

void add_copies(C_DeviceInterface& api) {
  api.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                          C_Stream) {
    if (comm->rank == root) send_to_all(comm, data, count * size_of(type));
    receive(comm, root, data, count * size_of(type));
    return count_a_collective();
  };
  api.xccl_all_gather = [](void* in, void* out, size_t count, C_DataType type, C_CCLComm comm,
                           C_Stream) {
    const size_t bytes = count * size_of(type);
    send_to_all(comm, in, bytes);
    for (size_t from = 0; from < comm->ranks; ++from) {
      receive(comm, from, static_cast<char*>(out) + from * bytes, bytes);
    }
    return count_a_collective();
  };
  api.xccl_all_to_all = [](const void** in, const size_t* in_counts, const C_DataType* in_types,
                           void** out, const size_t* out_counts, const C_DataType* out_types,
                           size_t, size_t ranks, C_CCLComm comm, C_Stream) {
    for (size_t to = 0; to < ranks; ++to) {
      send(comm, to, in[to], in_counts[to] * size_of(in_types[to]));
    }
    for (size_t from = 0; from < ranks; ++from) {
      receive(comm, from, out[from], out_counts[from] * size_of(out_types[from]));
    }
    return count_a_collective();
  };
}

void add_point_to_point(C_DeviceInterface& api) {
  api.xccl_send = [](void* data, size_t count, C_DataType type, size_t to, C_CCLComm comm,
                     C_Stream) {
    send(comm, to, data, count * size_of(type));
    return count_a_collective();
  };
  api.xccl_recv = [](void* data, size_t count, C_DataType type, size_t from, C_CCLComm comm,
                     C_Stream) {
    const auto take = [=] { receive(comm, from, data, count * size_of(type)); };
    if (group_depth > 0) {
      deferred.push_back(take);
    } else {
      take();
    }
    return count_a_collective();
  };
  api.xccl_group_start = [] {
    ++group_depth;
    return C_SUCCESS;
  };
  api.xccl_group_end = [] {
    if (--group_depth > 0) return C_SUCCESS;
    for (const auto& take : deferred) take();
    deferred.clear();
    return C_SUCCESS;
  };
}

}  // namespace

void add_collectives(C_DeviceInterface& api) {
  add_communicators(api);
  add_reductions(api);
  add_copies(api);
  add_point_to_point(api);
}

}  // namespace second_device
