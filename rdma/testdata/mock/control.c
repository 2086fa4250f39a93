// The control path of the mock, and the functions with which a test configures it.
#include "mock.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
struct qp *qps[max_qps];
int qp_count;

static struct device devices[max_devices];
static int device_count;
static bool is_destruction_blocked;
static pthread_cond_t destruction_unblocked = PTHREAD_COND_INITIALIZER;
static struct { int traffic_class, service_level, pkey_index; } expected;
static const uint16_t pkeys[] = {0xffff, 0, 0x0005, 0x8005, 0x0006};

#define FAIL(code) (errno = (code), NULL)
#define NEW(type) ((type *)calloc(1, sizeof(type)))

void report_violation(const char *function, const char *condition) {
  fprintf(stderr, "mock libibverbs: %s requires %s\n", function, condition);
  _exit(70);
}

void mock_add_device(int flags) {
  LOCK;
  struct device *d = &devices[device_count];
  d->index = device_count++;
  d->flags = flags;
  d->device.transport_type = IBV_TRANSPORT_IB;
  sprintf(d->device.name, "mock%d", d->index);
}

__attribute__((constructor)) static void add_default_devices(void) {
  const char *count = getenv("MOCK_VERBS_DEVICES");
  for (int i = count ? atoi(count) : 0; i > 0; i--) mock_add_device(0);
}

void mock_set_port(int device, int state) {
  LOCK;
  devices[device].port_state = state;
  for (int i = 0; i < qp_count; i++)
    if (qps[i]) qps[i]->loses_next_ack = state == port_silent;
  progress_all();
}

// While is_blocked is set, ibv_destroy_qp blocks, as soft-RoCE's does while a failed interface holds its packets.
void mock_block_destruction(bool is_blocked) {
  LOCK;
  is_destruction_blocked = is_blocked;
  pthread_cond_broadcast(&destruction_unblocked);
}

void mock_reject_new_qps(int device, bool is_rejected) {
  LOCK;
  devices[device].rejects_new_qps = is_rejected;
}

void mock_expect_path(int traffic_class, int service_level, int pkey_index) {
  LOCK;
  expected = (typeof(expected)){traffic_class, service_level, pkey_index};
}

long mock_count(int device, int counter) {
  LOCK;
  return devices[device].counters[counter];
}

struct ibv_device **ibv_get_device_list(int *count) {
  LOCK;
  struct ibv_device **list = calloc(max_devices + 1, sizeof *list);
  for (*count = 0; *count < device_count; ++*count) list[*count] = &devices[*count].device;
  return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  LOCK;
  struct ibv_context *context = NEW(struct ibv_context);
  context->device = device;
  context->ops = data_path;
  get_device(context)->counters[open_contexts]++;
  return context;
}

int ibv_close_device(struct ibv_context *context) {
  LOCK;
  get_device(context)->counters[open_contexts]--;
  free(context);
  return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  *attr = (struct ibv_device_attr){.phys_port_cnt = 1, .max_qp_rd_atom = 8, .max_qp_init_rd_atom = 8};
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat) {
  LOCK;
  struct device *d = get_device(context);
  struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;
  REQUIRE(port == 1);
  attr->state = d->port_state == port_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attr->active_mtu = IBV_MTU_4096;
  attr->gid_tbl_len = 2;
  attr->pkey_tbl_len = d->flags & roce ? 1 : sizeof pkeys / sizeof *pkeys;
  attr->lid = d->flags & roce ? 0 : d->index + 1;
  attr->link_layer = d->flags & roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  attr->active_width = d->flags & one_lane ? 1 : 2;   // 1x or 4x
  attr->active_speed = d->flags & slow_lanes ? 4 : 32; // QDR or EDR
  return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
  *pkey = htobe16(pkeys[index]);
  return 0;
}

void fill_gid(struct device *d, union ibv_gid *gid) {
  *gid = d->flags & roce ? (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2}} : (union ibv_gid){.raw = {0xfe, 0x80}};
  gid->raw[15] = d->index + 1;
}

// A RoCE port has its only address at index 1.
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
  struct device *d = get_device(context);
  if (index != !!(d->flags & roce)) return ENODATA;
  *entry = (struct ibv_gid_entry){.gid_index = index, .gid_type = index ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB};
  fill_gid(d, &entry->gid);
  return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "the work request has failed";
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct pd *pd = NEW(struct pd);
  pd->pd.context = context;
  return &pd->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
  LOCK;
  REQUIRE(((struct pd *)pd)->users == 0);
  free(pd);
  return 0;
}

