// Times benchmark cases as internal/bench does, and prints "name bytes nanoseconds-per-operation" for each.
// usage: PROGRAM [NAME,NAME... [BYTES...]]
//        PROGRAM --follow FIFO
// A program defines run_cases, and calls run_harness.
#include "job.h"
#include <fcntl.h>
#include <unistd.h>

enum { WINDOW = 64, UPDATE_WINDOW = 1024, UPDATE_STRIDE = 67, MEDIUM_BYTES = 1 << 20, MAX_BYTES = 16 << 20 };
enum { ROUNDS = 5, REQUEST_BYTES = 64 };
static const double ROUND_SECONDS = 0.02;

static char *out, *in;
static volatile uint64_t sink;
static const char *selection;
static int thread_count = 10;       // for the cases that have threads; a request sets it
static void (*idle_progress)(void); // if set, runs while a rank waits for the others at the end of a round

static void run_cases(const size_t *sizes, size_t count);

static inline void allocate_buffers(void) {
  size_t capacity = (size_t)MEDIUM_BYTES * (ranks > WINDOW ? ranks : WINDOW);
  out = memset(aligned_alloc(4096, capacity), 1, capacity);
  in = memset(aligned_alloc(4096, capacity), 1, capacity);
}

// A sender rewrites its payload and a receiver reads it, one word per cache line,
// so that no library is timed without moving the lines between caches.
static inline void produce(char *p, size_t n) {
  for (size_t i = 0; i + 8 <= n; i += 64) *(uint64_t *)(p + i) = i;
}
static inline void consume(char *p, size_t n) {
  uint64_t sum = 0;
  for (size_t i = 0; i + 8 <= n; i += 64) sum += *(uint64_t *)(p + i);
  sink = sum;
}

// A loop makes the calls of one round.
typedef void loop_function(size_t bytes, long calls);

// Returns the slowest rank's time for one round.
static double time_round(loop_function *loop, size_t n, long calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  loop(n, calls);
  double elapsed = MPI_Wtime() - start, slowest;
  if (!idle_progress) {
    MPI_Allreduce(&elapsed, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return slowest;
  }
  MPI_Request request;
  MPI_Iallreduce(&elapsed, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD, &request);
  for (int done = 0; !done; MPI_Test(&request, &done, MPI_STATUS_IGNORE)) idle_progress();
  return slowest;
}

static int compare_doubles(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static int is_selected(const char *name) {
  for (const char *at = selection; at && (at = strstr(at, name)); at++)
    if ((at == selection || at[-1] == ',') && strchr(",", at[strlen(name)])) return 1;
  return !selection;
}

static void run_loop(const char *name, loop_function *loop, size_t n, int ops_per_call) {
  if (!is_selected(name)) return;
  double warm_up_seconds = time_round(loop, n, 2), times[ROUNDS];
  long calls = warm_up_seconds > 10 * ROUND_SECONDS ? 1 : 2;
  while (time_round(loop, n, calls) < ROUND_SECONDS) calls *= 2;
  for (int i = 0; i < ROUNDS; i++) times[i] = time_round(loop, n, calls);
  qsort(times, ROUNDS, sizeof *times, compare_doubles);
  ROOT_PRINTF("%s %zu %.2f\n", name, n, times[ROUNDS / 2] * 1e9 / calls / ops_per_call);
  fflush(stdout);
}

static void (*current_op)(size_t);
static void repeat_op(size_t n, long calls) {
  for (long i = 0; i < calls; i++) current_op(n);
}

// Is run_loop for a loop that only repeats op.
static inline void run_case(const char *name, void (*op)(size_t), size_t n, int ops_per_call) {
  current_op = op;
  run_loop(name, repeat_op, n, ops_per_call);
}

#define SWEEP(name, op, limit, ops) for (size_t i = 0; i < count; i++) if (sizes[i] <= limit) run_case(name, op, sizes[i], ops)

// Runs one benchmark case for each request, "NAME BYTES THREADS" padded to REQUEST_BYTES and written once for every
// rank, until the FIFO closes. Between requests it prints "ready" and all ranks sleep, so that a job,
// which takes a second or two to start, can alternate with other programs.
static void serve_requests(const char *fifo) {
  int fd = open(fifo, O_RDONLY);
  if (fd < 0) FAIL("cannot open %s: %m", fifo);
  char request[REQUEST_BYTES + 1] = {0}, name[REQUEST_BYTES + 1];
  size_t size;
  selection = name;
  for (;;) {
    MPI_Barrier(MPI_COMM_WORLD);
    ROOT_PRINTF("ready\n");
    fflush(stdout);
    if (read(fd, request, REQUEST_BYTES) != REQUEST_BYTES || sscanf(request, "%s %zu %d", name, &size, &thread_count) != 3) break;
    run_cases(&size, 1);
  }
  selection = NULL;
}

static void run_harness(int argc, char **argv) {
  if (argc == 3 && !strcmp(argv[1], "--follow")) {
    serve_requests(argv[2]);
    return;
  }
  selection = argc > 1 ? argv[1] : NULL;
  size_t sizes[16] = {8, 1024, 65536, MEDIUM_BYTES, MAX_BYTES}, count = 5;
  if (argc > 2) for (count = 0; count + 2 < argc && count < 16; count++) sizes[count] = atol(argv[count + 2]);
  run_cases(sizes, count);
}
