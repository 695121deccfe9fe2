// A profiler plugin of version 4 that counts collectives, and checks the handles that it is given.
#include <assert.h>
#include <stdio.h>

#include "profiler.h"

static int own_context, own_group, own_calls[4], started, stopped;

static int init(void** context, int* mask, const char* name, uint64_t id, int nodes, int ranks,
                int rank, void* log) {
  assert(ranks == 4 && rank < ranks);
  *context = &own_context;
  *mask = COLLECTIVE;
  return 0;
}

static int start(void* context, void** handle, Descriptor* descriptor) {
  assert(context == &own_context);
  assert(descriptor->type == GROUP ||
         (descriptor->type == COLLECTIVE && descriptor->parent == &own_group));
  *handle = descriptor->type == GROUP ? &own_group : &own_calls[started++ % 4];
  return 0;
}

static int stop(void* handle) {
  stopped += handle != &own_group;
  return 0;
}

static int record_state(void* handle, int state, uint64_t* argument) {
  assert(!"it has asked for no event with states");
  return 0;
}

static int finalize(void* context) {
  printf("the other plugin saw %d starts and %d stops\n", started, stopped);
  return 0;
}

const Profiler ncclProfiler_v4 = {"other", init, start, stop, record_state, finalize};
