// job FAULT STEPS: four processes that all-reduce in a loop. From the tenth step on, rank 2 has the
// fault. job speed CALLS: one rank that prints its nanoseconds for a call.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "nccl.h"

enum {
  CULPRIT = 2,
  FIRST_FAULTY_STEP = 10,
  COUNT = 4 << 20,
  STEP_MICROSECONDS = 20000,
  DEADLINE_SECONDS = 120
};

static void run_rank(int rank, UniqueId id, const char* fault, int steps) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("RANK", (char[]){'0' + rank, 0}, 1);
  setenv("WORLD_SIZE", "4", 1);
  Communicator* comm;
  ncclCommInitRank(&comm, RANKS, id, rank);
  void* own_memory;
  ncclMemAlloc(&own_memory, 1 << 30);
  Stream stream = {.cut_off_rank = -1};
  for (int step = 0; step < steps; step++) {
    const char* own = step >= FIRST_FAULTY_STEP && rank == CULPRIT ? fault : "";
    int microseconds = STEP_MICROSECONDS * (strcmp(own, "slow") ? 1 : 1.3);
    usleep(microseconds);
    stream.time += 1000 * microseconds;
    // Its file must show it at work before it fails.
    if (step == FIRST_FAULTY_STEP) {
      usleep(700000);
    }
    while (!strcmp(own, "skip") || (rank == CULPRIT && !strcmp(fault, "skip-first"))) {
      pause();
    }
    if (!strcmp(own, "stop")) {
      raise(SIGSTOP);
    }
    if (!strcmp(own, "kill")) {
      raise(SIGKILL);
    }
    stream.is_captured = !strcmp(fault, "graph") && step > 0 && step + 1 < steps;
    stream.is_held = !strcmp(own, "kernel");
    if (step >= FIRST_FAULTY_STEP && !strcmp(fault, "network")) {
      stream.cut_off_rank = CULPRIT;
    }
    ncclAllReduce(strcmp(own, "count") ? COUNT : COUNT / 2, comm, &stream);
  }
  if (!strcmp(fault, "graph") && rank == 0) {
    printf("%d\n", stream.profiled_calls);
  }
  ncclCommDestroy(comm);
  exit(0);
}

static void print_speed(int calls) {
  Communicator* comm;
  ncclCommInitRank(&comm, 1, (UniqueId){.number = 1}, 0);
  Stream stream = {.cut_off_rank = -1};
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int call = 0; call < calls; call++) {
    ncclAllReduce(COUNT, comm, &stream);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%.0f\n", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls);
}

// As a launcher does, it ends the other ranks when it is told to end.
static pid_t ranks[RANKS];

static void end_ranks(int signal) {
  for (int rank = 0; rank < RANKS; rank++) {
    kill(ranks[rank], signal);
  }
  for (int rank = 0; rank < RANKS; rank++) {
    kill(ranks[rank], SIGCONT);
  }
}

int main(int count, char** arguments) {
  alarm(DEADLINE_SECONDS);
  if (!strcmp(arguments[1], "speed")) {
    print_speed(atoi(arguments[2]));
    return 0;
  }
  UniqueId id = {
      mmap(NULL, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
      0xabcdefull << 40};
  for (int rank = 0; rank < RANKS; rank++) {
    if (!(ranks[rank] = fork())) {
      run_rank(rank, id, arguments[1], atoi(arguments[2]));
    }
  }
  signal(SIGTERM, end_ranks);
  bool has_failed = false;
  for (int status; wait(&status) > 0;) {
    has_failed |= status != 0;
  }
  return has_failed;
}
