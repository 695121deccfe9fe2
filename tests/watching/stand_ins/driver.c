// A stand-in for the few functions of CUDA's driver that NCCL allocates with.
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Atomic uint64_t last_handle;

static int create(uint64_t* handle, size_t bytes, const int* properties, uint64_t flags) {
  *handle = ++last_handle;
  return 0;
}

static int retain(uint64_t* handle, void* address) {
  *handle = (uint64_t)address;
  return 0;
}

static int release(uint64_t handle) { return 0; }

static int look_up(const char* name, void** found, int version, uint64_t flags, void* outcome) {
  *found = !strcmp(name, "cuGetProcAddress")              ? (void*)look_up
           : !strcmp(name, "cuMemCreate")                 ? (void*)create
           : !strcmp(name, "cuMemRetainAllocationHandle") ? (void*)retain
           : !strcmp(name, "cuMemRelease")                ? (void*)release
                                                          : NULL;
  return 0;
}

int cuGetProcAddress_v2(const char*, void**, int, uint64_t, void*)
    __attribute__((alias("look_up")));

int cuCtxGetDevice(int* device) {
  *device = getenv("RANK") ? atoi(getenv("RANK")) : 0;
  return 0;
}

int cuDeviceGetName(char* name, int room, int device) {
  snprintf(name, room, "NVIDIA H100 80GB HBM3");
  return 0;
}

int cuDeviceGetPCIBusId(char* id, int room, int device) {
  snprintf(id, room, "0000:%02x:00.0", device);
  return 0;
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = 80ul << 30;
  return 0;
}
