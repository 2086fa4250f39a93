// The cases with many goroutines, on threads that share one communicator. harness.h has the usage.
#define THREAD_LEVEL MPI_THREAD_MULTIPLE
#include "harness.h"
#include <pthread.h>

// The threads persist across rounds, so that their creation is not timed. A round of 0 calls ends them.
static pthread_barrier_t round_barrier;
static long round_calls;
static void (*thread_op)(int index);

static void *run_thread(void *index) {
  for (;;) {
    pthread_barrier_wait(&round_barrier);
    if (!round_calls) return NULL;
    for (long i = 0; i < round_calls; i++) thread_op((intptr_t)index);
    pthread_barrier_wait(&round_barrier);
  }
}

static void run_round(size_t n, long calls) {
  round_calls = calls;
  pthread_barrier_wait(&round_barrier);
  if (calls) pthread_barrier_wait(&round_barrier);
}

// Times op on count threads of this rank.
static void run_on_threads(const char *name, void (*op)(int), int count, int ops_per_call) {
  if (!is_selected(name)) return;
  pthread_t *threads = allocate_zeroed(count, sizeof *threads);
  thread_op = op;
  pthread_barrier_init(&round_barrier, NULL, count + 1);
  for (intptr_t i = 0; i < count; i++)
    if (pthread_create(threads + i, NULL, run_thread, (void *)i)) FAIL("cannot create thread %d of %d", (int)i, count);
  run_loop(name, run_round, 8, ops_per_call);
  run_round(0, 0);
  for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
  pthread_barrier_destroy(&round_barrier);
  free(threads);
}

static void pingpong(int tag) {
  uint64_t word = tag;
  for (int sender = 0; sender < 2; sender++)
    if (sender == rank) MPI_Send(&word, 1, MPI_UINT64_T, 1 - rank, tag, MPI_COMM_WORLD);
    else MPI_Recv(&word, 1, MPI_UINT64_T, 1 - rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// Every thread of rank 0 sends to the one thread of rank 1.
static void send_concurrently(int index) {
  uint64_t word = index;
  if (rank == 0) MPI_Send(&word, 1, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
  else for (int i = 0; i < thread_count; i++) MPI_Recv(&word, 1, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void run_cases(const size_t *sizes, size_t count) {
  run_on_threads("goroutines", pingpong, thread_count, 2 * thread_count);
  run_on_threads("crowd-send", send_concurrently, rank == 0 ? thread_count : 1, thread_count);
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  if (ranks != 2) FAIL("the job has %d ranks, expected 2", ranks);
  run_harness(argc, argv);
  MPI_Finalize();
}
