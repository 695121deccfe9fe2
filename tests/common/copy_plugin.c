// A net plugin for NCCL and Ringwright that stands in for a NIC by copying, from and to host or GPU
// memory. Like an RDMA NIC, it takes a send only once its receive has been posted.
//
// Within a process it copies once. Between processes of one machine, it copies through shared
// memory. Build it with -DVERSION=9, 10 or 11. COPY_PLUGIN_FAULT injects a fault:
//   drop-gpu       reports writes to GPU memory as done, and drops them
//   register-gpu   refuses to register GPU memory
//   a number       fails every send after that many
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 11
#endif

enum { SUCCESS, SYSTEM_ERROR = 2, INTERNAL_ERROR };
enum { HOST_MEMORY = 1, GPU_MEMORY };
enum { SLOTS = 32, STREAMS = 4, MAX_CONNECTIONS = 4096, MAX_BYTES = 8 << 20 };
enum { WARNING = 2 };

typedef void (*Logger)(int level, unsigned long flags, const char* file, int line,
                       const char* format, ...);

typedef struct {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds, registration_is_global, forces_flush, megabits, port;
  float latency;
  int max_connections, max_grouped_receives, offload, offload_version;
  int merged_count, merged_devices[4];
  size_t max_p2p_bytes, max_collective_bytes;
#if VERSION >= 11
  int max_multi_request_size;
#endif
} Properties;

// One receive, as both ends see it.
typedef struct {
  _Alignas(64) atomic_ulong posted;
  void* address;
  size_t room;
  int kind;
  _Alignas(64) atomic_ulong filled;
  size_t bytes;
} Slot;

typedef struct {
  atomic_int sender_process;
  Slot slots[SLOTS];
  // Only the pages that are written take memory.
  _Alignas(4096) char bounce[SLOTS][MAX_BYTES];
} Shared;

typedef struct Connection Connection;

typedef struct {
  Connection* connection;
  unsigned long number;
  size_t bytes;
  // Its place among the connection's copies on the GPU.
  unsigned copy;
  bool is_in_use, is_copying;
} Request;

struct Connection {
  Shared* shared;
  bool is_sender, is_within_process;
  unsigned long posted;
  void* stream;
  // The copies that have been asked for, that have been issued, and that have finished.
  unsigned copies, issued;
  atomic_uint* finished;
  Request requests[SLOTS];
  // The copies that have not been issued.
  void* destinations[SLOTS];
  const void* sources[SLOTS];
  size_t sizes[SLOTS];
};

typedef struct {
  int process, descriptor;
} Handle;

typedef struct {
  Shared* shared;
  int descriptor;
} Listener;

typedef struct {
  char* start;
  size_t bytes;
  int kind;
} Registration;

typedef struct {
  int source_order, source_hint[2], destination_hint[2];
  unsigned flags;
} CopyAttributes;

static Logger logger;
static const char* fault = "";
static atomic_long sends;
static atomic_int is_aborted;
static atomic_uint connections;
static void* streams[STREAMS];
// They are in pinned memory, so that polling them takes no lock of the driver's.
static atomic_uint* counters;
static int gpu;

static struct {
  int (*create_stream)(void**, unsigned);
  int (*destroy_stream)(void*);
  int (*synchronize)(void*);
  int (*write)(void*, void*, unsigned, unsigned);
  int (*free_host)(void*);
  int (*release_context)(int);
  int (*copy)(void*, const void*, size_t, void*);
  // It is NULL before CUDA 13.
  int (*copy_batch)(void**, const void**, size_t*, size_t, CopyAttributes*, size_t*, size_t, void*);
} cuda;

static int fail(int code, const char* what) {
  logger(WARNING, ~0ul, __FILE__, __LINE__, "copy plugin: %s", what);
  return code;
}

// The stand-in driver's leak checker then sees only what others have left.
static void release_cuda(void) {
  for (int i = 0; i < STREAMS; i++) {
    cuda.destroy_stream(streams[i]);
  }
  cuda.free_host(counters);
  cuda.release_context(gpu);
}

// A call of the driver takes ten times as long as posting to a NIC does, so copies go together.
static int copy_all(void** destinations, const void** sources, size_t* sizes, size_t count,
                    void* stream) {
  if (count > 1 && cuda.copy_batch != NULL) {
    enum { IN_STREAM_ORDER = 1, BY_COPY_ENGINES = 1 };
    CopyAttributes attributes = {.source_order = IN_STREAM_ORDER, .flags = BY_COPY_ENGINES};
    size_t first = 0;
    return cuda.copy_batch(destinations, sources, sizes, count, &attributes, &first, 1, stream);
  }
  int status = 0;
  for (size_t i = 0; i < count && status == 0; i++) {
    status = cuda.copy(destinations[i], sources[i], sizes[i], stream);
  }
  return status;
}

