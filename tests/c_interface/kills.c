// For each seed from the first argument to before the second, kills one rank at a random moment.
// Every survivor must return from its calls, shrink, and reduce again, all within the deadline.
#include <math.h>

#include "ranks.h"

enum Phase { INIT, SPLIT, SHRINK, COLLECTIVES, TEARDOWN, AFTERWARDS, PHASES };
static const char* const PHASE_NAMES[] = {"init",        "split",    "shrink",
                                          "collectives", "teardown", "afterwards"};
static const double DEADLINE = 5;

static struct {
  int victim, id_maker, phase;
  // One that the healthy shrink leaves out, which is never the victim.
  int excluded;
  // A bit for each rank.
  long non_blocking, colours;
  long delay_ns;
} plan;

// The victim starts its own timer, so that the delay counts from the start of the phase.
static void enter(int phase) {
  if (rank != plan.victim) {
    return;
  }
  shared->phase = phase;
  if (phase != plan.phase) {
    return;
  }
  timer_t timer;
  timer_create(CLOCK_MONOTONIC,
               &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
  shared->kill_time = seconds() + plan.delay_ns / 1e9;
  timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = plan.delay_ns}, NULL);
}

static int exchange(Comm comm) {
  static int sent[COUNT], received[COUNT];
  ncclGroupStart();
  ncclSend(sent, COUNT, I32, (rank + 1) % ranks, comm, NULL);
  ncclRecv(received, COUNT, I32, (rank + ranks - 1) % ranks, comm, NULL);
  return ncclGroupEnd();
}

#define TRY(call)   \
  if ((call) != OK) \
  return

// It returns at the first error. `comms` holds those that are still to be ended.
static void work(Comm comms[3]) {
  Config config = {HEADER(Config),
                   .blocking = rank != plan.victim && !(plan.non_blocking >> rank & 1)};
  int code = ncclCommInitRankConfig(&comms[0], ranks, share_id(1, plan.id_maker), rank, &config);
  // Nobody can know which process is to be a rank until that has made its call.
  enter(INIT);
  TRY(settled(code, comms[0]));
  enter(SPLIT);
  code = ncclCommSplit(comms[0], plan.colours >> rank & 1, -rank, &comms[1], NULL);
  TRY(settled(code, comms[1]));
  enter(SHRINK);
  if (rank != plan.excluded) {
    code = ncclCommShrink(comms[0], &plan.excluded, 1, &comms[2], NULL, 0);
    TRY(settled(code, comms[2]));
  }
  enter(COLLECTIVES);
  for (int count = 1; count <= COUNT; count *= 300) {
    for (int i = 0; i < 3; i++) {
      TRY(comms[i] ? try_sum(comms[i], count) : OK);
    }
    TRY(exchange(comms[0]));
  }
  enter(TEARDOWN);
  for (int i = 2; i >= 0; i--) {
    TRY(settled(ncclCommFinalize(comms[i]), comms[i]));
    DO(ncclCommDestroy(comms[i]));
    comms[i] = NULL;
  }
}

static void run_rank(void) {
  Comm comms[3] = {0}, survivors;
  Comm everyone = join(0);
  DO(try_sum(everyone, 1));
  work(comms);
  enter(AFTERWARDS);
  while (rank == plan.victim) {
    pause();
  }
  for (int i = 0; i < 3; i++) {
    DO(ncclCommAbort(comms[i]));
  }
  assert(try_sum(everyone, 1) == REMOTE_ERROR);
  DO(ncclCommShrink(everyone, &plan.victim, 1, &survivors, NULL, SHRINK_ABORT));
  DO(ncclCommAbort(everyone));
  DO(try_sum(survivors, COUNT));
  DO(ncclCommDestroy(survivors));
}

int main(int count, char** arguments) {
  int deaths[PHASES] = {0}, failures = 0;
  double slowest = 0;
  assert(count == 3);
  for (int seed = atoi(arguments[1]); seed < atoi(arguments[2]); seed++) {
    srand48(seed * 2654435761L);
    int size = 3 + lrand48() % 3;
    plan.victim = lrand48() % size;
    plan.id_maker = lrand48() % size;
    plan.phase = lrand48() % AFTERWARDS;
    plan.excluded = (plan.victim + 1 + lrand48() % (size - 1)) % size;
    plan.non_blocking = lrand48();
    plan.colours = lrand48();
    // From 10 µs to 10 ms, with as many short delays as long ones. Teardown is much quicker.
    plan.delay_ns = 1e4 * pow(plan.phase == TEARDOWN ? 50 : 1000, drand48());
    reset_shared();
    int has_failed = run_ranks(size, run_rank) != 0;
    double taken = seconds() - shared->kill_time;
    if (has_failed || taken > DEADLINE) {
      printf("seed %d fails: rank %d of %d died in %s, %.1f s ago\n", seed, plan.victim, size,
             PHASE_NAMES[shared->phase], taken);
      failures++;
    }
    deaths[shared->phase]++;
    slowest = fmax(slowest, taken);
  }
  for (int phase = 0; phase < PHASES; phase++) {
    printf("%s: %d deaths\n", PHASE_NAMES[phase], deaths[phase]);
  }
  printf("%d failures; the slowest job ended %.3f s after the death\n", failures, slowest);
  return failures != 0;
}
