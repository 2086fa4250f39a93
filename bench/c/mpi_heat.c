// examples/heat on MPI, without the picture. usage: mpi_heat [-size 512] [-steps 2000]
#include <math.h>

#include "program.h"

enum { HALO_TAG, STRIP_TAG };
static const double diffusion = 0.2, coil_power = 0.6;

// Rows -1 and rows of current and next are the halo.
typedef struct { int rows, columns; double *current, *next, *heating; } strip;

static double coil(double x, double y) {
  const double pitch = 0.26, width = 0.018, innermost = 0.07, outermost = 0.8;
  x += pitch / 4;
  double radius = hypot(x, y), off_wire = remainder(radius - pitch * atan2(y, x) / (2 * M_PI), pitch), wire = radius - off_wire;
  return wire < innermost || wire > outermost ? 0 : exp(-off_wire * off_wire / (2 * width * width));
}

static double position(int i, int size) { return (2.0 * i + 1) / size - 1; }

static strip new_strip(int size, int first, int end) {
  int rows = end - first;
  strip s = {rows, size, allocate_zeroed((rows + 2) * size, sizeof(double)), allocate_zeroed((rows + 2) * size, sizeof(double)), allocate_zeroed(rows * size, sizeof(double))};
  for (int i = 0; i < rows * size; i++) s.heating[i] = coil_power * coil(position(i % size, size), position(first + i / size, size));
  return s;
}

static double *row(const strip *s, int i) { return s->current + (i + 1) * s->columns; }

static void compute(const strip *s, int first, int end) {
  int columns = s->columns;
  for (int i = first; i < end; i++) {
    const double *here = row(s, i), *above = row(s, i - 1), *below = row(s, i + 1), *heating = s->heating + i * columns;
    double *restrict next = s->next + (i + 1) * columns, left = 0;
    for (int j = 0; j < columns; j++) {
      double center = here[j], right = j + 1 < columns ? here[j + 1] : 0;
      next[j] = center + diffusion * (above[j] + below[j] + left + right - 4 * center) + heating[j];
      left = center;
    }
  }
}

static void commit(strip *s) {
  double *old = s->current;
  s->current = s->next, s->next = old;
}

// Returns how many requests it has started.
static int start_halo_exchange(const strip *s, int neighbor, int edge, int halo, MPI_Request *requests) {
  if (neighbor < 0 || neighbor >= ranks) return 0;
  MPI_Irecv(row(s, halo), s->columns, MPI_DOUBLE, neighbor, HALO_TAG, MPI_COMM_WORLD, requests);
  MPI_Isend(row(s, edge), s->columns, MPI_DOUBLE, neighbor, HALO_TAG, MPI_COMM_WORLD, requests + 1);
  return 2;
}

static void advance(strip *s) {
  MPI_Request requests[4];
  MPI_Status statuses[4];
  int count;
  TIMED(count = start_halo_exchange(s, rank - 1, 0, -1, requests); count += start_halo_exchange(s, rank + 1, s->rows - 1, s->rows, requests + count));
  compute(s, 1, s->rows - 1);
  TIMED(MPI_Waitall(count, requests, statuses));
  compute(s, 0, 1);
  compute(s, s->rows - 1, s->rows);
  commit(s);
}

static void solve(strip *s, long steps) {
  for (long step = 1; step <= steps; step++) {
    advance(s);
    int tenths = step * 10 / steps;
    if (tenths == (step - 1) * 10 / steps) continue;
    double hottest = 0;
    for (int i = 0; i < s->rows * s->columns; i++) hottest = fmax(hottest, row(s, 0)[i]);
    TIMED(MPI_Allreduce(MPI_IN_PLACE, &hottest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD));
    ROOT_PRINTF("[%-10.*s] step %6ld, hottest point %6.1f degrees above ambient\n", tenths, "##########", step, hottest);
  }
}

// Returns the whole plate on rank 0.
static double *gather(const strip *s) {
  int size = s->columns;
  if (rank != 0) {
    TIMED(MPI_Send(row(s, 0), s->rows * size, MPI_DOUBLE, 0, STRIP_TAG, MPI_COMM_WORLD));
    return NULL;
  }
  double *plate = memcpy(allocate_zeroed(size * size, sizeof(double)), row(s, 0), s->rows * size * sizeof(double));
  for (int from = 1; from < ranks; from++) {
    int first = size * from / ranks;
    TIMED(MPI_Recv(plate + first * size, (size - first) * size, MPI_DOUBLE, from, STRIP_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  }
  return plate;
}

static void compare_with_serial(const double *plate, int size, int steps) {
  strip whole = new_strip(size, 0, size);
  for (int step = 0; step < steps; step++) compute(&whole, 0, size), commit(&whole);
  for (int i = 0; i < size * size; i++)
    if (plate[i] != row(&whole, 0)[i]) FAIL("row %d, column %d is %g, but %g in a serial run", i / size, i % size, plate[i], row(&whole, 0)[i]);
  ROOT_PRINTF("every cell matches a serial run\n");
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  int size = atoi(get_option(argv, "-size", "512")), steps = atoi(get_option(argv, "-steps", "2000"));
  if (size < ranks || size > 8192 || steps < 1) FAIL("-size must be from %d to 8192, and -steps at least 1", ranks);
  ROOT_PRINTF("plate %d x %d, steps %d, ranks %d\n", size, size, steps, ranks);
  strip local = new_strip(size, size * rank / ranks, size * (rank + 1) / ranks);
  MPI_Barrier(MPI_COMM_WORLD);
  start_clock();
  solve(&local, steps);
  double *plate = gather(&local);
  report_times();
  if (rank == 0) compare_with_serial(plate, size, steps);
  MPI_Finalize();
}
