// The cases that send single words to many peers. Each of weft's active messages is one MPI message. harness.h has the usage.
#include "harness.h"

enum { TABLE_WORDS = 1 << 18, VERTEX_COUNT = 1 << 14, OUT_DEGREE = 16, EDGE_COUNT = VERTEX_COUNT * OUT_DEGREE, UNVISITED = -1 };

static MPI_Win win;
static const uint64_t one = 1;
static uint64_t expected_count;

static void post_to_all(size_t n) {
  uint64_t word;
  for (int i = 0; i < WINDOW; i++)
    if (rank == 0) for (int peer = 1; peer < ranks; peer++) MPI_Send(&one, 1, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD);
    else MPI_Recv(&word, 1, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void update_all(size_t n, long calls) {
  if (rank != 0) {
    expected_count += calls * WINDOW;
    return;
  }
  for (long i = 0; i < calls * WINDOW; i++)
    for (int peer = 1; peer < ranks; peer++) MPI_Accumulate(&one, 1, MPI_UINT64_T, peer, 0, 1, MPI_UINT64_T, MPI_SUM, win);
  MPI_Win_flush_all(win);
}

static void run_updates(const char *name) {
  if (!is_selected(name)) return;
  uint64_t *counter;
  MPI_Win_allocate(64, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &win);
  *counter = expected_count = 0;
  MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
  run_loop(name, update_all, 8, WINDOW * (ranks - 1));
  MPI_Win_sync(win);
  if (*counter != expected_count) FAIL("rank %d received %lu updates, expected %lu", rank, *counter, expected_count);
  MPI_Win_unlock_all(win);
  MPI_Win_free(&win);
}

// The exchange delivers words to a function on their destination ranks, either with a message for each, or aggregated
// into one MPI_Alltoallv. A batch has at most EDGE_COUNT words. A rank's words for itself need no message.
static void (*deliver)(uint64_t word);
static int is_aggregated;
static uint64_t *buckets, *received;
static int *send_counts, *send_offsets, *recv_counts, *recv_offsets;

// An empty message ends a rank's batch. Successive batches alternate between two tags.
static int batch_tag, ended_count, pending_count;
static uint64_t pending_words[WINDOW], incoming_word;
static MPI_Request pending_sends[WINDOW], incoming = MPI_REQUEST_NULL;

// Delivers the words that have arrived.
static void poll_messages(void) {
  while (ended_count < ranks - 1) {
    int done, count;
    MPI_Status status;
    if (incoming == MPI_REQUEST_NULL)
      MPI_Irecv(&incoming_word, 1, MPI_UINT64_T, MPI_ANY_SOURCE, batch_tag, MPI_COMM_WORLD, &incoming);
    MPI_Test(&incoming, &done, &status);
    if (!done) return;
    MPI_Get_count(&status, MPI_UINT64_T, &count);
    if (count) deliver(incoming_word);
    else ended_count++;
  }
}

static void complete_sends(void) {
  for (int done = 0; !done; MPI_Testall(pending_count, pending_sends, &done, MPI_STATUSES_IGNORE)) poll_messages();
  pending_count = 0;
}

static void start_send(int peer, uint64_t word, int count) {
  if (pending_count == WINDOW) complete_sends();
  pending_words[pending_count] = word;
  MPI_Isend(pending_words + pending_count, count, MPI_UINT64_T, peer, batch_tag, MPI_COMM_WORLD, pending_sends + pending_count);
  pending_count++;
}

static void send_word(int peer, uint64_t word) {
  if (is_aggregated) buckets[send_offsets[peer] + send_counts[peer]++] = word;
  else if (peer == rank) deliver(word);
  else start_send(peer, word, 1);
}

static void flush_messages(void) {
  for (int offset = 1; offset < ranks; offset++) start_send((rank + offset) % ranks, 0, 0);
  complete_sends();
  while (ended_count < ranks - 1) poll_messages();
  ended_count = 0;
  batch_tag ^= 1;
}

static void flush_buckets(void) {
  int total = 0;
  MPI_Alltoall(send_counts, 1, MPI_INT, recv_counts, 1, MPI_INT, MPI_COMM_WORLD);
  for (int peer = 0; peer < ranks; total += recv_counts[peer++]) recv_offsets[peer] = total;
  MPI_Alltoallv(buckets, send_counts, send_offsets, MPI_UINT64_T, received, recv_counts, recv_offsets, MPI_UINT64_T, MPI_COMM_WORLD);
  memset(send_counts, 0, ranks * sizeof *send_counts);
  for (int i = 0; i < total; i++) deliver(received[i]);
}

static void flush_batch(void) { is_aggregated ? flush_buckets() : flush_messages(); }

static void allocate_exchange(void) {
  buckets = allocate_zeroed((size_t)ranks * EDGE_COUNT, sizeof *buckets);
  received = allocate_zeroed(EDGE_COUNT + (size_t)ranks * UPDATE_WINDOW, sizeof *received);
  send_counts = allocate_zeroed(ranks, sizeof(int)), send_offsets = allocate_zeroed(ranks, sizeof(int));
  recv_counts = allocate_zeroed(ranks, sizeof(int)), recv_offsets = allocate_zeroed(ranks, sizeof(int));
  for (int peer = 0; peer < ranks; peer++) send_offsets[peer] = peer * EDGE_COUNT;
}

// The finalizer of SplitMix64, on a multiple of its increment.
static uint64_t hash_index(uint64_t index) {
  uint64_t x = (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static uint64_t table[TABLE_WORDS], batch_count;

static int get_owner(uint64_t word) { return (int)(word % TABLE_WORDS) % ranks; }
static void update_table(uint64_t word) { table[(int)(word % TABLE_WORDS) / ranks] ^= word; }

static void send_updates(size_t n) {
  uint64_t first = (batch_count++ * ranks + rank) * UPDATE_WINDOW;
  for (int i = 0; i < UPDATE_WINDOW; i++) {
    uint64_t word = hash_index(first + i);
    send_word(get_owner(word), word);
  }
  flush_batch();
}

static void run_gups(const char *name, int aggregate) {
  if (!is_selected(name)) return;
  is_aggregated = aggregate, deliver = update_table, batch_count = 0;
  run_case(name, send_updates, 8, ranks * UPDATE_WINDOW);
  for (uint64_t i = 0; i < batch_count * ranks * UPDATE_WINDOW; i++)
    if (get_owner(hash_index(i)) == rank) update_table(hash_index(i));
  for (int i = 0; i <= TABLE_WORDS / ranks; i++)
    if (table[i]) FAIL("word %d of the table differs from a serial run", i * ranks + rank);
}

static int depths[VERTEX_COUNT], serial_depths[VERTEX_COUNT], frontiers[2][VERTEX_COUNT], frontier_sizes[2];

static int get_neighbor(int vertex, int edge) { return hash_index(vertex * OUT_DEGREE + edge) % VERTEX_COUNT; }

static void search_serially(void) {
  static int queue[VERTEX_COUNT];
  for (int vertex = 1; vertex < VERTEX_COUNT; vertex++) serial_depths[vertex] = UNVISITED;
  for (int head = 0, tail = 1; head < tail; head++)
    for (int edge = 0; edge < OUT_DEGREE; edge++) {
      int neighbor = get_neighbor(queue[head], edge);
      if (serial_depths[neighbor] != UNVISITED) continue;
      serial_depths[neighbor] = serial_depths[queue[head]] + 1;
      queue[tail++] = neighbor;
    }
}

// Takes a depth in the high half of word, and a vertex in the low half.
static void visit(uint64_t word) {
  int depth = word >> 32, vertex = (uint32_t)word;
  if (depths[vertex / ranks] != UNVISITED) return;
  depths[vertex / ranks] = depth;
  frontiers[depth % 2][frontier_sizes[depth % 2]++] = vertex;
}

// Follows the edges of the vertices at depth, and returns their number on all ranks.
static int expand_frontier(int depth) {
  for (int i = 0; i < frontier_sizes[depth % 2]; i++)
    for (int edge = 0; edge < OUT_DEGREE; edge++) {
      int neighbor = get_neighbor(frontiers[depth % 2][i], edge);
      send_word(neighbor % ranks, (uint64_t)(depth + 1) << 32 | neighbor);
    }
  int edge_count = frontier_sizes[depth % 2] * OUT_DEGREE;
  frontier_sizes[depth % 2] = 0;
  flush_batch();
  MPI_Allreduce(MPI_IN_PLACE, &edge_count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  return edge_count;
}

static void search(size_t n) {
  for (int i = 0; i <= VERTEX_COUNT / ranks; i++) depths[i] = UNVISITED;
  if (rank == 0) visit(0);
  for (int depth = 0; expand_frontier(depth) > 0;) depth++;
  for (int i = 0, vertex = rank; vertex < VERTEX_COUNT; i++, vertex += ranks)
    if (depths[i] != serial_depths[vertex]) FAIL("vertex %d has depth %d, expected %d", vertex, depths[i], serial_depths[vertex]);
}

static void run_search(const char *name, int aggregate) {
  is_aggregated = aggregate, deliver = visit;
  run_case(name, search, 8, EDGE_COUNT);
}

static void run_cases(const size_t *sizes, size_t count) {
  run_case("fanout-post", post_to_all, 8, WINDOW * (ranks - 1));
  run_updates("fanout-update");
  run_gups("am-gups", 0);
  run_gups("alltoallv-gups", 1);
  run_search("am-bfs", 0);
  run_search("alltoallv-bfs", 1);
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  if (ranks < 2) FAIL("the job has %d rank, expected at least 2", ranks);
  allocate_exchange();
  search_serially();
  run_harness(argc, argv);
  MPI_Finalize();
}
