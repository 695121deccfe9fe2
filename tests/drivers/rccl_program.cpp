// A program written for RCCL: one thread drives two ranks on HIP's streams, eagerly and in graphs.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>

extern "C" {
int ncclCommInitAll(void** comms, int count, const int* devices);
int ncclCommDestroy(void* comm);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, void* comm,
                  hipStream_t stream);
int ncclAllToAllv(const void* input, const size_t* send_counts, const size_t* send_offsets,
                  void* output, const size_t* receive_counts, const size_t* receive_offsets,
                  int type, void* comm, hipStream_t stream);
}

#define MUST(claim) \
  if (!(claim))     \
  fprintf(stderr, "line %d\n", __LINE__), exit(1)
#define EACH(call)                     \
  for (int rank = 0; rank < 2; rank++) \
  MUST(hipSetDevice(devices[rank]) == 0 && (call) == 0)

constexpr int COUNT = 50000, INT32 = 2, SUM = 0;

int main() {
  static int values[2][COUNT];
  int gpus = 0;
  MUST(hipInit(0) == 0 && hipGetDeviceCount(&gpus) == 0);
  const int devices[] = {0, 1 % gpus};
  void *comms[2], *buffers[2], *outputs[2];
  hipStream_t streams[2];
  hipGraph_t graphs[2];
  hipGraphExec_t replays[2];
  for (int i = 0; i < COUNT; i++) {
    values[0][i] = i, values[1][i] = 2 * i;
  }
  MUST(ncclCommInitAll(comms, 2, devices) == 0);
  EACH(hipStreamCreateWithFlags(&streams[rank], hipStreamNonBlocking));
  EACH(hipMalloc(&buffers[rank], sizeof values[0]) || hipMalloc(&outputs[rank], 12));
  EACH(hipMemcpyHtoDAsync(buffers[rank], values[rank], sizeof values[0], streams[rank]));

  auto all_reduce = [&] {
    MUST(ncclGroupStart() == 0);
    EACH(
        ncclAllReduce(buffers[rank], buffers[rank], COUNT, INT32, SUM, comms[rank], streams[rank]));
    MUST(ncclGroupEnd() == 0);
  };
  all_reduce();
  EACH(hipStreamSynchronize(streams[rank]) ||
       hipStreamBeginCapture(streams[rank], hipStreamCaptureModeRelaxed));
  all_reduce();
  EACH(hipStreamEndCapture(streams[rank], &graphs[rank]) ||
       hipGraphInstantiateWithFlags(&replays[rank], graphs[rank], 0));
  for (int replay = 0; replay < 2; replay++) {
    EACH(hipGraphLaunch(replays[rank], streams[rank]));
  }
  EACH(hipMemcpyDtoHAsync(values[rank], buffers[rank], sizeof values[0], streams[rank]) ||
       hipStreamSynchronize(streams[rank]));
  for (int i = 0; i < COUNT; i++) {
    MUST(values[0][i] == 12 * i && values[1][i] == 12 * i);
  }

  // Each rank keeps its element 5, and gives the other its elements 7 and 8.
  const size_t counts[2][2] = {{1, 2}, {2, 1}}, from[2][2] = {{5, 7}, {7, 5}},
               to[2][2] = {{0, 1}, {1, 0}};
  MUST(ncclGroupStart() == 0);
  EACH(ncclAllToAllv(buffers[rank], counts[rank], from[rank], outputs[rank], counts[rank], to[rank],
                     INT32, comms[rank], streams[rank]));
  MUST(ncclGroupEnd() == 0);
  EACH(hipMemcpyDtoHAsync(values[rank], outputs[rank], 12, streams[rank]) ||
       hipStreamSynchronize(streams[rank]));
  for (const int* got : values) {
    MUST(got[0] == 60 && got[1] == 84 && got[2] == 96);
  }
  EACH(hipGraphExecDestroy(replays[rank]) || hipGraphDestroy(graphs[rank]) ||
       ncclCommDestroy(comms[rank]));
  // The library keeps its GPUs open for as long as the process lasts, so nothing counts leaks.
  puts("right"), fflush(stdout), _Exit(0);
}
