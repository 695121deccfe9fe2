// A program written for NCCL.
// The first argument picks what it does; under a launcher the second names a file for the id.
#include "declarations.h"

#define EXPECT(call, count, value)    \
  do {                                \
    DO(call);                         \
    for (int i = 0; i < (count); i++) \
      assert(out[i] == (value));      \
  } while (0)

static int rank, ranks, in[8 * LEN], out[8 * LEN];

static Comm join(const char* path) {
  Id id;
  Comm world;
  FILE* file;
  rank = atoi(getenv("RANK")), ranks = atoi(getenv("WORLD_SIZE"));
  if (rank == 0) {
    DO(ncclGetUniqueId(&id));
    assert((file = fopen(path, "w")) && fwrite(&id, sizeof id, 1, file) && !fclose(file));
  }
  for (int whole = 0; !whole; usleep(1000)) {
    if ((file = fopen(path, "r"))) {
      whole = fread(&id, sizeof id, 1, file), fclose(file);
    }
  }
  DO(ncclCommInitRank(&world, ranks, id, rank));
  for (int i = 0; i < 8 * LEN; i++) {
    in[i] = i + rank;
  }
  return world;
}

static void collectives(Comm world) {
  int total = ranks * (ranks - 1) / 2, op, factor = rank;
  EXPECT(ncclAllReduce(in, out, LEN, I32, MAX, world, NULL), LEN, i + ranks - 1);
  EXPECT(ncclAllReduce(in, out, LEN, I32, AVG, world, NULL), LEN, i + total / ranks);
  EXPECT(ncclReduceScatter(in, out, LEN, I32, SUM, world, NULL), LEN,
         (rank * LEN + i) * ranks + total);
  EXPECT(ncclAllGather(in, out, LEN, I32, world, NULL), ranks * LEN, i % LEN + i / LEN);
  EXPECT(ncclAlltoAll(in, out, LEN, I32, world, NULL), ranks * LEN, rank * LEN + i % LEN + i / LEN);
  EXPECT(ncclBroadcast(in, out, LEN, I32, 1, world, NULL), LEN, i + 1);
  EXPECT(ncclReduce(in, out, LEN, I32, SUM, 1, world, NULL), rank == 1 ? LEN : 0,
         i * ranks + total);
  EXPECT(ncclGather(in, out, LEN, I32, 1, world, NULL), rank == 1 ? ranks * LEN : 0,
         i % LEN + i / LEN);
  EXPECT(ncclScatter(in, out, LEN, I32, 1, world, NULL), LEN, rank * LEN + i + 1);
  DO(ncclRedOpCreatePreMulSum(&op, &factor, I32, ON_HOST, world));
  EXPECT(ncclAllReduce(in, out, LEN, I32, op, world, NULL), LEN,
         i * total + total * (2 * ranks - 1) / 3);
  DO(ncclRedOpDestroy(op, world));
  DO(ncclCommFinalize(world));
  DO(ncclCommDestroy(world));
}

// Four ranks, of which each pair has a group that it never destroys.
static void train(Comm world) {
  Comm pair;
  DO(ncclCommSplit(world, rank % 2, 0, &pair, NULL));
  for (int step = 0; step < 50; step++) {
    for (int layer = 0; layer < 3; layer++) {
      EXPECT(ncclAllReduce(in, out, LEN, I32, SUM, pair, NULL), LEN, 2 * (i + rank % 2) + 2);
    }
    DO(ncclGroupStart());
    DO(ncclSend(in, 3, I32, (rank + 1) % ranks, world, NULL));
    DO(ncclRecv(out, 3, I32, (rank + ranks - 1) % ranks, world, NULL));
    EXPECT(ncclGroupEnd(), 3, i + (rank + ranks - 1) % ranks);
    DO(ncclAllGather(in, out, LEN, F32, world, NULL));
  }
  DO(ncclCommDestroy(world));
}

