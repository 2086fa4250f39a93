// examples/gups on MPI's one-sided atomics. usage: mpi_gups [-log-size 22]
#include "program.h"

enum { UPDATES_PER_WORD = 4, LOOK_AHEAD = 1024 };

// The table has size words. This rank holds count of them, from index first on.
static long size, block, first, count;
static uint64_t *local;
static MPI_Win table;

static uint64_t next(uint64_t random) { return random << 1 ^ (random >> 63) * 7; }

static uint64_t multiply(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; b; a = next(a), b >>= 1) product ^= (b & 1) * a;
  return product;
}

static uint64_t random_at(long n) {
  uint64_t random = 1;
  for (uint64_t square = next(1); n > 0; square = multiply(square, square), n >>= 1)
    if (n & 1) random = multiply(random, square);
  return random;
}

static long min_long(long a, long b) { return a < b ? a : b; }

static void new_table(void) {
  block = (size + ranks - 1) / ranks, first = min_long(rank * block, size), count = min_long(block, size - first);
  // The hints let an MPI reorder. Open MPI's acc_single_intrinsic is left out, as it slows UCX.
  MPI_Info hints;
  MPI_Info_create(&hints);
  MPI_Info_set(hints, "accumulate_ordering", "none");
  MPI_Info_set(hints, "accumulate_ops", "same_op");
  MPI_Win_allocate(count * sizeof *local, sizeof *local, hints, MPI_COMM_WORLD, &local, &table);
  MPI_Info_free(&hints);
  MPI_Win_lock_all(MPI_MODE_NOCHECK, table);
  for (long i = 0; i < count; i++) local[i] = first + i;
  MPI_Win_sync(table);
  MPI_Barrier(MPI_COMM_WORLD);
}

static void update(void) {
  uint64_t operands[LOOK_AHEAD], random = random_at(UPDATES_PER_WORD * first); // MPI may read an operand until the flush
  for (long remaining = UPDATES_PER_WORD * count; remaining > 0; remaining -= LOOK_AHEAD) {
    for (int i = 0; i < min_long(remaining, LOOK_AHEAD); i++) {
      operands[i] = random = next(random);
      long index = random & (size - 1);
      MPI_Accumulate(operands + i, 1, MPI_UINT64_T, index / block, index % block, 1, MPI_UINT64_T, MPI_BXOR, table);
    }
    MPI_Win_flush_all(table);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

static void verify(void) {
  MPI_Win_sync(table);
  uint64_t random = 1;
  for (long n = 0; n < UPDATES_PER_WORD * size; n++) {
    random = next(random);
    long i = (long)(random & (size - 1)) - first;
    if (i >= 0 && i < count) local[i] ^= random;
  }
  long wrong = 0;
  for (long i = 0; i < count; i++) wrong += local[i] != (uint64_t)(first + i);
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (wrong) FAIL("%ld of %ld words are wrong", wrong, size);
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  int log_size = atoi(get_option(argv, "-log-size", "22"));
  if (log_size < 0 || log_size > 40) FAIL("-log-size is %d, but must be from 0 to 40", log_size);
  size = 1L << log_size;
  new_table();
  ROOT_PRINTF("table 2^%d words, updates %ld, ranks %d\n", log_size, UPDATES_PER_WORD * size, ranks);
  start_clock();
  update();
  double milliseconds = (MPI_Wtime() - origin) * 1e3;
  ROOT_PRINTF("communication took %.3f ms of %.3f ms\n", milliseconds, milliseconds);
  verify();
  ROOT_PRINTF("all %ld words are correct\n", size);
  MPI_Win_unlock_all(table);
  MPI_Win_free(&table);
  MPI_Finalize();
}
