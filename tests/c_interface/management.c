// Configs, suspension, revocation, growth and windows. An argument names one case.
#include "ranks.h"

enum { SUSPENDABLE, IS_SUSPENDED, PERSISTENT, TOTAL, SUSPEND_MEMORY = 1 };

static int in[COUNT], out[3 * COUNT];

static uint64_t statistic(Comm comm, int which) {
  uint64_t value;
  DO(ncclCommMemStats(comm, which, &value));
  return value;
}

static long mapped_mib(void) {
  long pages;
  FILE* file = fopen("/proc/self/statm", "r");
  assert(fscanf(file, "%ld", &pages) == 1 && fclose(file) == 0);
  return pages * getpagesize() >> 20;
}

static void a_suspension_gives_the_pool_back(void) {
  Comm world = join(0);
  uint64_t pool = statistic(world, SUSPENDABLE), comm_buffer = statistic(world, PERSISTENT);
  assert(statistic(world, TOTAL) == pool + comm_buffer);
  // Over TCP the pool is host memory, which the statistics leave out.
  assert(getenv("RINGWRIGHT_TRANSPORT") || (pool == 64 << 20 && comm_buffer > 0));
  REFUSED(ncclCommResume(world), INVALID_USAGE, "not suspended");
  for (int round = 0; round < 3; round++) {
    DO(try_sum(world, COUNT));
    long before = mapped_mib();
    DO(ncclCommSuspend(world, SUSPEND_MEMORY));
    assert(round == 0 || before - mapped_mib() >= 60);
    assert(statistic(world, IS_SUSPENDED) == 1 && statistic(world, TOTAL) == comm_buffer);
    REFUSED(try_sum(world, 1), INVALID_USAGE, "suspended");
    REFUSED(ncclCommSuspend(world, SUSPEND_MEMORY), INVALID_USAGE, "already suspended");
    DO(ncclCommResume(world));
    assert(statistic(world, IS_SUSPENDED) == 0 && statistic(world, SUSPENDABLE) == pool);
  }
  DO(try_sum(world, COUNT));
  DO(ncclCommSuspend(world, SUSPEND_MEMORY));
  DO(ncclCommDestroy(world));
}

static void one_thread_suspends_two_ranks(void) {
  Comm comms[2];
  DO(ncclCommInitAll(comms, 2, (int[]){0, 0}));
  DO(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    DO(ncclCommSuspend(comms[r], SUSPEND_MEMORY));
  }
  DO(ncclGroupEnd());
  assert(statistic(comms[1], SUSPENDABLE) == 0);
  DO(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    DO(ncclCommResume(comms[r]));
  }
  DO(ncclGroupEnd());
  in[COUNT - 1] = 21;
  DO(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    DO(ncclAllReduce(in, out + r * COUNT, COUNT, I32, SUM, comms[r], NULL));
  }
  DO(ncclGroupEnd());
  assert(out[COUNT - 1] == 42 && out[2 * COUNT - 1] == 42);
}

static void a_revoked_communicator_ends_its_calls_and_splits(void) {
  Comm child;
  int state;
  Comm world = join(0);
  if (rank == 0) {
    usleep(100000);
  } else {
    assert(try_sum(world, COUNT) == REMOTE_ERROR);
  }
  DO(ncclCommRevoke(world, 0));
  assert(ncclCommGetAsyncError(world, &state) == OK && state == OK);
  REFUSED(try_sum(world, 1), INVALID_USAGE, "revoked");
  REFUSED(ncclCommFinalize(world), INVALID_USAGE, "revoked");
  REFUSED(ncclCommRevoke(world, 0), INVALID_ARGUMENT, "already");
  DO(ncclCommSplit(world, 0, 0, &child, NULL));
  DO(ncclCommDestroy(world));
  DO(try_sum(child, COUNT));
}

// Two ranks grow by one, and then by another, for which a rank other than the first makes the id.
static void a_communicator_grows(void) {
  Comm comm = NULL;
  if (rank < 2) {
    DO(ncclCommInitRank(&comm, 2, share_id(0, 0), rank));
  }
  for (int size = 3; size <= 4; size++) {
    Comm grown;
    int slot = size - 2, maker = size - 3, number;
    if (rank >= size) {
      continue;
    }
    if (rank == maker) {
      DO(ncclCommGetUniqueId(comm, &shared->ids[slot]));
      shared->has_id[slot] = 1;
    }
    if (!comm) {
      await(&shared->has_id[slot], 1);
    }
    DO(ncclCommGrow(comm, size, comm && rank != maker ? NULL : &shared->ids[slot], comm ? -1 : rank,
                    &grown, NULL));
    DO(ncclCommDestroy(comm));
    comm = grown;
    assert(ncclCommUserRank(comm, &number) == OK && number == rank);
    assert(ncclCommCount(comm, &number) == OK && number == size);
    DO(try_sum(comm, COUNT));
  }
}

