// Ranks that die, leave, fork or misbehave while others wait for them. An argument names one case.
#include <sys/resource.h>

#include "ranks.h"

static void the_ids_maker_dies_before_it_joins(void) {
  Comm comm;
  Id id = share_id(0, 0);
  if (rank == 0) {
    usleep(200000);
    raise(SIGKILL);
  }
  REFUSED(ncclCommInitRank(&comm, ranks, id, rank), SYSTEM_ERROR, "made the unique id has died");
}

static void a_rank_dies_in_init_before_the_last_comes(void) {
  Comm comm;
  Id id = share_id(0, 0);
  if (rank == 1) {
    Config config = {HEADER(Config), .blocking = 0};
    assert(ncclCommInitRankConfig(&comm, ranks, id, rank, &config) == IN_PROGRESS);
    raise(SIGKILL);
  }
  if (rank == 2) {
    await(&shared->steps[0], 1);
  }
  REFUSED(ncclCommInitRank(&comm, ranks, id, rank), REMOTE_ERROR, "rank 1 has died");
  shared->steps[0]++;
  await(&shared->steps[0], 2);
}

static void init_with(int own_rank, int own_ranks, Config* config, const char* words) {
  Comm comm;
  Id id = share_id(0, 0);
  int is_odd = rank == 2;
  int code = ncclCommInitRankConfig(&comm, is_odd ? own_ranks : ranks, id, is_odd ? own_rank : rank,
                                    is_odd ? config : NULL);
  assert(code != OK && comm == NULL && strstr(ncclGetLastError(NULL), words));
  shared->steps[0]++;
  await(&shared->steps[0], ranks);
}

static void a_rank_expects_more_ranks(void) { init_with(2, 4, NULL, "expects"); }
static void two_ranks_claim_one_number(void) { init_with(1, 3, NULL, "both claim to be rank 1"); }
static void a_rank_has_no_valid_number(void) { init_with(-1, 3, NULL, "there is no rank -1"); }
static void a_rank_has_a_bad_config(void) {
  init_with(2, 3, &(Config){0}, "NCCL_CONFIG_INITIALIZER");
}

// Rank 0 has passed deaths on, so another rank must take that over.
static void a_sender_dies_after_rank_0_has_exited(void) {
  int value;
  Comm world = join(0);
  if (rank == 0) {
    DO(ncclCommDestroy(world));
  } else if (rank == 3) {
    usleep(400000);
    raise(SIGKILL);
  } else {
    REFUSED(ncclRecv(&value, 1, I32, 3, world, NULL), REMOTE_ERROR, "rank 3 has died");
  }
}

static void a_sender_leaves_after_rank_0_has_died(void) {
  int value;
  Comm world = join(0);
  if (rank == 0) {
    raise(SIGKILL);
  }
  if (rank == 3) {
    usleep(400000);
    DO(ncclCommDestroy(world));
    await(&shared->steps[0], 2);
  } else {
    REFUSED(ncclRecv(&value, 1, I32, 3, world, NULL), REMOTE_ERROR, "rank 3 has left");
    shared->steps[0]++;
  }
}

static void a_rank_leaves_instead_of_splitting(void) {
  Comm child;
  Comm world = join(0);
  if (rank == 1) {
    DO(ncclCommDestroy(world));
  } else {
    REFUSED(ncclCommSplit(world, 0, 0, &child, NULL), REMOTE_ERROR, "rank 1 has left");
  }
  shared->steps[0]++;
  await(&shared->steps[0], ranks);
}

static void a_second_rank_dies_instead_of_shrinking(void) {
  Comm child;
  int excluded = 1;
  Comm world = join(0);
  if (rank == 1 || rank == 3) {
    raise(SIGKILL);
  }
  REFUSED(ncclCommShrink(world, &excluded, 1, &child, NULL, SHRINK_ABORT), REMOTE_ERROR,
          "rank 3 has died");
  DO(ncclCommShrink(world, (int[]){1, 3}, 2, &child, NULL, SHRINK_ABORT));
  DO(try_sum(child, COUNT));
}

static void a_rank_dies_instead_of_suspending(void) {
  Comm world = join(0);
  if (rank == 2) {
    raise(SIGKILL);
  }
  assert(ncclCommSuspend(world, 1) == REMOTE_ERROR);
  assert(try_sum(world, 1) == REMOTE_ERROR);
}

static void a_rank_revokes_instead_of_suspending(void) {
  Comm child;
  Comm world = join(0);
  if (rank != 2) {
    assert(ncclCommSuspend(world, 1) == REMOTE_ERROR);
  }
  DO(ncclCommRevoke(world, 0));
  DO(ncclCommSplit(world, 0, 0, &child, NULL));
  DO(try_sum(child, COUNT));
}