// Without a driver or a current GPU, the plugin takes only host memory.
static void load_cuda(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (driver == NULL || streams[0] != NULL) {
    return;
  }
  cuda.create_stream = dlsym(driver, "cuStreamCreate");
  cuda.destroy_stream = dlsym(driver, "cuStreamDestroy_v2");
  cuda.synchronize = dlsym(driver, "cuStreamSynchronize");
  cuda.write = dlsym(driver, "cuStreamWriteValue32_v2");
  cuda.free_host = dlsym(driver, "cuMemFreeHost");
  cuda.release_context = dlsym(driver, "cuDevicePrimaryCtxRelease_v2");
  int (*current_gpu)(int*) = dlsym(driver, "cuCtxGetDevice");
  int (*retain_context)(void**, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
  int (*allocate_host)(void**, size_t, unsigned) = dlsym(driver, "cuMemHostAlloc");
  cuda.copy = dlsym(driver, "cuMemcpyAsync");
  cuda.copy_batch = dlsym(driver, "cuMemcpyBatchAsync_v2");
  int (*allocate)(void**, size_t) = dlsym(driver, "cuMemAlloc_v2");
  int (*release)(void*) = dlsym(driver, "cuMemFree_v2");
  char* memory;
  if (allocate((void**)&memory, MAX_BYTES) != 0) {
    return;
  }
  // The streams must outlive the program's own hold on the context.
  void* context;
  current_gpu(&gpu);
  retain_context(&context, gpu);
  enum { PORTABLE_AND_MAPPED = 3 };
  allocate_host((void**)&counters, MAX_CONNECTIONS * sizeof(*counters), PORTABLE_AND_MAPPED);
  // A stream's first copy may wait for all kernels, which later would be waiting for that copy.
  for (int i = 0; i < STREAMS; i++) {
    cuda.create_stream(&streams[i], 1);
    cuda.copy(memory, memory + MAX_BYTES / 2, MAX_BYTES / 2, streams[i]);
    size_t quarter = MAX_BYTES / 4;
    copy_all((void*[]){memory, memory + quarter},
             (const void*[]){memory + 2 * quarter, memory + 3 * quarter},
             (size_t[]){quarter, quarter}, 2, streams[i]);
    cuda.write(streams[i], counters, 0, 0);
    cuda.synchronize(streams[i]);
  }
  release(memory);
  if (dlsym(driver, "test_driver_host_bytes") != NULL) {
    atexit(release_cuda);
  }
}

static int start(Logger given) {
  logger = given;
  fault = getenv("COPY_PLUGIN_FAULT") ? getenv("COPY_PLUGIN_FAULT") : "";
  return SUCCESS;
}

static int count_devices(int* count) {
  *count = 1;
  return SUCCESS;
}

static int get_properties(int device, Properties* properties) {
  load_cuda();
  *properties = (Properties) {
    .name = "copy0", .memory_kinds = HOST_MEMORY | (streams[0] != NULL ? GPU_MEMORY : 0),
    .megabits = 400000, .max_connections = 65536, .max_grouped_receives = 1, .merged_count = 1,
    .max_p2p_bytes = MAX_BYTES, .max_collective_bytes = MAX_BYTES,
#if VERSION >= 11
    .max_multi_request_size = 1,
#endif
  };
  return SUCCESS;
}

static Shared* map(int descriptor) {
  void* start = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  return start == MAP_FAILED ? NULL : start;
}

static int make_listener(int device, void* handle, void** made) {
  int descriptor = memfd_create("copy plugin", MFD_CLOEXEC);
  Shared* shared = ftruncate(descriptor, sizeof(Shared)) == 0 ? map(descriptor) : NULL;
  if (shared == NULL) {
    return fail(SYSTEM_ERROR, "cannot make shared memory");
  }
  Listener* listener = malloc(sizeof(Listener));
  *listener = (Listener){shared, descriptor};
  memcpy(handle, &(Handle){getpid(), descriptor}, sizeof(Handle));
  *made = listener;
  return SUCCESS;
}

static Connection* new_connection(Shared* shared, bool is_sender, int peer_process) {
  Connection* connection = calloc(1, sizeof(Connection));
  connection->shared = shared;
  connection->is_sender = is_sender;
  connection->is_within_process = peer_process == getpid();
  return connection;
}

static int make_sender(int device, void* given, void** made, void** for_kernels) {
  Handle handle;
  memcpy(&handle, given, sizeof(handle));
  char path[64];
  snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle.process, handle.descriptor);
  int descriptor = open(path, O_RDWR | O_CLOEXEC);
  Shared* shared = map(descriptor);
  close(descriptor);
  if (shared == NULL) {
    return fail(SYSTEM_ERROR, "cannot reach the listener");
  }
  *made = new_connection(shared, true, handle.process);
  shared->sender_process = getpid();
  return SUCCESS;
}

