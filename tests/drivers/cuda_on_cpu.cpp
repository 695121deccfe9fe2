// As much of CUDA's driver as the backends call, with two GPUs that are threads of the CPU. It lets
// their host code and the kernels' source run where there is no GPU.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "faults.h"
#include "kernels_on_cpu.h"

namespace {

enum { OK, INVALID, FULL, NOT_READY = 600 };
enum { HOST = 1, DEVICE };
constexpr int MULTIPROCESSORS = 8;
constexpr size_t CAPACITY = 16ull << 30;

// With TEST_DRIVER_OWN_GPU, each rank's process sees one GPU of its own, as a launcher may have it.
const bool HAS_OWN_GPU = getenv("TEST_DRIVER_OWN_GPU") && getenv("RANK");
const int GPUS = HAS_OWN_GPU                  ? 1
                 : getenv("TEST_DRIVER_GPUS") ? atoi(getenv("TEST_DRIVER_GPUS"))
                                              : 2;
const int FIRST_GPU = HAS_OWN_GPU ? atoi(getenv("RANK")) : 0;

using Work = std::function<void()>;

// Does its work in order.
struct Thread {
  std::mutex lock;
  std::condition_variable changed;
  std::deque<Work> queue;
  bool has_started = false;

  void add(Work work) {
    std::lock_guard held(lock);
    queue.push_back(work), changed.notify_all();
    if (!std::exchange(has_started, true)) {
      std::thread([this] { serve(); }).detach();
    }
  }
  void serve() {
    for (std::unique_lock held(lock);; queue.pop_front(), changed.notify_all()) {
      changed.wait(held, [&] { return !queue.empty(); });
      Work& work = queue.front();
      held.unlock(), work(), held.lock();
    }
  }
  bool is_idle() { return std::lock_guard(lock), queue.empty(); }
  void finish() {
    std::unique_lock held(lock);
    changed.wait(held, [&] { return queue.empty(); });
  }
};

struct Stream;
using Graph = std::vector<std::function<void(Stream*)>>;
struct Stream : Thread {
  Graph* capture = nullptr;
  std::deque<Thread> blocks;
};
struct Event {
  std::shared_ptr<std::atomic<bool>> passed = std::make_shared<std::atomic<bool>>(true);
};
struct Block {
  size_t bytes;
  int file, kind;
  char* start;
  unsigned serial;
  // For VMM memory, the types of handle as which it can be exported, plus `IS_VIRTUAL`.
  unsigned virtual_flags;
};
constexpr unsigned IS_VIRTUAL = 1 << 16;
struct IpcHandle {
  long process, file, bytes, machine, unused[4];
};

std::mutex lock;
auto& blocks = *new std::map<char*, Block>;
thread_local std::vector<long> contexts = {0};

// Frozen into a graph, or done now.
int command(Stream* stream, Graph::value_type enqueue) {
  return stream->capture ? stream->capture->push_back(enqueue) : enqueue(stream), OK;
}
int work(Stream* stream, Work work) {
  return command(stream, [=](Stream* on) { on->add(work); });
}
void await(std::function<bool()> is_so) {
  while (!is_so()) {
    std::this_thread::yield();
  }
}

int note(void* address, Block block) {
  static std::atomic<unsigned> serials;
  block.start = (char*)address, block.serial = ++serials;
  return std::lock_guard(lock), blocks[block.start] = block, ledger.live++, OK;
}

void* new_device_addresses(size_t bytes) {
  static std::atomic<size_t> next_address = GPU_MEMORY_START;
  return (void*)next_address.fetch_add((bytes | 0x1fffff) + 1);
}

int map(void** address, size_t bytes, int file, int kind) {
  void* wanted = kind == DEVICE ? new_device_addresses(bytes) : nullptr;
  *address = mmap(wanted, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return *address == MAP_FAILED ? INVALID : note(*address, {bytes, file, kind});
}

int allocate(void** address, size_t bytes, int kind) {
  int file = bytes > CAPACITY ? -1 : memfd_create("test driver", MFD_CLOEXEC);
  return ftruncate(file, bytes) == 0 ? map(address, bytes, file, kind) : FULL;
}

int release(void* address) {
  std::lock_guard held(lock);
  auto found = blocks.extract((char*)address);
  if (!found) {
    abort();
  }
  if (found.mapped().file >= 0) {
    munmap(address, found.mapped().bytes), close(found.mapped().file);
  }
  return ledger.live--, OK;
}

Block block_of(void* address) {
  std::lock_guard held(lock);
  auto found = blocks.upper_bound((char*)address);
  return found != blocks.begin() && (--found, address < found->first + found->second.bytes)
             ? found->second
             : Block{};
}

int copy(void* to, const void* from, size_t bytes, Stream* stream) {
  return work(stream, [=] { memcpy(to, from, bytes); });
}

}  // namespace

#define API extern "C" __attribute__((visibility("default"))) int

// For tests: the bytes that this process's kernels have reduced or copied into host memory.
API test_driver_host_bytes(size_t* bytes) { return *bytes = bytes_stored_on_host, OK; }

// For tests: the kernels that this process has launched or captured.
static std::atomic<size_t> launches;
API test_driver_launches(size_t* count) { return *count = launches, OK; }

#include "virtual_memory_on_cpu.h"

API cuInit(unsigned) { return OK; }
API cuDriverGetVersion(int* version) {
  return *version = HAS_MULTICAST || DOMAIN_GPUS > 0 ? 12040 : 12000, OK;
}
API cuGetErrorString(int code, const char** text) {
  return *text = code == FULL ? "out of memory" : "invalid argument", OK;
}
API cuDeviceGetCount(int* count) { return *count = GPUS, OK; }
API cuDeviceGet(int* device, int ordinal) { return *device = ordinal, OK; }
API cuDeviceGetName(char* name, int, int) { return strcpy(name, "CUDA on a CPU"), OK; }
API cuDeviceGetUuid_v2(char* uuid, int device) {
  return memset(uuid, 1 + FIRST_GPU + device, 16), OK;
}
API cuDeviceGetPCIBusId(char* text, int room, int device) {
  return snprintf(text, room, "00f0:%02x:00.0", FIRST_GPU + device), OK;
}
API cuDeviceGetAttribute(int* value, int name, int) {
  enum { HAS_FABRIC_HANDLES = 128, CAN_MULTICAST = 132 };
  if (name == HAS_FABRIC_HANDLES || name == CAN_MULTICAST) {
    return *value = name == CAN_MULTICAST ? HAS_MULTICAST : DOMAIN_GPUS > 0, OK;
  }
  return *value = name == 16 ? MULTIPROCESSORS : 9, OK;
}
API cuDeviceGetP2PAttribute(int* value, int, int, int) { return *value = 1, OK; }
API cuDeviceCanAccessPeer(int* can, int, int) { return *can = 1, OK; }

API cuDevicePrimaryCtxRetain(long* context, int device) { return *context = 1 + device, OK; }
API cuDevicePrimaryCtxRelease_v2(int) { return OK; }
API cuCtxGetCurrent(long* context) { return *context = contexts.empty() ? 0 : contexts.back(), OK; }
API cuCtxSetCurrent(long) { return OK; }
API cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), OK; }
API cuCtxPopCurrent_v2(long* context) {
  return *context = contexts.back(), contexts.pop_back(), OK;
}
API cuCtxGetDevice(int* device) {
  return *device = contexts.back() - 1, *device < 0 ? INVALID : OK;
}
API cuCtxEnablePeerAccess(long, unsigned) { return OK; }