static void calls_take_a_config(void) {
  Comm world = join(0);
  const char* selections[] = {NULL, "", "RING", "TREE_LL128", "NVLS,Ring_Simple", "^TREE"};
  for (int i = 0; i < COUNT; i++) {
    in[i] = i + rank;
  }
  for (int each = 0; each < 6; each++) {
    CallConfig config = {HEADER(CallConfig), .max_ctas = each, .selection = selections[each],
                         .is_forced = 1};
    DO(ncclAllReduceConfig(in, out, COUNT, I32, SUM, world, NULL, &config));
    for (int i = 0; i < COUNT; i++) {
      assert(out[i] == 3 * i + 3);
    }
  }
  CallConfig config = {HEADER(CallConfig), .selection = "RING", .is_forced = 1};
  DO(ncclBroadcastConfig(in, out, COUNT, I32, 1, world, NULL, &config));
  assert(out[7] == 8);
  config.selection = "NVLS";
  REFUSED(ncclAllGatherConfig(in, out, COUNT, I32, world, NULL, &config), INVALID_ARGUMENT, "NVLS");
  config.is_forced = 0;
  DO(ncclAllGatherConfig(in, out, COUNT, I32, world, NULL, &config));
  assert(out[2 * COUNT + 7] == 9);
  DO(ncclAllGatherConfig(in, out, 1, I32, world, NULL, NULL));
  REFUSED(ncclAllGatherConfig(in, out, 1, I32, world, NULL, &(CallConfig){0}), INVALID_ARGUMENT,
          "INITIALIZER");
  DO(pncclAllReduce(in, out, 1, I32, SUM, world, NULL));
  assert(out[0] == 3);
}

// nccl-tests and pipelines do this. Only what the overlapping buffers then hold is undefined.
static void a_receive_may_overlap_its_group(void) {
  Comm world = join(0);
  in[0] = rank;
  DO(ncclGroupStart());
  DO(ncclSend(out, COUNT, I32, 1 - rank, world, NULL));
  DO(ncclRecv(out, COUNT, I32, 1 - rank, world, NULL));
  DO(ncclSend(in, 1, I32, 1 - rank, world, NULL));
  DO(ncclRecv(in + 1, 1, I32, 1 - rank, world, NULL));
  DO(ncclGroupEnd());
  assert(in[1] == 1 - rank);
  DO(ncclAllReduce(out, out + 1, COUNT, I32, SUM, world, NULL));
  DO(try_sum(world, COUNT));
}

static void a_bad_call_spoils_only_its_own_group(void) {
  Comm world = join(0);
  DO(ncclGroupStart());
  DO(ncclAllReduce(in, out, 1, I32, SUM, world, NULL));
  REFUSED(ncclSend(in, 1, I32, ranks, world, NULL), INVALID_ARGUMENT, "peer 2");
  assert(ncclGroupEnd() == INVALID_ARGUMENT);
  DO(try_sum(world, COUNT));
}

static void windows_register_and_properties_say_what_is_missing(void) {
  struct {
    Header header;
    int rank, ranks, device, nvml_device;
    char has_device_api, has_multimem;
  } properties;
  void *window = &window, *parameter;
  int value;
  Comm world = join(0);
  DO(ncclCommWindowRegister(world, in, sizeof in, &window, 1));
  assert(window == NULL);
  DO(try_sum(world, COUNT));
  DO(ncclCommWindowDeregister(world, window));
  memset(&properties, 1, sizeof properties);
  properties.header = (Header)HEADER(properties);
  DO(ncclCommQueryProperties(world, &properties));
  assert(properties.rank == rank && properties.ranks == ranks && !properties.has_device_api &&
         !properties.has_multimem);
  setenv("NCCL_MAX_CTAS", "6", 1);
  assert(ncclParamBind(&parameter, "NCCL_MAX_CTAS") == OK &&
         ncclParamGetI32(parameter, &value) == OK && value == 6);
  REFUSED(ncclParamBind(&parameter, "NCCL_ALGO"), INVALID_ARGUMENT, "no effect");
}

static void one_rank_disables_peer_access_for_all(void) {
  if (rank == 0) {
    setenv("NCCL_P2P_DISABLE", "1", 1);
  }
  Comm world = join(0);
  // Over the network no peer touches a device's memory, so the communicator may stay there.
  assert(statistic(world, TOTAL) == 0 || getenv("RINGWRIGHT_TRANSPORT") != NULL);
  DO(try_sum(world, COUNT));
}

static const Case CASES[] = {
    CASE(a_suspension_gives_the_pool_back, 3),
    CASE(one_thread_suspends_two_ranks, 1),
    CASE(a_revoked_communicator_ends_its_calls_and_splits, 3),
    CASE(a_communicator_grows, 4),
    CASE(calls_take_a_config, 3),
    CASE(a_receive_may_overlap_its_group, 2),
    CASE(a_bad_call_spoils_only_its_own_group, 2),
    CASE(windows_register_and_properties_say_what_is_missing, 2),
    CASE(one_rank_disables_peer_access_for_all, 2),
    {0},
};

int main(int count, char** arguments) { return run_cases(CASES, count == 2 ? arguments[1] : NULL); }
