// The halo exchange of internal/bench/halo.go on any MPI. harness.h has the usage.
#include "harness.h"
#include <math.h>

enum { SHIFTS = 6 };

// A shift is one direction of the exchange. A face is side rows of side cells.
static struct shift {
  int from, to;
  size_t ghost, edge, pitch, stride; // the first cells, and the distances between rows and between cells
  MPI_Datatype type;
} shifts[SHIFTS];
static size_t side, cell_count;
static int64_t *cells;
static MPI_Comm grid;
static MPI_Request persistent[2 * SHIFTS], persistent_packed[2 * SHIFTS], persistent_collective;

// The arguments of the neighbor collectives, whose order is the lower and then the upper neighbor of each dimension.
static const int ones[SHIFTS] = {1, 1, 1, 1, 1, 1};
static MPI_Aint edge_addresses[SHIFTS], ghost_addresses[SHIFTS];
static MPI_Datatype types[SHIFTS];

static int64_t *get_packed(char *buffer, int shift) { return (int64_t *)buffer + shift * side * side; }

static void exchange_nonblocking(void) {
  MPI_Request r[2 * SHIFTS];
  for (int i = 0; i < SHIFTS; i++) MPI_Irecv(cells + shifts[i].ghost, 1, shifts[i].type, shifts[i].from, i, grid, r + i);
  for (int i = 0; i < SHIFTS; i++) MPI_Isend(cells + shifts[i].edge, 1, shifts[i].type, shifts[i].to, i, grid, r + SHIFTS + i);
  MPI_Waitall(2 * SHIFTS, r, MPI_STATUSES_IGNORE);
}
static void exchange_persistent(void) {
  MPI_Startall(2 * SHIFTS, persistent);
  MPI_Waitall(2 * SHIFTS, persistent, MPI_STATUSES_IGNORE);
}
static void exchange_collective(void) {
  MPI_Neighbor_alltoallw(cells, ones, edge_addresses, types, cells + 1, ones, ghost_addresses, types, grid);
}
static void exchange_persistent_collective(void) {
  MPI_Start(&persistent_collective);
  MPI_Wait(&persistent_collective, MPI_STATUS_IGNORE);
}

static void copy_face(int64_t *dst, size_t dst_pitch, size_t dst_stride, const int64_t *src, size_t src_pitch, size_t src_stride) {
  for (size_t i = 0, n = side; i < n; i++, dst += dst_pitch, src += src_pitch)
    if (dst_stride == src_stride) memcpy(dst, src, n * sizeof *src);
    else for (size_t j = 0; j < n; j++) dst[j * dst_stride] = src[j * src_stride];
}
static void exchange_packed(void) {
  MPI_Startall(SHIFTS, persistent_packed);
  for (int i = 0; i < SHIFTS; i++) {
    copy_face(get_packed(out, i), side, 1, cells + shifts[i].edge, shifts[i].pitch, shifts[i].stride);
    MPI_Start(persistent_packed + SHIFTS + i);
  }
  for (int i = 0; i < SHIFTS; i++) {
    MPI_Wait(persistent_packed + i, MPI_STATUS_IGNORE);
    copy_face(cells + shifts[i].ghost, shifts[i].pitch, shifts[i].stride, get_packed(in, i), side, 1);
  }
  MPI_Waitall(SHIFTS, persistent_packed + SHIFTS, MPI_STATUSES_IGNORE);
}

static void (*exchange)(void);

// Rewrites and reads only the four faces that have contiguous rows. Every library packs the other two.
static void step(size_t bytes) {
  for (struct shift *s = shifts; s < shifts + 4; s++)
    for (size_t i = 0; i < side; i++) produce((char *)(cells + s->edge + i * s->pitch), side * sizeof *cells);
  exchange();
  for (struct shift *s = shifts; s < shifts + 4; s++)
    for (size_t i = 0; i < side; i++) consume((char *)(cells + s->ghost + i * s->pitch), side * sizeof *cells);
}

#define FOR_EACH_CELL(s, offset) \
  for (struct shift *s = shifts; s < shifts + SHIFTS; s++) \
    for (size_t i = 0, offset = 0; i < side * side; i++, offset = i / side * s->pitch + i % side * s->stride)