static void count_region(struct region *r, int change) {
  long *counters = get_device(r->mr.context)->counters;
  ((struct pd *)r->mr.pd)->users += change;
  if (!is_user_region(r)) return;
  counters[user_regions] += change;
  if (r->access & IBV_ACCESS_RELAXED_ORDERING) counters[relaxed_user_regions] += change;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
  LOCK;
  const uint64_t huge_page = 2 << 20;
  const unsigned known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
  struct device *d = get_device(pd->context);
  REQUIRE(length > 0 && iova + length > iova && (access & ~known) == 0);
  REQUIRE(!(access & IBV_ACCESS_REMOTE_WRITE) || access & IBV_ACCESS_LOCAL_WRITE);
  REQUIRE(iova % huge_page == (uintptr_t)address % huge_page);
  uint32_t key = 1;
  while (key < max_regions && d->regions[key]) key++;
  if (key == max_regions || d->flags & cannot_register && iova != (uintptr_t)address) return FAIL(EIO);
  struct region *r = d->regions[key] = NEW(struct region);
  *r = (struct region){{pd->context, pd, address, length, .lkey = key, .rkey = ~key}, iova, access};
  count_region(r, 1);
  return &r->mr;
}

// A dma-buf is a memory file here. It is mapped for as long as it is registered, as the kernel keeps a reference to it.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  const uint64_t page = sysconf(_SC_PAGESIZE), huge_page = 2 << 20;
  struct stat status;
  REQUIRE(fstat(fd, &status) == 0 && offset + length <= status.st_size && iova % page == offset % page);
  REQUIRE(!(access & IBV_ACCESS_RELAXED_ORDERING));
  if (get_device(pd->context)->flags & no_dmabuf) return FAIL(EOPNOTSUPP);
  size_t reserved_size = status.st_size + huge_page;
  char *reserved = mmap(NULL, reserved_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *mapped = reserved + (iova - offset - (uintptr_t)reserved) % huge_page;
  REQUIRE(mmap(mapped, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == mapped);
  struct region *r = (struct region *)ibv_reg_mr_iova2(pd, mapped + offset, length, iova, access);
  REQUIRE(r != NULL);
  r->reserved = reserved;
  r->reserved_size = reserved_size;
  return &r->mr;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
  LOCK;
  struct device *d = get_device(mr->context);
  push_writes(d);
  count_region((struct region *)mr, -1);
  d->regions[mr->lkey] = NULL;
  if (((struct region *)mr)->reserved) munmap(((struct region *)mr)->reserved, ((struct region *)mr)->reserved_size);
  free(mr);
  return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  struct ibv_comp_channel *channel = NEW(struct ibv_comp_channel);
  channel->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
  REQUIRE(channel->context == NULL);
  close(channel->fd);
  free(channel);
  return 0;
}

// A channel serves one queue here, and holds it in its member context.
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector) {
  struct cq *cq = NEW(struct cq);
  cq->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
  cq->entries = calloc(size, sizeof *cq->entries);
  channel->context = (void *)cq;
  return &cq->cq;
}

