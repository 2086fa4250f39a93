// The benchmark grid on any MPI. harness.h has the usage.
#include "harness.h"

static MPI_Win win;

static void pingpong(size_t n) {
  if (rank > 1) return;
  for (int sender = 0; sender < 2; sender++)
    if (sender == rank) { produce(out, n); MPI_Send(out, n, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD); }
    else { MPI_Recv(in, n, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); consume(in, n); }
}
static void stream(size_t n) {
  MPI_Request r[WINDOW];
  if (rank == 0) {
    for (int i = 0; i < WINDOW; i++) { produce(out + i * n, n); MPI_Isend(out + i * n, n, MPI_BYTE, 1, 0, MPI_COMM_WORLD, r + i); }
    MPI_Waitall(WINDOW, r, MPI_STATUSES_IGNORE);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  } else if (rank == 1) {
    for (int i = 0; i < WINDOW; i++) MPI_Irecv(in + i * n, n, MPI_BYTE, 0, 0, MPI_COMM_WORLD, r + i);
    for (int i = 0; i < WINDOW; i++) { MPI_Wait(r + i, MPI_STATUS_IGNORE); consume(in + i * n, n); }
    MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
  }
}
static void put(size_t n) { if (rank == 0) { produce(out, n); MPI_Put(out, n, MPI_BYTE, 1, 0, n, MPI_BYTE, win); MPI_Win_flush(1, win); } }
static void get(size_t n) { if (rank == 0) { MPI_Get(in, n, MPI_BYTE, 1, 0, n, MPI_BYTE, win); MPI_Win_flush(1, win); consume(in, n); } }
static void fetch_add(size_t n) { if (rank == 0) { MPI_Fetch_and_op(out, in, MPI_UINT64_T, 1, 0, MPI_SUM, win); MPI_Win_flush(1, win); } }
static void updates(size_t n) {
  if (rank != 0) return;
  for (int i = 0; i < UPDATE_WINDOW; i++) MPI_Accumulate(out, 1, MPI_UINT64_T, 1, i * UPDATE_STRIDE * 8, 1, MPI_UINT64_T, MPI_SUM, win);
  MPI_Win_flush(1, win);
}
static MPI_Datatype get_strided_type(size_t n) {
  static MPI_Datatype type;
  static size_t type_bytes;
  if (type_bytes != n) {
    if (type_bytes) MPI_Type_free(&type);
    MPI_Type_vector(n / 8, 1, 2, MPI_UINT64_T, &type);
    MPI_Type_commit(&type);
    type_bytes = n;
  }
  return type;
}
static void strided_put(size_t n) { if (rank == 0) { produce(out, 2 * n); MPI_Put(out, 1, get_strided_type(n), 1, 0, n / 8, MPI_UINT64_T, win); MPI_Win_flush(1, win); } }
static void spread_put(size_t n) { if (rank == 0) { produce(out, 2 * n); MPI_Put(out, 1, get_strided_type(n), 1, 0, 1, get_strided_type(n), win); MPI_Win_flush(1, win); } }
static void packed_put(size_t n) {
  if (rank != 0) return;
  produce(out, 2 * n);
  for (size_t i = 0; i < n / 8; i++) ((uint64_t *)in)[i] = ((uint64_t *)out)[2 * i];
  MPI_Put(in, n, MPI_BYTE, 1, 0, n, MPI_BYTE, win);
  MPI_Win_flush(1, win);
}
static void barrier(size_t n) { MPI_Barrier(MPI_COMM_WORLD); }
static void allreduce(size_t n) { produce(out, n); MPI_Allreduce(out, in, n / 8, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD); consume(in, n); }
static void broadcast(size_t n) {
  static int root;
  root = (root + 1) % ranks;
  if (rank == root) produce(out, n);
  MPI_Bcast(rank == root ? out : in, n, MPI_BYTE, root, MPI_COMM_WORLD);
  if (rank != root) consume(in, n);
}
static void allgather(size_t n) { produce(out, n); MPI_Allgather(out, n, MPI_BYTE, in, n, MPI_BYTE, MPI_COMM_WORLD); consume(in, n * ranks); }
static void alltoall(size_t n) { produce(out, n * ranks); MPI_Alltoall(out, n, MPI_BYTE, in, n, MPI_BYTE, MPI_COMM_WORLD); consume(in, n * ranks); }

static void run_cases(const size_t *sizes, size_t count) {
  SWEEP("pingpong", pingpong, MAX_BYTES, 2);
  SWEEP("made-pingpong", pingpong, MAX_BYTES, 2); // weft's has buffers that weft allocated
  SWEEP("made-allreduce", allreduce, MAX_BYTES, 1);
  SWEEP("stream", stream, MEDIUM_BYTES, WINDOW);
  run_case("barrier", barrier, 0, 1);
  SWEEP("allreduce", allreduce, MAX_BYTES, 1);
  SWEEP("broadcast", broadcast, MEDIUM_BYTES, 1);
  SWEEP("allgather", allgather, MEDIUM_BYTES, 1);
  SWEEP("alltoall", alltoall, MEDIUM_BYTES, 1);
  if (!selection || strstr(selection, "put") || is_selected("get") || is_selected("fetch-add") || is_selected("updates")) {
    char *base;
    MPI_Win_allocate(2 * MEDIUM_BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_lock_all(0, win);
    SWEEP("put", put, MEDIUM_BYTES, 1);
    SWEEP("get", get, MEDIUM_BYTES, 1);
    run_case("fetch-add", fetch_add, 8, 1);
    run_case("updates", updates, 8, UPDATE_WINDOW);
    SWEEP("strided-put", strided_put, MEDIUM_BYTES, 1);
    SWEEP("spread-put", spread_put, MEDIUM_BYTES, 1);
    SWEEP("packed-put", packed_put, MEDIUM_BYTES, 1);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
  }
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  allocate_buffers();
  run_harness(argc, argv);
  MPI_Finalize();
}
