// Versions 4 and 5 of NCCL's profiler interface. Build with -DVERSION=4 or 5.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  GROUP = 1,
  COLLECTIVE = 2,
  PROXY_OP = 8,
  PROXY_STEP = 16,
  CHANNEL = 64,
  GROUP_API = 256,
  COLLECTIVE_API = 512
};
enum { STEP_IS_SENT = 9, CHANNEL_HAS_ENDED = 22 };

typedef struct {
#if VERSION == 4
  uint8_t type;
#else
  uint64_t type;
#endif
  void* parent;
  int rank;
  union {
    struct {
      const char* function;
      size_t count;
      const char* type;
      int root;
      void* stream;
      bool is_captured;
    } call;
    struct {
      uint64_t sequence;
      const char* function;
      void* buffers[2];
      size_t count;
      int root;
      const char* type;
      uint8_t channels, warps;
      const char *algorithm, *protocol;
#if VERSION == 5
      void* group;
#endif
    } collective;
    struct {
      int process;
      uint8_t channel;
      int peer, steps, chunk_bytes, is_send;
    } proxy;
    struct {
      uint8_t channel;
      uint64_t time;
    } kernel;
  };
} Descriptor;

_Static_assert(sizeof(Descriptor) == (VERSION == 4 ? 104 : 112), "NCCL's has this size");

typedef struct {
  const char* name;
#if VERSION == 4
  int (*init)(void** context, int* mask, const char* name, uint64_t id, int nodes, int ranks,
              int rank, void* log);
#else
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks,
              int rank, void* log);
#endif
  int (*start)(void* context, void** handle, Descriptor* descriptor);
  int (*stop)(void* handle);
  int (*record_state)(void* handle, int state, uint64_t* argument);
  int (*finalize)(void* context);
} Profiler;