// Runs one exchange, and verifies every ghost cell.
static void check(void) {
  FOR_EACH_CELL(s, offset) cells[s->edge + offset] = rank * cell_count + s->edge + offset, cells[s->ghost + offset] = -1;
  exchange();
  // A neighbor collective of Open MPI swaps the two faces from a neighbor that appears twice, which is the same work.
  int may_swap = exchange == exchange_collective || exchange == exchange_persistent_collective;
  FOR_EACH_CELL(s, offset) {
    size_t edge = cells[s->ghost + offset] - s->from * cell_count - offset, opposite = shifts[(s - shifts) ^ 1].edge;
    if (edge != s->edge && !(may_swap && s->from == s->to && edge == opposite)) FAIL("ghost cell %zu is wrong", s->ghost + offset);
  }
}

static void create_halo(size_t bytes) {
  side = lround(sqrt(bytes / sizeof *cells));
  size_t row = side + 2, plane = row * row, strides[3][3] = {{plane, row, 1}, {row, plane, 1}, {1, plane, row}};
  cell_count = plane * row;
  cells = allocate_zeroed(cell_count, sizeof *cells);
  for (int i = 0; i < SHIFTS; i++) {
    struct shift *s = shifts + i;
    int dim = i / 2, is_upward = i % 2 == 0;
    MPI_Cart_shift(grid, dim, is_upward ? 1 : -1, &s->from, &s->to);
    s->pitch = strides[dim][1], s->stride = strides[dim][2];
    s->ghost = (is_upward ? 0 : side + 1) * strides[dim][0] + s->pitch + s->stride;
    s->edge = (is_upward ? side : 1) * strides[dim][0] + s->pitch + s->stride;
    int shape[3] = {row, row, row}, counts[3] = {side, side, side}, origin[3] = {0};
    counts[dim] = 1;
    MPI_Type_create_subarray(3, shape, counts, origin, MPI_ORDER_C, MPI_INT64_T, &s->type);
    MPI_Type_commit(&s->type);
    MPI_Recv_init(cells + s->ghost, 1, s->type, s->from, i, grid, persistent + i);
    MPI_Send_init(cells + s->edge, 1, s->type, s->to, i, grid, persistent + SHIFTS + i);
    MPI_Recv_init(get_packed(in, i), side * side, MPI_INT64_T, s->from, i, grid, persistent_packed + i);
    MPI_Send_init(get_packed(out, i), side * side, MPI_INT64_T, s->to, i, grid, persistent_packed + SHIFTS + i);
    // The receive buffer starts one cell later, since MPI rejects equal buffers.
    types[i] = s->type, edge_addresses[i ^ 1] = s->edge * sizeof *cells, ghost_addresses[i] = (s->ghost - 1) * sizeof *cells;
  }
  MPI_Neighbor_alltoallw_init(cells, ones, edge_addresses, types, cells + 1, ones, ghost_addresses, types, grid, MPI_INFO_NULL,
                              &persistent_collective);
}

static void free_halo(void) {
  MPI_Request_free(&persistent_collective);
  for (int i = 0; i < 2 * SHIFTS; i++) MPI_Request_free(persistent + i), MPI_Request_free(persistent_packed + i);
  for (int i = 0; i < SHIFTS; i++) MPI_Type_free(&shifts[i].type);
  free(cells);
}

// Sets exchange to the variant with derived datatypes that is fastest in a trial round.
static void select_fastest(size_t bytes) {
  void (*variants[])(void) = {exchange_nonblocking, exchange_persistent, exchange_collective, exchange_persistent_collective};
  void (*fastest)(void) = NULL;
  double best = INFINITY;
  current_op = step;
  for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) {
    exchange = variants[i];
    check();
    for (long calls = 1; ; calls *= 2) {
      double seconds = time_round(repeat_op, bytes, calls);
      if (seconds < ROUND_SECONDS / 2) continue;
      if (seconds / calls < best) best = seconds / calls, fastest = exchange;
      break;
    }
  }
  exchange = fastest;
}

static void run_cases(const size_t *sizes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (sizes[i] > MEDIUM_BYTES) continue;
    create_halo(sizes[i]);
    if (is_selected("halo") || is_selected("made-halo")) select_fastest(sizes[i]);
    run_case("halo", step, sizes[i], 1);
    run_case("made-halo", step, sizes[i], 1); // weft's has cells that weft allocated
    exchange = exchange_packed;
    if (is_selected("packed-halo")) check();
    run_case("packed-halo", step, sizes[i], 1);
    free_halo();
  }
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  allocate_buffers();
  int shape[3] = {0}, periodic[3] = {1, 1, 1};
  MPI_Dims_create(ranks, 3, shape);
  MPI_Cart_create(MPI_COMM_WORLD, 3, shape, periodic, 0, &grid);
  run_harness(argc, argv);
  MPI_Finalize();
}