int ibv_destroy_cq(struct ibv_cq *base) {
  LOCK;
  struct cq *cq = (struct cq *)base;
  REQUIRE(cq->users == 0 && cq->unacknowledged_events == 0);
  base->channel->context = NULL;
  free(cq->entries);
  free(cq);
  return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
  eventfd_t count;
  if (eventfd_read(channel->fd, &count) != 0) return -1;
  *cq = (struct ibv_cq *)channel->context;
  ((struct cq *)*cq)->unacknowledged_events++;
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { ((struct cq *)cq)->unacknowledged_events -= count; }

static struct receive_queue new_receive_queue(unsigned capacity) {
  return (struct receive_queue){calloc(capacity, sizeof(struct receive)), capacity};
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
  LOCK;
  if (get_device(pd->context)->flags & no_srq) return FAIL(EOPNOTSUPP);
  struct srq *srq = NEW(struct srq);
  srq->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
  srq->queue = new_receive_queue(attr->attr.max_wr);
  ((struct pd *)pd)->users++;
  return &srq->srq;
}

int ibv_destroy_srq(struct ibv_srq *base) {
  LOCK;
  struct srq *srq = (struct srq *)base;
  REQUIRE(srq->users == 0);
  ((struct pd *)base->pd)->users--;
  free(srq->queue.entries);
  free(srq);
  return 0;
}

static void count_qp(struct ibv_qp *qp, int change) {
  ((struct pd *)qp->pd)->users += change;
  ((struct cq *)qp->send_cq)->users += change;
  if (qp->srq) ((struct srq *)qp->srq)->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  LOCK;
  // With sq_sig_all, mlx5 copies a short read to the address in its SGE, which need not be a virtual one.
  REQUIRE(attr->qp_type == IBV_QPT_RC && !attr->sq_sig_all && attr->send_cq == attr->recv_cq);
  REQUIRE(attr->send_cq->context == pd->context && (!attr->srq || attr->srq->pd == pd));
  if (attr->cap.max_inline_data > max_inline) return FAIL(EINVAL);
  if (get_device(pd->context)->rejects_new_qps) return FAIL(ENOMEM);
  int number = 0;
  while (qps[number]) number++;
  REQUIRE(number < max_qps - 1);
  if (number == qp_count) qp_count++;
  // The high bits keep a number from being reused while a peer still has it.
  static unsigned generation;
  struct qp *qp = qps[number] = NEW(struct qp);
  qp->qp = (struct ibv_qp){
      .context = pd->context, .pd = pd, .send_cq = attr->send_cq, .srq = attr->srq, .qp_num = ++generation % 1024 * max_qps + number};
  qp->cap = attr->cap;
  qp->requests = calloc(attr->cap.max_send_wr, sizeof *qp->requests);
  qp->receives = new_receive_queue(attr->cap.max_recv_wr);
  count_qp(&qp->qp, 1);
  return &qp->qp;
}

static int connect_qp(struct qp *qp, struct ibv_qp_attr *attr) {
  struct device *d = get_device(qp->qp.context);
  struct ibv_ah_attr *path = &attr->ah_attr;
  REQUIRE(path->port_num == 1 && path->sl == expected.service_level && attr->max_dest_rd_atomic <= 8);
  REQUIRE(!(d->flags & roce) || path->is_global && path->grh.sgid_index == 1 && path->grh.hop_limit > 1);
  REQUIRE(!path->is_global || path->grh.traffic_class == expected.traffic_class);
  if (d->port_state == port_refusing) return ENETUNREACH;
  qp->attr.ah_attr = *path;
  qp->attr.dest_qp_num = attr->dest_qp_num;
  qp->attr.rq_psn = attr->rq_psn;
  return 0;
}

// The completions of a queue pair that is reset or destroyed stay in their queue, as they do on soft-RoCE.
static void discard_requests(struct qp *qp) {
  struct cq *cq = (struct cq *)qp->qp.send_cq;
  for (int i = 0; i < cq->cq.cqe; i++)
    if (cq->entries[i].qp == qp) cq->entries[i].qp = NULL;
  qp->retired = qp->executed = qp->posted;
  qp->receives.head = qp->receives.tail;
  get_device(qp->qp.context)->counters[lost_receives] += qp->has_partial;
  qp->has_partial = false;
  push_writes(get_device(qp->qp.context));
}

// The masks are those that the specification requires of a reliable connection.
int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask) {
  LOCK;
  struct qp *qp = (struct qp *)base;
  mask ^= IBV_QP_STATE;
  switch (attr->qp_state) {
  case IBV_QPS_RESET:
    REQUIRE(mask == 0);
    discard_requests(qp);
    break;
  case IBV_QPS_INIT:
    REQUIRE(base->state == IBV_QPS_RESET && mask == (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(attr->port_num == 1 && attr->pkey_index == expected.pkey_index);
    qp->attr.qp_access_flags = attr->qp_access_flags;
    break;
  case IBV_QPS_RTR:
    REQUIRE(base->state == IBV_QPS_INIT);
    REQUIRE(mask == (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    int error = connect_qp(qp, attr);
    if (error) return error;
    break;
  case IBV_QPS_RTS:
    REQUIRE(base->state == IBV_QPS_RTR && attr->timeout > 0 && attr->timeout < 32 && attr->rnr_retry == 7);
    REQUIRE(mask == (IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY));
    qp->attr.sq_psn = attr->sq_psn;
    qp->attr.timeout = attr->timeout;
    qp->attr.retry_cnt = attr->retry_cnt;
    break;
  default:
    REQUIRE(attr->qp_state == IBV_QPS_ERR && mask == 0);
    enter_error_state(qp);
  }
  base->state = attr->qp_state;
  progress_all();
  return 0;
}

int ibv_destroy_qp(struct ibv_qp *base) {
  LOCK;
  struct qp *qp = (struct qp *)base;
  long *counters = get_device(base->context)->counters;
  counters[blocked_destructions]++;
  while (is_destruction_blocked) pthread_cond_wait(&destruction_unblocked, &mutex);
  counters[blocked_destructions]--;
  discard_requests(qp);
  qps[base->qp_num % max_qps] = NULL;
  count_qp(base, -1);
  free(qp->requests);
  free(qp->receives.entries);
  free(qp);
  return 0;
}
