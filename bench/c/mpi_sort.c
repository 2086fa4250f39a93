// examples/sort on MPI. usage: mpi_sort [-class S|W|A|B]
#include "program.h"

enum { ITERATIONS = 10, PROBES = 5, BUCKET_BITS = 10, BUCKETS = 1 << BUCKET_BITS, RANDOM_BITS = 46 };

// In iteration i, rank + drift * (i - lag) keys are less than the one at index.
typedef struct { long index, rank, drift, lag; } probe;
typedef struct { const char *name; long keys; int key_bits; probe probes[PROBES]; } class;

static const class classes[] = {
    {"S", 1 << 16, 11, {{48427, 0, +1, 0}, {17148, 18, +1, 0}, {23627, 346, +1, 0}, {62548, 64917, -1, 0}, {4431, 65463, -1, 0}}},
    {"W", 1 << 20, 16, {{357773, 1249, +1, 2}, {934767, 11698, +1, 2}, {875723, 1039987, -1, 0}, {898999, 1043896, -1, 0}, {404505, 1048018, -1, 0}}},
    {"A", 1 << 23, 19, {{2112377, 104, +1, 1}, {662041, 17523, +1, 1}, {5336171, 123928, +1, 1}, {3642833, 8288932, -1, 1}, {4250760, 8388264, -1, 1}}},
    {"B", 1 << 25, 21, {{41869, 33422937, -1, 0}, {812306, 10244, +1, 0}, {5102857, 59149, +1, 0}, {18232239, 33135281, -1, 0}, {26860214, 99, +1, 0}}},
};
static class c;

// This rank's unsorted keys are those from index first on.
static struct { long first, count; int32_t *keys, *outgoing; } local;

// All the job's keys with values from low up to end. less[v - low] counts the job's keys under v.
static struct { long count, low, end; int32_t *keys, *less; } range;

static void make_keys(void) {
  const uint64_t multiplier = 1220703125;
  local.first = c.keys * rank / ranks, local.count = c.keys * (rank + 1) / ranks - local.first;
  local.keys = allocate_zeroed(local.count, 4), local.outgoing = allocate_zeroed(local.count, 4);
  range.keys = allocate_zeroed(c.keys, 4), range.less = allocate_zeroed(1 << c.key_bits, 4); // only what is used takes pages
  uint64_t x = 314159265;
  for (uint64_t skip = 4 * local.first, factor = multiplier; skip > 0; skip /= 2, factor *= factor)
    if (skip % 2) x *= factor;
  for (long i = 0; i < local.count; i++) {
    uint64_t sum = 0;
    for (int j = 0; j < 4; j++) sum += x = x * multiplier % (1ull << RANDOM_BITS);
    local.keys[i] = sum >> (RANDOM_BITS + 2 - c.key_bits);
  }
}

static int owns_index(long index) { return index >= local.first && index < local.first + local.count; }

static void modify_keys(int iteration) {
  if (owns_index(iteration)) local.keys[iteration - local.first] = iteration;
  if (owns_index(iteration + ITERATIONS)) local.keys[iteration + ITERATIONS - local.first] = (1 << c.key_bits) - iteration;
}

static void prefix_sums(long *totals, const long *counts, int n) {
  totals[0] = 0;
  for (int i = 0; i < n; i++) totals[i + 1] = totals[i] + counts[i];
}

static int first_bucket(const long *before, int of_rank) {
  int bucket = 0;
  while (before[bucket] < c.keys * of_rank / ranks) bucket++;
  return bucket;
}

static void count_values(long low, long end, long below) {
  int32_t *less = memset(range.less, 0, (end - low + 1) * 4);
  less[0] = below;
  for (long i = 0; i < range.count; i++) less[range.keys[i] - low + 1]++;
  for (long i = 0; i < end - low; i++) less[i + 1] += less[i];
  range.low = low, range.end = end;
}

