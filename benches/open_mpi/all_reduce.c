// Times MPI_Allreduce as `ringwright bench` times its own: `all_reduce CALLS BYTES` prints the
// microseconds of an out-of-place f32 sum, as the median of five batches between barriers.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 5, WARM_UP = 5 };

static int compare(const void* a, const void* b) {
  double left = *(const double*)a, right = *(const double*)b;
  return (left > right) - (left < right);
}

int main(int count, char** arguments) {
  int rank, calls = count == 3 ? atoi(arguments[1]) : 0,
            elements = count == 3 ? atoi(arguments[2]) / 4 : 0;
  if (calls < 1 || elements < 1) {
    return fputs("usage: all_reduce CALLS BYTES\n", stderr), 2;
  }
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  float *input = malloc(4ul * elements), *output = malloc(4ul * elements);
  for (int i = 0; i < elements; i++) {
    input[i] = i % 1000 + rank;
  }
  for (int i = 0; i < WARM_UP; i++) {
    MPI_Allreduce(input, output, elements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  double times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) {
      MPI_Allreduce(input, output, elements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    times[batch] = (MPI_Wtime() - start) / calls;
  }
  qsort(times, BATCHES, sizeof *times, compare);
  if (rank == 0) {
    printf("%.3f\n", 1e6 * times[BATCHES / 2]);
  }
  return MPI_Finalize();
}
