// The interface of the stand-in for NCCL.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RANKS = 4 };

typedef struct {
  _Atomic uint64_t call, count, time;
} Arrival;

// Calls use the two rows in turn.
typedef struct {
  Arrival arrivals[2][RANKS];
  _Atomic int connected;
} Meeting;

// It has the size of NCCL's, and so is passed in the same way.
typedef struct {
  Meeting* meeting;
  uint64_t number, unused[14];
} UniqueId;

typedef struct {
  // The GPU's clock in nanoseconds. It is simulated, so that a busy machine does not move it.
  uint64_t time;
  // Whether a kernel before the call never ends.
  bool is_held;
  // Whether its calls are those of a graph, which is replayed once.
  bool is_captured;
  // The calls that have reported their channels.
  int profiled_calls;
  // The rank whose network delivers nothing, or -1.
  int cut_off_rank;
} Stream;

typedef struct Communicator Communicator;

int ncclCommInitRank(Communicator** made, int ranks, UniqueId id, int rank);
int ncclCommDestroy(Communicator* comm);
int ncclMemAlloc(void** address, size_t bytes);
int ncclAllReduce(size_t count, Communicator* comm, Stream* stream);