static void a_rank_finalizes_instead_of_reducing(void) {
  Comm world = join(0);
  if (rank == 1) {
    DO(ncclCommFinalize(world));
  } else {
    REFUSED(try_sum(world, 1), REMOTE_ERROR, "rank 1 has left");
  }
  shared->steps[0]++;
  await(&shared->steps[0], ranks);
}

static void a_parent_is_destroyed_instead_of_growing(void) {
  Comm comm;
  if (rank < 2) {
    DO(ncclCommInitRank(&comm, 2, share_id(0, 0), rank));
  }
  if (rank == 1) {
    DO(ncclCommGetUniqueId(comm, &shared->ids[1]));
    shared->has_id[1] = 1;
  }
  if (rank < 2) {
    DO(ncclCommDestroy(comm));
  }
  await(&shared->has_id[1], 1);
  if (rank == 2) {
    REFUSED(ncclCommGrow(NULL, 3, &shared->ids[1], 2, &comm, NULL), REMOTE_ERROR,
            "rank 1 has left");
  }
  shared->steps[0]++;
  await(&shared->steps[0], ranks);
}

static void one_communicator_shrinks_twice(void) {
  Comm world = join(0);
  for (int excluded = 2; excluded >= 0; excluded--) {
    Comm child;
    if (rank == excluded) {
      continue;
    }
    DO(ncclCommShrink(world, &excluded, 1, &child, NULL, 0));
    DO(try_sum(child, COUNT));
    DO(ncclCommDestroy(child));
  }
  DO(try_sum(world, 1));
}

static void the_soft_limit_of_descriptors_is_low(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = 16;
  setrlimit(RLIMIT_NOFILE, &limit);
  DO(try_sum(join(0), 1));
}

static void the_root_runs_out_of_descriptors(void) {
  Comm comm;
  if (rank == 0) {
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){14, 14});
  }
  assert(ncclCommInitRank(&comm, ranks, share_id(0, 0), rank) != OK);
  assert(strstr(ncclGetLastError(NULL), "run out of file descriptors"));
  shared->steps[0]++;
  await(&shared->steps[0], ranks);
}

static void a_forked_child_ends_its_parents_communicator(void) {
  int (*const endings[])(Comm) = {ncclCommDestroy, ncclCommAbort};
  Comm world = join(0);
  DO(try_sum(world, COUNT));
  for (int i = 0; i < 2; i++) {
    int status;
    if (fork() == 0) {
      REFUSED(ncclAllReduce(&i, &i, 1, I32, SUM, world, NULL), INVALID_USAGE, "forked child");
      exit(endings[i](world));
    }
    assert(wait(&status) > 0 && status == 0);
    DO(try_sum(world, COUNT));
  }
}

static void join_the_launchers_id(void) {
  Comm world;
  DO(ncclCommInitRank(&world, ranks, shared->ids[0], rank));
  DO(try_sum(world, COUNT));
  DO(ncclCommDestroy(world));
}

static void the_ids_maker_forks_the_ranks(void) {
  DO(ncclGetUniqueId(&shared->ids[0]));
  exit(run_ranks(3, join_the_launchers_id));
}

static const Case CASES[] = {
    CASE(the_ids_maker_dies_before_it_joins, 3),
    CASE(a_rank_dies_in_init_before_the_last_comes, 3),
    CASE(a_rank_expects_more_ranks, 3),
    CASE(two_ranks_claim_one_number, 3),
    CASE(a_rank_has_no_valid_number, 3),
    CASE(a_rank_has_a_bad_config, 3),
    CASE(a_sender_dies_after_rank_0_has_exited, 4),
    CASE(a_sender_leaves_after_rank_0_has_died, 4),
    CASE(a_rank_leaves_instead_of_splitting, 3),
    CASE(a_second_rank_dies_instead_of_shrinking, 4),
    CASE(a_rank_dies_instead_of_suspending, 3),
    CASE(a_rank_revokes_instead_of_suspending, 3),
    CASE(a_rank_finalizes_instead_of_reducing, 3),
    CASE(a_parent_is_destroyed_instead_of_growing, 3),
    CASE(one_communicator_shrinks_twice, 3),
    CASE(the_soft_limit_of_descriptors_is_low, 12),
    CASE(the_root_runs_out_of_descriptors, 16),
    CASE(a_forked_child_ends_its_parents_communicator, 2),
    CASE(the_ids_maker_forks_the_ranks, 1),
    {0},
};

int main(int count, char** arguments) { return run_cases(CASES, count == 2 ? arguments[1] : NULL); }