API cuModuleLoadData(const char** module, const char* image) { return *module = image, OK; }
API cuModuleUnload(const char*) { return OK; }
API cuModuleGetFunction(const Kernel** kernel, const char* ptx, const char* name) {
  return *kernel = find_kernel(name), *kernel && strstr(ptx, name) ? OK : INVALID;
}
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, Kernel*, int, size_t) {
  return *count = 1, OK;
}
API cuLaunchKernel(Kernel* kernel, unsigned count, unsigned, unsigned, unsigned x, unsigned y,
                   unsigned, unsigned, Stream* stream, char** parameters, void*) {
  if (count == 0 || x * y > 1024) {
    return INVALID;
  }
  launches++;
  std::string arguments;
  for (unsigned i = 0; i < kernel->parameters; i++) {
    arguments.append(parameters[i], kernel->parameter_bytes);
  }
  return command(stream, [=](Stream* on) {
    on->add([=] {
      unsigned resident = std::min<unsigned>(count, MULTIPROCESSORS);
      auto share = [&](unsigned first) {
        for (unsigned number = first; number < count; number += resident) {
          run_block(*kernel, arguments.data(), number, count, {x, y});
        }
      };
      on->blocks.resize(MULTIPROCESSORS);
      for (unsigned i = 1; i < resident; i++) {
        on->blocks[i].add([&, i] { share(i); });
      }
      share(0);
      for (Thread& each : on->blocks) {
        each.finish();
      }
    });
  });
}

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream* stream;
};
static std::atomic<size_t> early_launches;
API test_driver_early_launches(size_t* count) { return *count = early_launches, OK; }
// Its attributes only allow a kernel to start early.
API cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, char** parameters, void* extra) {
  early_launches++;
  return cuLaunchKernel(kernel, config->grid[0], 1, 1, config->block[0], config->block[1], 1, 0,
                        config->stream, parameters, extra);
}

API cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = CAPACITY, OK; }
API cuMemAlloc_v2(void** address, size_t bytes) { return allocate(address, bytes, DEVICE); }
API cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, HOST);
}
API cuMemHostRegister_v2(void* address, size_t bytes, unsigned) {
  return note(address, {bytes, -1, HOST});
}
API cuMemFree_v2(void* address) { return release(address); }
API cuMemFreeHost(void* address) { return release(address); }
API cuMemHostUnregister(void* address) { return release(address); }
API cuIpcCloseMemHandle(void* address) { return release(address); }
API cuMemHostGetDevicePointer_v2(void** seen, void* address, unsigned) {
  return *seen = address, OK;
}
API cuPointerGetAttribute(unsigned* value, int name, void* address) {
  enum { MEMORY_TYPE = 2, BUFFER_ID = 7 };
  Block block = block_of(address);
  return *value = name == MEMORY_TYPE ? block.kind
                  : name == BUFFER_ID ? block.serial
                                      : block.kind == DEVICE && !block.virtual_flags,
         block.kind ? OK : INVALID;
}
API cuMemGetAddressRange_v2(void** start, size_t* bytes, void* address) {
  Block block = block_of(address);
  return *start = block.start, *bytes = block.bytes, block.kind ? OK : INVALID;
}
// Network namespaces stand for machines.
static long own_machine() {
  struct stat status = {};
  return stat("/proc/self/ns/net", &status), status.st_ino;
}
API cuIpcGetMemHandle(IpcHandle* handle, void* address) {
  static std::atomic<long> exports;
  Block block = block_of(address);
  return *handle = {getpid(), block.file, (long)block.bytes, own_machine(), {exports++}}, OK;
}
API cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned) {
  if (handle.machine != own_machine()) {
    return INVALID;
  }
  return map(address, handle.bytes, SharedFile{(int)handle.process, (int)handle.file}.open_again(),
             DEVICE);
}
API cuMemcpyAsync(void* to, void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream);
}
API cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream);
}
API cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream);
}
API cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream);
}

API cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, ledger.live++, OK; }
API cuStreamDestroy_v2(Stream*) { return ledger.live--, OK; }
API cuStreamGetId(Stream* stream, Stream** id) {
  return *id = stream, OK;
}  // streams are never freed
API cuStreamQuery(Stream* stream) {
  return stream->capture ? INVALID : stream->is_idle() ? OK : NOT_READY;
}
API cuStreamSynchronize(Stream* stream) { return stream->finish(), OK; }
API cuStreamWaitValue32_v2(Stream* stream, std::atomic<unsigned>* word, unsigned least, unsigned) {
  return work(stream, [=] { await([=] { return *word >= least; }); });
}
API cuStreamWriteValue32_v2(Stream* stream, std::atomic<unsigned>* word, unsigned value, unsigned) {
  return work(stream, [=] { *word = value; });
}
struct MemoryOp {
  enum { WAIT_64 = 4, WRITE_64 } operation;
  std::atomic<unsigned long>* word;
  unsigned long value;
  enum { AT_LEAST, EQUAL } condition;
  long unused[2];
};
API cuStreamBatchMemOp_v2(Stream* stream, unsigned count, MemoryOp* ops, unsigned) {
  for (MemoryOp op : std::vector(ops, ops + count)) {
    if (op.operation == MemoryOp::WRITE_64) {
      work(stream, [=] { *op.word = op.value; });
    } else if (op.operation == MemoryOp::WAIT_64 && op.condition == MemoryOp::EQUAL) {
      work(stream, [=] { await([=] { return *op.word == op.value; }); });
    } else {
      return INVALID;
    }
  }
  return count < 256 ? OK : INVALID;
}
API cuEventCreate(Event** event, unsigned) { return *event = new Event, ledger.live++, OK; }
API cuEventDestroy_v2(Event* event) { return delete event, ledger.live--, OK; }
API cuEventQuery(Event* event) { return *std::atomic_load(&event->passed) ? OK : NOT_READY; }
static void record(Event* event, Stream* on) {
  auto passed = std::make_shared<std::atomic<bool>>(false);
  std::atomic_store(&event->passed, passed), on->add([=] { *passed = true; });
}
// Captures have one stream, in which only external events mean anything.
API cuEventRecord(Event* event, Stream* stream) {
  return stream->capture ? void() : record(event, stream), OK;
}
API cuStreamWaitEvent(Stream* stream, Event* event, unsigned is_external) {
  return stream->capture && !is_external ? OK : command(stream, [=](Stream* on) {
    on->add([passed = std::atomic_load(&event->passed)] { await([&] { return passed->load(); }); });
  });
}

API cuThreadExchangeStreamCaptureMode(int*) { return OK; }
API cuStreamBeginCapture_v2(Stream* stream, int) {
  return stream->capture = new Graph, ledger.live++, OK;
}
API cuStreamEndCapture(Stream* stream, Graph** graph) {
  return *graph = std::exchange(stream->capture, nullptr), OK;
}
API cuStreamIsCapturing(Stream* stream, int* status) {
  return *status = stream->capture != nullptr, OK;
}
API cuStreamGetCaptureInfo_v2(Stream* stream, int* status, Graph** id, Graph** graph,
                              Graph*** nodes, size_t* count) {
  *nodes = &stream->capture, *count = stream->capture != nullptr;
  return *id = *graph = stream->capture, cuStreamIsCapturing(stream, status);
}
// The node is its event, and each edge to it records that at the graph's present end.
API cuGraphAddEventRecordNode(Event** node, Graph*, void*, size_t, Event* event) {
  return *node = event, OK;
}
API cuGraphAddDependencies(Graph* graph, void*, Event** to, size_t) {
  return graph->push_back([event = *to](Stream* on) { record(event, on); }), OK;
}
API cuGraphRemoveDependencies(Graph*, void*, void*, size_t) { return OK; }
API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, long) {
  return *executable = new Graph(*graph), ledger.live++, OK;
}
API cuGraphUpload(Graph*, Stream*) { return OK; }
API cuGraphLaunch(Graph* graph, Stream* stream) {
  for (auto& enqueue : *graph) {
    command(stream, enqueue);
  }
  return OK;
}
API cuGraphDestroy(Graph* graph) { return delete graph, ledger.live--, OK; }
API cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }
API cuUserObjectCreate(std::shared_ptr<void>** object, void* argument, void (*destroy)(void*),
                       unsigned, unsigned) {
  return *object = new std::shared_ptr<void>(argument, destroy), OK;
}
API cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object, unsigned, unsigned) {
  return graph->push_back([kept = *object](Stream*) {}), delete object, OK;
}
