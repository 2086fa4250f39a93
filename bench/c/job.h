// What every MPI program here shares: the rank, allocation and error handling.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef THREAD_LEVEL
#define THREAD_LEVEL MPI_THREAD_SINGLE
#endif

static int rank, ranks;

#define ROOT_PRINTF(...) (rank == 0 ? printf(__VA_ARGS__) : 0)
#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), MPI_Abort(MPI_COMM_WORLD, 1), exit(1))

static void init_job(int *argc, char ***argv) {
  int provided;
  MPI_Init_thread(argc, argv, THREAD_LEVEL, &provided);
  if (provided < THREAD_LEVEL) FAIL("the thread level is %d, expected %d", provided, THREAD_LEVEL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static inline void *allocate_zeroed(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) FAIL("no memory for %zu elements of %zu bytes", count, size);
  return memory;
}
