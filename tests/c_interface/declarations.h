// What these programs use of NCCL's interface. Their buffers are the host's, where a call has ended
// when it returns.
#pragma once
#include <assert.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void* Comm;
typedef struct {
  char bytes[128];
} Id;
typedef struct {
  size_t size;
  unsigned magic, version;
} Header;
typedef struct {
  Header header;
  int blocking, cluster, min_ctas, max_ctas;
  void* net;
  int more[2];
  const char* name;
} Config;
typedef struct {
  Header header;
  void* extensions;
  int min_ctas, max_ctas, nvls_ctas, cluster;
  const char* selection;
  int is_forced, policy;
  uint64_t tag;
  void* event;
} CallConfig;
#define HEADER(type) \
  { sizeof(type), 0xcafebeef, 23207 }

enum { OK, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum { I32 = 2, F32 = 7, SUM = 0, MAX = 2, AVG = 4, ON_HOST = 1, SHRINK_ABORT = 1, LEN = 1024 };

int ncclGetVersion(int*), ncclGetUniqueId(Id*), ncclGroupStart(void), ncclGroupEnd(void);
int ncclCommInitRank(Comm*, int, Id, int), ncclCommInitRankConfig(Comm*, int, Id, int, Config*);
int ncclCommInitAll(Comm*, int, const int*);
int ncclCommSplit(Comm, int, int, Comm*, Config*),
    ncclCommShrink(Comm, int*, int, Comm*, Config*, int);
int ncclCommGetUniqueId(Comm, Id*), ncclCommGrow(Comm, int, const Id*, int, Comm*, Config*);
int ncclCommFinalize(Comm), ncclCommDestroy(Comm), ncclCommAbort(Comm),
    ncclCommGetAsyncError(Comm, int*);
int ncclCommRevoke(Comm, int), ncclCommSuspend(Comm, int), ncclCommResume(Comm),
    ncclCommMemStats(Comm, int, uint64_t*);
int ncclCommCount(Comm, int*), ncclCommUserRank(Comm, int*), ncclMemAlloc(void*, size_t),
    ncclMemFree(void*);
int ncclCommRegister(Comm, void*, size_t, void**), ncclCommDeregister(Comm, void*),
    ncclDevCommCreate(void);
int ncclCommWindowRegister(Comm, void*, size_t, void**, int), ncclCommWindowDeregister(Comm, void*);
int ncclCommQueryProperties(Comm, void*), ncclParamBind(void**, const char*),
    ncclParamGetI32(void*, int*);
int ncclRedOpCreatePreMulSum(int*, void*, int, int, Comm), ncclRedOpDestroy(int, Comm);
typedef int Reducing(const void*, void*, size_t, int, int, Comm, void*);
typedef int Rooted(const void*, void*, size_t, int, int, Comm, void*);
typedef int Plain(const void*, void*, size_t, int, Comm, void*);
typedef int Transfer(void*, size_t, int, int, Comm, void*);
Reducing ncclAllReduce, pncclAllReduce, ncclReduceScatter;
Rooted ncclBroadcast, ncclGather, ncclScatter;
Plain ncclAllGather, ncclAlltoAll;
Transfer ncclSend, ncclRecv;
int ncclReduce(const void*, void*, size_t, int, int, int, Comm, void*);
int ncclAllReduceConfig(const void*, void*, size_t, int, int, Comm, void*, const CallConfig*);
int ncclBroadcastConfig(const void*, void*, size_t, int, int, Comm, void*, const CallConfig*);
int ncclAllGatherConfig(const void*, void*, size_t, int, Comm, void*, const CallConfig*);
const char *ncclGetLastError(Comm), *ncclGetErrorString(int);

#define DO(call) assert((call) == OK)
#define REFUSED(call, code, words) assert((call) == code && strstr(ncclGetLastError(NULL), words))

// Waits for a call on a non-blocking communicator.
static inline int settled(int code, Comm comm) {
  while (code == IN_PROGRESS) {
    DO(ncclCommGetAsyncError(comm, &code));
    usleep(50);
  }
  return code;
}
