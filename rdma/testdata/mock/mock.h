// A libibverbs whose devices connect the queue pairs of one process. It ends the process at any violation of
// the verbs contract, and it takes the liberties that real hardware may take and soft-RoCE does not:
//
//   - A write is acknowledged at once, but reaches memory only when a read, a completion or a reset on its device pushes it.
//   - Memory keys are reused at once, and mean different things on different devices.
//   - When a port goes down, each queue pair delivers one more request, whose acknowledgment is lost.
//   - A send that gets no response has taken a receive request from the peer's SRQ, which a reset loses with no completion.
//
// MOCK_VERBS_DEVICES in the environment is the number of devices that exist before any mock_add_device.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>

#undef ibv_query_port

enum { max_devices = 16, max_regions = 4096, max_qps = 16384, max_inline = 101 };

// The flags of mock_add_device. The last two are faults of soft-RoCE, after a request has got no response: its queue pair
// stops with no error; or, for a read, enters the error state but completes that with success.
enum {
  no_srq = 1, virtual_local_keys = 2, roce = 4, slow_lanes = 8, one_lane = 16, cannot_register = 32, no_dmabuf = 1 << 16,
  stalls = 64, misreports_reads = 128,
};

// The states of mock_set_port. On a refusing port, as on soft-RoCE, a request fails at once and no queue pair connects.
enum { port_up, port_silent, port_refusing };

// The arguments of mock_count. A region is the user's unless its IOVA is its virtual address.
// unordered_writes counts the writes to regions with relaxed ordering that could pass an earlier write on their queue pair.
enum {
  sent_packets, user_bytes_local, user_bytes_remote, rnr_naks, local_errors,
  user_regions, relaxed_user_regions, open_contexts, blocked_destructions, unordered_writes, lost_receives, counter_count,
};

struct region {
  struct ibv_mr mr;
  uint64_t iova;
  unsigned access;
  // A dma-buf is mapped within these addresses.
  void *reserved;
  size_t reserved_size;
};

struct posted_write {
  struct posted_write *next;
  void *destination;
  size_t length;
  char bytes[];
};

struct device {
  struct ibv_device device;
  int index, flags, port_state;
  bool rejects_new_qps;
  long counters[counter_count];
  struct region *regions[max_regions];
  struct posted_write *first_write, *last_write;
  size_t posted_bytes;
};

struct receive {
  uint64_t id;
  struct ibv_sge sge;
};

struct receive_queue {
  struct receive *entries;
  unsigned capacity, head, tail;
};

// The users of an object are those that must be destroyed before it.
struct pd { struct ibv_pd pd; int users; };
struct srq { struct ibv_srq srq; int users; struct receive_queue queue; };

struct cq {
  struct ibv_cq cq;
  int users, unacknowledged_events;
  bool is_armed;
  struct completion { struct ibv_wc wc; struct qp *qp; unsigned position; } *entries;
  unsigned head, tail;
};

struct request {
  struct ibv_send_wr wr;
  struct ibv_sge sge;
  char inline_bytes[max_inline];
  // follows_flush is set if a read has flushed all earlier writes by the time that the request starts.
  bool follows_flush;
};

struct qp {
  struct ibv_qp qp;
  struct ibv_qp_cap cap;
  struct ibv_qp_attr attr;
  struct receive_queue receives;
  // Requests up to executed have left, and those up to retired have had a completion polled.
  struct request *requests;
  unsigned retired, executed, posted;
  // These are the values of posted after the latest write and the latest read.
  unsigned last_write, last_read;
  // partial is the request of its SRQ that a send has begun to fill, if has_partial is set.
  struct receive partial;
  bool has_partial, is_stalled, loses_next_ack, has_delivered_head, has_counted_rnr;
  double stalled_since;
};

extern pthread_mutex_t mutex;
extern struct qp *qps[max_qps];
extern int qp_count;

// LOCK holds the mutex until the end of the block.
#define LOCK __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
static inline void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

#define REQUIRE(condition) ((condition) ? (void)0 : report_violation(__func__, #condition))
void report_violation(const char *function, const char *condition);

static inline struct device *get_device(struct ibv_context *context) { return (struct device *)context->device; }
static inline bool is_user_region(struct region *r) { return r->iova != (uintptr_t)r->mr.addr; }

void fill_gid(struct device *d, union ibv_gid *gid);
void push_writes(struct device *d);
void enter_error_state(struct qp *qp);
void progress_all(void);
extern const struct ibv_context_ops data_path;