static int make_receiver(void* given, void** made, void** for_kernels) {
  Listener* listener = given;
  int sender = listener->shared->sender_process;
  *made = sender != 0 ? new_connection(map(listener->descriptor), false, sender) : NULL;
  return SUCCESS;
}

static int close_listener(void* given) {
  Listener* listener = given;
  munmap(listener->shared, sizeof(Shared));
  close(listener->descriptor);
  free(listener);
  return SUCCESS;
}

static int close_connection(void* given) {
  Connection* connection = given;
  // aws-ofi-nccl does the same.
  for (int i = 0; i < SLOTS; i++) {
    is_aborted |= connection->requests[i].is_in_use;
  }
  munmap(connection->shared, sizeof(Shared));
  free(connection);
  return SUCCESS;
}

static int register_memory(void* connection, void* start, size_t bytes, int kind, void** made) {
  if (kind == GPU_MEMORY && strcmp(fault, "register-gpu") == 0) {
    return fail(SYSTEM_ERROR, "cannot register GPU memory");
  }
  Registration* registration = malloc(sizeof(Registration));
  *registration = (Registration){start, bytes, kind};
  *made = registration;
  return SUCCESS;
}

static int deregister_memory(void* connection, void* registration) {
  free(registration);
  return SUCCESS;
}

static bool holds(const Registration* registration, const char* start, size_t bytes) {
  return registration->start <= start && start + bytes <= registration->start + registration->bytes;
}

static void start_copy(Request* request, void* to, int to_kind, const void* from, int from_kind) {
  Connection* connection = request->connection;
  if (request->bytes == 0 || (to_kind == GPU_MEMORY && strcmp(fault, "drop-gpu") == 0)) {
    return;
  }
  if (to_kind == HOST_MEMORY && from_kind == HOST_MEMORY) {
    memcpy(to, from, request->bytes);
    return;
  }
  if (connection->stream == NULL) {
    unsigned index = connections++ % MAX_CONNECTIONS;
    connection->stream = streams[index % STREAMS];
    connection->finished = &counters[index];
    *connection->finished = 0;
  }
  unsigned place = connection->copies - connection->issued;
  connection->destinations[place] = to;
  connection->sources[place] = from;
  connection->sizes[place] = request->bytes;
  request->copy = ++connection->copies;
  request->is_copying = true;
}

static int issue_copies(Connection* connection) {
  int status = copy_all(connection->destinations, connection->sources, connection->sizes,
                        connection->copies - connection->issued, connection->stream);
  connection->issued = connection->copies;
  if (status == 0) {
    status = cuda.write(connection->stream, connection->finished, connection->copies, 0);
  }
  return status == 0 ? SUCCESS : fail(SYSTEM_ERROR, "a copy has failed");
}

// Returns NULL while the request of the same slot has not been seen to finish.
static Request* next_request(Connection* connection) {
  Request* request = &connection->requests[connection->posted % SLOTS];
  if (request->is_in_use) {
    return NULL;
  }
  *request = (Request){connection, ++connection->posted, .is_in_use = true};
  return request;
}

static int post_send(void* given, void* data, size_t bytes, int tag, void* memory, void** made) {
  Connection* connection = given;
  const Registration* registration = memory;
  unsigned long index = connection->posted % SLOTS;
  Slot* slot = &connection->shared->slots[index];
  Request* request = slot->posted == connection->posted + 1 ? next_request(connection) : NULL;
  *made = request;
  if (request == NULL) {
    return SUCCESS;
  }
  if (atol(fault) > 0 && ++sends > atol(fault)) {
    return fail(SYSTEM_ERROR, "the link is down");
  }
  if (bytes > slot->room || bytes > MAX_BYTES || (bytes > 0 && !holds(registration, data, bytes))) {
    return fail(INTERNAL_ERROR, "a send is too large, or not registered");
  }
  request->bytes = bytes;
  int kind = bytes > 0 ? registration->kind : HOST_MEMORY;
  if (connection->is_within_process) {
    start_copy(request, slot->address, slot->kind, data, kind);
  } else {
    start_copy(request, connection->shared->bounce[index], HOST_MEMORY, data, kind);
  }
  return SUCCESS;
}