static void rank_keys(void) {
  int shift = c.key_bits - BUCKET_BITS;
  long counts[BUCKETS] = {0}, totals[BUCKETS], next[BUCKETS + 1], before[BUCKETS + 1];
  for (long i = 0; i < local.count; i++) counts[local.keys[i] >> shift]++;
  MPI_Request counting;
  TIMED(MPI_Iallreduce(counts, totals, BUCKETS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD, &counting));
  prefix_sums(next, counts, BUCKETS);
  for (long i = 0; i < local.count; i++) local.outgoing[next[local.keys[i] >> shift]++] = local.keys[i];
  TIMED(MPI_Wait(&counting, MPI_STATUS_IGNORE));

  prefix_sums(before, totals, BUCKETS);
  int sending[ranks], receiving[ranks], sent_from[ranks], received_at[ranks];
  for (int to = 0; to < ranks; to++) {
    sending[to] = 0;
    for (int bucket = first_bucket(before, to), end = first_bucket(before, to + 1); bucket < end; bucket++) sending[to] += counts[bucket];
  }
  TIMED(MPI_Alltoall(sending, 1, MPI_INT, receiving, 1, MPI_INT, MPI_COMM_WORLD));
  sent_from[0] = received_at[0] = 0;
  for (int i = 1; i < ranks; i++) sent_from[i] = sent_from[i - 1] + sending[i - 1], received_at[i] = received_at[i - 1] + receiving[i - 1];
  int first = first_bucket(before, rank), end = first_bucket(before, rank + 1);
  range.count = before[end] - before[first];
  TIMED(MPI_Alltoallv(local.outgoing, sending, sent_from, MPI_INT32_T, range.keys, receiving, received_at, MPI_INT32_T, MPI_COMM_WORLD));
  count_values((long)first << shift, (long)end << shift, before[first]);
}

static void check_probes(int iteration) {
  long keys[PROBES] = {0}, positions[PROBES] = {0};
  for (int i = 0; i < PROBES; i++)
    if (owns_index(c.probes[i].index)) keys[i] = local.keys[c.probes[i].index - local.first];
  TIMED(MPI_Allreduce(MPI_IN_PLACE, keys, PROBES, MPI_LONG, MPI_SUM, MPI_COMM_WORLD));
  for (int i = 0; i < PROBES; i++)
    if (keys[i] >= range.low && keys[i] < range.end) positions[i] = range.less[keys[i] - range.low];
  TIMED(MPI_Allreduce(MPI_IN_PLACE, positions, PROBES, MPI_LONG, MPI_SUM, MPI_COMM_WORLD));
  for (int i = 0; i < PROBES; i++) {
    probe p = c.probes[i];
    long expected = p.rank + p.drift * (iteration - p.lag);
    if (positions[i] != expected) FAIL("iteration %d: key %ld has position %ld, but NAS gives %ld", iteration, p.index, positions[i], expected);
  }
}

static void iterate(int iteration) { modify_keys(iteration), rank_keys(), check_probes(iteration); }

static uint64_t fingerprint(const int32_t *keys, long count) {
  uint64_t sum = 0;
  for (long i = 0; i < count; i++) {
    uint64_t x = (keys[i] + 1) * 0x9e3779b97f4a7c15ull;
    sum += x ^ x >> 32;
  }
  return sum;
}

static void check_order(void) {
  int32_t *sorted = allocate_zeroed(range.count, 4), below = range.less[0];
  for (long i = 0; i < range.count; i++) sorted[range.less[range.keys[i] - range.low]++ - below] = range.keys[i];
  int32_t last = range.count ? sorted[range.count - 1] : 0, previous = 0;
  MPI_Exscan(&last, &previous, 1, MPI_INT32_T, MPI_MAX, MPI_COMM_WORLD);
  uint64_t errors[2] = {0, fingerprint(sorted, range.count) - fingerprint(local.keys, local.count)};
  for (long i = 0; i < range.count; i++) errors[0] |= sorted[i] < (i ? sorted[i - 1] : rank ? previous : 0);
  MPI_Allreduce(MPI_IN_PLACE, errors, 2, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  if (errors[0]) FAIL("the keys are out of order on %d of %d ranks", (int)errors[0], ranks);
  if (errors[1]) FAIL("the sorted keys are not a permutation of the input");
}

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  for (size_t i = 0; i < sizeof classes / sizeof *classes; i++)
    if (!strcmp(classes[i].name, get_option(argv, "-class", "W"))) c = classes[i];
  if (!c.name) FAIL("-class must be one of A, B, S, W");
  ROOT_PRINTF("keys %ld, of %d bits, ranks %d\n", c.keys, c.key_bits, ranks);
  make_keys();
  iterate(1);
  start_clock();
  for (int iteration = 1; iteration <= ITERATIONS; iteration++) iterate(iteration);
  report_times();
  check_order();
  ROOT_PRINTF("all %d published values match, and every key is in order\n", ITERATIONS * PROBES);
  MPI_Finalize();
}
