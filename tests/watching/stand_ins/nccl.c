// A stand-in for NCCL that moves no data. It loads a profiler plugin, sends it the events that NCCL
// does, and allocates from the same threads. Its ranks meet in memory that they share.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "nccl.h"
#include "profiler.h"

#ifndef CHANNELS
#define CHANNELS 2
#endif

enum { TRANSFER_NANOSECONDS = 1000000 };

struct Communicator {
  Meeting* meeting;
  uint64_t id, calls, blocks[2];
  int ranks, rank;
  void* context;
};

static Profiler* profiler;
static int mask;
static int (*create)(uint64_t*, size_t, const int*, uint64_t);
static int (*retain)(uint64_t*, void*);
static int (*release)(uint64_t);

// CUDA's runtime gets the lookup function once more through itself.
static void load(void) {
  int (*look_up)(const char*, void*, int, uint64_t, void*) =
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
  look_up("cuGetProcAddress", &look_up, 12000, 0, NULL);
  look_up("cuMemCreate", &create, 10020, 0, NULL);
  look_up("cuMemRetainAllocationHandle", &retain, 11000, 0, NULL);
  look_up("cuMemRelease", &release, 10020, 0, NULL);
  const char* path = getenv("NCCL_PROFILER_PLUGIN");
  if (path) {
    profiler = dlsym(dlopen(path, RTLD_NOW), VERSION == 4 ? "ncclProfiler_v4" : "ncclProfiler_v5");
  }
}

static uint64_t allocate(size_t mebibytes) {
  const int on_device[8] = {1, 0, 1};
  uint64_t handle;
  create(&handle, mebibytes << 20, on_device, 0);
  return handle;
}

static void run_on_thread(void* (*work)(void*), Communicator* comm) {
  pthread_t thread;
  pthread_create(&thread, NULL, work, comm);
  pthread_join(thread, NULL);
}

static void* serve_connections(void* argument) {
  Communicator* comm = argument;
  comm->blocks[1] = allocate(8);
  // A block that is retained and released once more stays, and one that is released goes.
  uint64_t again;
  retain(&again, (void*)comm->blocks[1]);
  release(again);
  release(allocate(64));
  pthread_exit(NULL);
}

static void* set_up(void* argument) {
  Communicator* comm = argument;
  comm->blocks[0] = allocate(2);
#if VERSION == 4
  if (profiler) {
    profiler->init(&comm->context, &mask, getenv("GROUP_NAME"), comm->id, 1, comm->ranks,
                   comm->rank, NULL);
  }
#else
  if (profiler) {
    profiler->init(&comm->context, comm->id, &mask, getenv("GROUP_NAME"), 1, comm->ranks,
                   comm->rank, NULL);
  }
#endif
  run_on_thread(serve_connections, comm);
  return NULL;
}

int ncclGetVersion(int* version) {
  *version = VERSION == 4 ? 22705 : 22809;
  return 0;
}

int ncclCommInitRank(Communicator** made, int ranks, UniqueId id, int rank) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  *made = calloc(1, sizeof(Communicator));
  **made = (Communicator){.meeting = id.meeting, .id = id.number, .ranks = ranks, .rank = rank};
  run_on_thread(set_up, *made);
  return 0;
}

int ncclMemAlloc(void** address, size_t bytes) {
  *address = (void*)allocate(bytes >> 20);
  return 0;
}

int ncclCommDestroy(Communicator* comm) {
  if (profiler) {
    profiler->finalize(comm->context);
  }
  release(comm->blocks[0]);
  release(comm->blocks[1]);
  free(comm);
  return 0;
}

static void* start(Communicator* comm, Descriptor descriptor) {
  void* handle = NULL;
  if (profiler) {
    profiler->start(comm->context, &handle, &descriptor);
  }
  return handle;
}

static void stop(void* handle) {
  if (handle) {
    profiler->stop(handle);
  }
}

static void record_state(void* handle, int state, uint64_t argument) {
  if (handle) {
    profiler->record_state(handle, state, &argument);
  }
}

static void send_to_next(Communicator* comm, void* call, bool is_delivered) {
  if (!(mask & PROXY_STEP)) {
    return;
  }
  Descriptor send = {.type = PROXY_OP,
                     .parent = call,
                     .proxy = {getpid(), 0, (comm->rank + 1) % comm->ranks, .is_send = 1}};
  void* operation = start(comm, send);
  void* step = start(comm, (Descriptor){.type = PROXY_STEP, .parent = operation});
  record_state(step, STEP_IS_SENT, 0);
  if (!is_delivered) {
    return;
  }
  stop(step);
  stop(operation);
}

// Returns the time at which the last rank has arrived. Ranks whose counts differ wait for ever.
static uint64_t meet(Communicator* comm, size_t count, uint64_t time) {
  Arrival* arrivals = comm->meeting->arrivals[comm->calls % 2];
  arrivals[comm->rank].count = count;
  arrivals[comm->rank].time = time;
  arrivals[comm->rank].call = comm->calls;
  for (int rank = 0; rank < comm->ranks; rank++) {
    while (arrivals[rank].call != comm->calls || arrivals[rank].count != count) {
      usleep(1000);
    }
    if (arrivals[rank].time > time) {
      time = arrivals[rank].time;
    }
  }
  return time;
}

int ncclAllReduce(size_t count, Communicator* comm, Stream* stream) {
  // NCCL reads the mask before it announces the call.
  bool has_channels = mask & CHANNEL;
  stream->profiled_calls += has_channels;
  void* parent = NULL;
#if VERSION == 5
  void* api = start(comm, (Descriptor){.type = GROUP_API});
  parent = start(comm, (Descriptor){.type = COLLECTIVE_API,
                                    .parent = api,
                                    .call = {"AllReduce", count, "ncclFloat32",
                                             .is_captured = stream->is_captured}});
  stop(parent);
#endif
  // The first call connects the ranks, so it waits for all of them on the host.
  if (comm->meeting && !comm->calls) {
    comm->meeting->connected++;
    while (comm->meeting->connected < comm->ranks) {
      usleep(1000);
    }
  }
  void* group = start(comm, (Descriptor){.type = GROUP});
  Descriptor task = {
      .type = COLLECTIVE, .parent = VERSION == 4 ? group : parent, .rank = comm->rank};
  task.collective =
      (typeof(task.collective)){comm->calls++, "AllReduce", .count = count, .type = "ncclFloat32",
                                CHANNELS,      16,          "RING",         "SIMPLE"};
#if VERSION == 5
  task.collective.group = group;
#endif
  void* call = VERSION == 5 || group ? start(comm, task) : NULL;
  stop(call);
  stop(group);
#if VERSION == 5
  stop(api);
#endif
  while (stream->is_held) {
    pause();
  }

  void* channels[CHANNELS] = {0};
  for (int channel = 0; channel < CHANNELS && has_channels; channel++) {
    channels[channel] = start(
        comm, (Descriptor){.type = CHANNEL, .parent = call, .kernel = {channel, stream->time}});
  }
  int cut = stream->cut_off_rank;
  if (comm->ranks > 1) {
    send_to_next(comm, call, cut < 0 || (comm->rank != cut && comm->rank + 1 != cut));
  }
  while (cut >= 0) {
    pause();
  }
  if (comm->meeting) {
    stream->time = meet(comm, count, stream->time);
  }
  stream->time += TRANSFER_NANOSECONDS;
  for (int channel = 0; channel < CHANNELS; channel++) {
    record_state(channels[channel], CHANNEL_HAS_ENDED, stream->time);
    stop(channels[channel]);
  }
  return 0;
}
