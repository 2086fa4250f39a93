// Times the cases of `weft bench -D cuda` on a CUDA-aware MPI, with every buffer in GPU memory. See harness.h for its arguments.
#include "harness.h"
#include <cuda.h>

enum { BLOCK_COUNT = 1024, CAPACITY = 256 << 20, DATA_TAG = 0, ACK_TAG = 1 };

static void check_driver(CUresult result, const char *call) {
  if (result != CUDA_SUCCESS) FAIL("%s failed with error %d", call, result);
}
#define CHECK_DRIVER(call) check_driver(call, #call)

static char *allocate_on_gpu(void) {
  CUdeviceptr address;
  CHECK_DRIVER(cuMemAlloc(&address, CAPACITY));
  CHECK_DRIVER(cuMemsetD8(address, 0, CAPACITY));
  CHECK_DRIVER(cuCtxSynchronize());
  return (char *)address;
}

static void pingpong(size_t n) {
  if (rank == 0) MPI_Send(out, n, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD);
  if (rank < 2) MPI_Recv(in, n, MPI_BYTE, 1 - rank, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(out, n, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD);
}

// Moves count blocks of n bytes, which are stride bytes apart, from rank 0 to rank 1, which acknowledges them.
static void move_blocks(size_t n, int count, size_t stride) {
  static MPI_Request requests[BLOCK_COUNT];
  if (rank >= 2) return;
  for (int i = 0; i < count; i++) {
    if (rank == 0) MPI_Isend(out + i * stride, n, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
    else MPI_Irecv(in + i * stride, n, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
  }
  MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
  if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  else MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, MPI_COMM_WORLD);
}

static void stream(size_t n) { move_blocks(n, WINDOW, n); }
static void blocks(size_t n) { move_blocks(n, BLOCK_COUNT, 2 * n); }
static void allreduce(size_t n) { MPI_Allreduce(out, in, n / sizeof(float), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }
static void allgather(size_t n) { MPI_Allgather(out, n, MPI_BYTE, in, n, MPI_BYTE, MPI_COMM_WORLD); }

static void broadcast(size_t n) {
  for (int root = 0; root < ranks; root++) MPI_Bcast(in, n, MPI_BYTE, root, MPI_COMM_WORLD);
}

static void run_cases(const size_t *sizes, size_t count) {
  SWEEP("pingpong", pingpong, CAPACITY, 2);
  SWEEP("stream", stream, CAPACITY / WINDOW, WINDOW);
  SWEEP("blocks", blocks, CAPACITY / BLOCK_COUNT / 2, 1);
  SWEEP("allreduce", allreduce, CAPACITY, 1);
  SWEEP("broadcast", broadcast, CAPACITY, ranks);
  SWEEP("allgather", allgather, CAPACITY / (size_t)ranks, 1);
}

int main(int argc, char **argv) {
  // UCX binds to the current context when it starts, so the GPU is chosen first, round robin as in weft.
  const char *local_rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  int gpu_count;
  CUdevice gpu;
  CUcontext context;
  CHECK_DRIVER(cuInit(0));
  CHECK_DRIVER(cuDeviceGetCount(&gpu_count));
  CHECK_DRIVER(cuDeviceGet(&gpu, local_rank ? atoi(local_rank) % gpu_count : 0));
  CHECK_DRIVER(cuDevicePrimaryCtxRetain(&context, gpu));
  CHECK_DRIVER(cuCtxSetCurrent(context));
  init_job(&argc, &argv);
  out = allocate_on_gpu();
  in = allocate_on_gpu();
  run_harness(argc, argv);
  MPI_Finalize();
}