static int post_receive(void* given, int count, void** data, size_t* sizes, int* tags,
                        void** memories, void** made) {
  Connection* connection = given;
  const Registration* registration = memories[0];
  if (count != 1 || (sizes[0] > 0 && !holds(registration, data[0], sizes[0]))) {
    return fail(INTERNAL_ERROR, "a receive is grouped, or not registered");
  }
  Slot* slot = &connection->shared->slots[connection->posted % SLOTS];
  Request* request = next_request(connection);
  *made = request;
  if (request != NULL) {
    slot->address = data[0];
    slot->room = sizes[0];
    slot->kind = sizes[0] > 0 ? registration->kind : HOST_MEMORY;
    slot->posted = request->number;
  }
  return SUCCESS;
}

// A finished copy is visible to kernels.
static int flush(void* connection, int count, void** data, int* sizes, void** memories,
                 void** made) {
  *made = NULL;
  return SUCCESS;
}

static int test(void* given, int* is_done, int* sizes) {
  Request* request = given;
  Connection* connection = request->connection;
  unsigned long index = (request->number - 1) % SLOTS;
  Slot* slot = &connection->shared->slots[index];
  *is_done = false;
  if (is_aborted) {
    return fail(SYSTEM_ERROR, "a connection has been closed with requests in flight");
  }
  if (!connection->is_sender && !request->is_copying) {
    if (slot->filled != request->number) {
      return SUCCESS;
    }
    request->bytes = slot->bytes;
    const char* bounce = connection->shared->bounce[index];
    if (!connection->is_within_process) {
      start_copy(request, slot->address, slot->kind, bounce, HOST_MEMORY);
    }
  }
  if (request->is_copying && *connection->finished < request->copy) {
    return connection->issued >= request->copy ? SUCCESS : issue_copies(connection);
  }
  if (connection->is_sender) {
    slot->bytes = request->bytes;
    slot->filled = request->number;
  }
  if (sizes != NULL) {
    sizes[0] = request->bytes;
  }
  request->is_in_use = false;
  *is_done = true;
  return SUCCESS;
}

// Later versions have added arguments that this plugin has no use for.
#if VERSION >= 10
static int send_v10(void* connection, void* data, size_t bytes, int tag, void* memory,
                    void* profiler, void** made) {
  return post_send(connection, data, bytes, tag, memory, made);
}
static int receive_v10(void* connection, int count, void** data, size_t* sizes, int* tags,
                       void** memories, void** profilers, void** made) {
  return post_receive(connection, count, data, sizes, tags, memories, made);
}
#endif

#define TABLE(version, start, listen, connect, send, receive, ...) \
  void* ncclNetPlugin_v##version[22] = {"copy",                    \
                                        start,                     \
                                        count_devices,             \
                                        get_properties,            \
                                        listen,                    \
                                        connect,                   \
                                        make_receiver,             \
                                        register_memory,           \
                                        NULL,                      \
                                        deregister_memory,         \
                                        send,                      \
                                        receive,                   \
                                        flush,                     \
                                        test,                      \
                                        close_connection,          \
                                        close_connection,          \
                                        close_listener,            \
                                        NULL,                      \
                                        NULL,                      \
                                        NULL,                      \
                                        __VA_ARGS__}

#if VERSION == 9
TABLE(9, start, make_listener, make_sender, post_send, post_receive, NULL);
#elif VERSION == 10
static int start_v10(Logger given, void* profiler) { return start(given); }
static int connect_v10(int device, void* config, void* handle, void** made, void** for_kernels) {
  return make_sender(device, handle, made, for_kernels);
}
TABLE(10, start_v10, make_listener, connect_v10, send_v10, receive_v10, NULL);
#else
static int start_v11(void** context, uint64_t id, void* config, Logger given, void* profiler) {
  *context = &logger;
  return start(given);
}
static int listen_v11(void* context, int device, void* handle, void** made) {
  return context == &logger ? make_listener(device, handle, made) : INTERNAL_ERROR;
}
static int connect_v11(void* context, int device, void* handle, void** made, void** for_kernels) {
  return context == &logger ? make_sender(device, handle, made, for_kernels) : INTERNAL_ERROR;
}
static int finalize(void* context) { return SUCCESS; }
TABLE(11, start_v11, listen_v11, connect_v11, send_v10, receive_v10, finalize);
#endif
