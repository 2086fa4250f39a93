// What the three whole programs share: options and timing.
#include "job.h"

static double origin, communicating;

#define TIMED(...) do { communicating -= MPI_Wtime(); __VA_ARGS__; communicating += MPI_Wtime(); } while (0)

// Returns the word after a flag, so that the programs take the command lines of the Go examples.
static const char *get_option(char **argv, const char *flag, const char *fallback) {
  for (; *argv && argv[1]; argv++)
    if (!strcmp(*argv, flag)) return argv[1];
  return fallback;
}

static void start_clock(void) { origin = MPI_Wtime(), communicating = 0; }

// Prints the time of the rank that communicates least, since the others also wait for it.
static inline void report_times(void) {
  double seconds[2] = {MPI_Wtime() - origin, -communicating};
  MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  ROOT_PRINTF("communication took %.3f ms of %.3f ms\n", -seconds[1] * 1e3, seconds[0] * 1e3);
}
