// Ranks as forked processes, with a little memory that they all share.
#pragma once
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "declarations.h"

enum { COUNT = 100000 };

static int rank, ranks;
static struct {
  Id ids[4];
  _Atomic int has_id[4], steps[4], phase;
  _Atomic double kill_time;
}* shared;

static inline double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static inline void await(_Atomic int* counter, int least) {
  while (*counter < least) {
    usleep(200);
  }
}

static inline Id share_id(int slot, int maker) {
  if (rank == maker) {
    DO(ncclGetUniqueId(&shared->ids[slot]));
    shared->has_id[slot] = 1;
  }
  await(&shared->has_id[slot], 1);
  return shared->ids[slot];
}

static inline Comm join(int slot) {
  Comm comm;
  DO(ncclCommInitRank(&comm, ranks, share_id(slot, 0), rank));
  return comm;
}

// Returns the call's code. If that is OK, the result has been checked.
static inline int try_sum(Comm comm, int count) {
  static int values[COUNT];
  int size;
  DO(ncclCommCount(comm, &size));
  for (int i = 0; i < count; i++) {
    values[i] = i;
  }
  int code = ncclAllReduce(values, values, count, I32, SUM, comm, NULL);
  for (int i = 0; i < count && code == OK; i++) {
    assert(values[i] == i * size);
  }
  return code;
}

static inline void reset_shared(void) {
  if (!shared) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  }
  memset(shared, 0, sizeof *shared);
}

// Returns how many ranks ended badly. A rank may end by SIGKILL, which only a test sends.
static inline int run_ranks(int count, void (*body)(void)) {
  ranks = count;
  fflush(stdout);
  for (rank = 0; rank < ranks; rank++) {
    if (fork() != 0) {
      continue;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(30);
    body();
    exit(0);
  }
  int failures = 0;
  for (int status; wait(&status) > 0;) {
    if (status != 0 && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) {
      fprintf(stderr, "a rank ended with status %#x\n", status);
      failures++;
    }
  }
  return failures;
}

typedef struct {
  const char* name;
  void (*body)(void);
  int ranks;
} Case;

#define CASE(name, ranks) \
  {                       \
#name, name, ranks    \
  }

// Runs the case that is named, or else all. The list ends with an empty one.
static inline int run_cases(const Case* cases, const char* name) {
  int failures = 0, count = 0;
  for (; cases->name; cases++) {
    if (name && strcmp(cases->name, name) != 0) {
      continue;
    }
    reset_shared();
    int has_failed = run_ranks(cases->ranks, cases->body) != 0;
    printf("%s %s\n", has_failed ? "FAILED" : "ok", cases->name);
    failures += has_failed;
    count++;
  }
  return failures != 0 || count == 0;
}