// The last rank stays away from the second call, and the others shrink once that has failed.
static void withhold(Comm world) {
  Comm rest;
  int last = ranks - 1, state;
  DO(ncclAllGather(in, out, LEN, I32, world, NULL));
  printf("%d\n", getpid()), fflush(stdout);
  while (rank == last) {
    pause();
  }
  assert(ncclAllReduce(in, out, LEN, I32, SUM, world, NULL) == REMOTE_ERROR);
  puts(ncclGetLastError(world));
  assert(ncclCommGetAsyncError(world, &state) == OK && state == REMOTE_ERROR);
  DO(ncclCommShrink(world, &last, 1, &rest, NULL, SHRINK_ABORT));
  assert(ncclCommGetAsyncError(world, &state) == OK && state == OK);
  DO(ncclCommAbort(world));
  EXPECT(ncclAllReduce(in, out, LEN, I32, MAX, rest, NULL), LEN, i + last - 1);
  DO(ncclCommDestroy(rest));
}

static void one_thread(void) {
  Id id;
  Comm comms[2];
  Config config = {{sizeof config, 0xcafebeef, 22809}, .blocking = 0, .name = "mine"};
  int state, number, *buffers[2];
  void* registration;
  DO(ncclGetUniqueId(&id));
  assert(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == IN_PROGRESS);
  assert(ncclCommGetAsyncError(comms[0], &state) == OK && state == IN_PROGRESS);
  assert(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config) == IN_PROGRESS);
  for (int r = 0; r < 2; r++) {
    do {
      DO(ncclCommGetAsyncError(comms[r], &state));
    } while (state == IN_PROGRESS);
    assert(state == OK && ncclCommUserRank(comms[r], &number) == OK && number == r);
    DO(ncclMemAlloc(&buffers[r], sizeof(int)));
    DO(ncclCommRegister(comms[r], buffers[r], sizeof(int), &registration));
    *buffers[r] = 20 + r;
  }
  DO(ncclGroupStart());
  for (int r = 0; r < 2; r++) {
    DO(ncclAllReduce(buffers[r], buffers[r], 1, I32, SUM, comms[r], NULL));
  }
  DO(ncclGroupEnd());
  assert(*buffers[0] == 41 && *buffers[1] == 41);
  DO(ncclCommDeregister(comms[1], registration));

  REFUSED(ncclAllReduce(in, out, 1, 99, SUM, comms[0], NULL), INVALID_ARGUMENT,
          "99 is no data type");
  REFUSED(ncclAllReduce(in, out, 1, I32, 99, comms[0], NULL), INVALID_ARGUMENT,
          "99 is no reduction");
  REFUSED(ncclAllReduce(NULL, out, 1, I32, SUM, comms[0], NULL), INVALID_ARGUMENT, "null");
  REFUSED(ncclBroadcast(in, out, 1, I32, 2, comms[0], NULL), INVALID_ARGUMENT, "root 2");
  REFUSED(ncclSend(in, 1, I32, -1, comms[0], NULL), INVALID_ARGUMENT, "peer is -1");
  REFUSED(ncclCommCount(comms[0], NULL), INVALID_ARGUMENT, "null");
  REFUSED(ncclMemFree(in), INVALID_ARGUMENT, "not from ncclMemAlloc");
  REFUSED(ncclGroupEnd(), INVALID_USAGE, "no group");
  REFUSED(ncclDevCommCreate(), INVALID_USAGE, "no device API");
  for (int r = 0; r < 2; r++) {
    assert(ncclMemFree(buffers[r]) == OK && ncclCommDestroy(comms[r]) == OK);
  }
  REFUSED(ncclCommCount(comms[0], &number), INVALID_ARGUMENT, "destroyed");
  REFUSED(ncclCommInitRank(comms, 2, (Id){"junk"}, 0), INVALID_ARGUMENT, "unique id");

  // A set-up that nobody else comes to can be given up.
  DO(ncclGetUniqueId(&id));
  assert(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == IN_PROGRESS);
  DO(ncclCommAbort(comms[0]));
  assert(ncclGetVersion(&number) == OK && number == 23207 && *ncclGetErrorString(-1));
}

int main(int count, char** arguments) {
  alarm(120);
  if (count == 2) {
    one_thread();
  } else if (!strcmp(arguments[1], "collectives")) {
    collectives(join(arguments[2]));
  } else if (!strcmp(arguments[1], "train")) {
    train(join(arguments[2]));
  } else {
    withhold(join(arguments[2]));
  }
}
