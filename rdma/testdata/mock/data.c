// The data path of the mock. A request is executed when it is posted, or else when what it waits for changes.
#include "mock.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

// Retransmission timers run this many times as fast as real ones.
enum { timer_speedup = 32 };

// These are results of execute beside the statuses of a completion.
enum { no_response = -1, receiver_not_ready = -2 };

static bool is_timer_running, has_waiting_requests;

static void complete(struct qp *qp, uint64_t id, int status, uint32_t length, bool is_send) {
  struct cq *cq = (struct cq *)qp->qp.send_cq;
  REQUIRE(cq->tail - cq->head < cq->cq.cqe);
  struct ibv_wc wc = {.wr_id = id, .status = status, .byte_len = status ? 0xffffffff : length, .qp_num = qp->qp.qp_num};
  cq->entries[cq->tail++ % cq->cq.cqe] = (struct completion){wc, is_send ? qp : NULL, qp->executed};
  if (cq->is_armed) eventfd_write(cq->cq.channel->fd, 1);
  cq->is_armed = false;
}

static struct request *get_head(struct qp *qp) { return &qp->requests[qp->executed % qp->cap.max_send_wr]; }

static void finish_head(struct qp *qp, int status) {
  struct ibv_send_wr *wr = &get_head(qp)->wr;
  qp->executed++;
  qp->stalled_since = 0;
  qp->has_delivered_head = qp->has_counted_rnr = false;
  if (status || wr->send_flags & IBV_SEND_SIGNALED) complete(qp, wr->wr_id, status, 0, true);
}

void enter_error_state(struct qp *qp) {
  struct receive_queue *q = &qp->receives;
  qp->qp.state = IBV_QPS_ERR;
  while (qp->executed != qp->posted) finish_head(qp, IBV_WC_WR_FLUSH_ERR);
  while (q->head != q->tail) complete(qp, q->entries[q->head++ % q->capacity].id, IBV_WC_WR_FLUSH_ERR, 0, false);
}

void push_writes(struct device *d) {
  for (struct posted_write *w; (w = d->first_write); free(w)) {
    memcpy(w->destination, w->bytes, w->length);
    d->first_write = w->next;
  }
  d->posted_bytes = 0;
}

static void post_write(struct device *d, void *destination, const void *source, size_t length) {
  if (d->posted_bytes > 8 << 20) push_writes(d);
  struct posted_write *w = malloc(sizeof *w + length);
  *w = (struct posted_write){NULL, destination, length};
  memcpy(w->bytes, source, length);
  *(d->first_write ? &d->last_write->next : &d->first_write) = w;
  d->last_write = w;
  d->posted_bytes += length;
}

// translate returns the virtual address of a range, or NULL if the key does not allow the access.
static char *translate(struct qp *qp, bool is_remote, struct ibv_sge range, unsigned access) {
  struct device *d = get_device(qp->qp.context);
  uint32_t index = is_remote ? ~range.lkey : range.lkey;
  struct region *r = index < max_regions ? d->regions[index] : NULL;
  if (!r || r->mr.pd != qp->qp.pd || (r->access & access) != access) return NULL;
  uint64_t offset = range.addr - (!is_remote && d->flags & virtual_local_keys ? (uintptr_t)r->mr.addr : r->iova);
  if (offset > r->mr.length || range.length > r->mr.length - offset) return NULL;
  if (is_user_region(r)) d->counters[is_remote ? user_bytes_remote : user_bytes_local] += range.length;
  return (char *)r->mr.addr + offset;
}

// find_peer returns the queue pair that would accept the packets of qp.
static struct qp *find_peer(struct qp *qp) {
  struct qp *peer = qps[qp->attr.dest_qp_num % max_qps];
  if (!peer || peer->qp.qp_num != qp->attr.dest_qp_num || peer->qp.state != IBV_QPS_RTR && peer->qp.state != IBV_QPS_RTS) return NULL;
  struct device *d = get_device(peer->qp.context);
  union ibv_gid gid;
  fill_gid(d, &gid);
  REQUIRE(d->flags & roce ? memcmp(&gid, &qp->attr.ah_attr.grh.dgid, sizeof gid) == 0 : qp->attr.ah_attr.dlid == d->index + 1);
  REQUIRE(peer->attr.dest_qp_num == qp->qp.qp_num && peer->attr.rq_psn == qp->attr.sq_psn);
  return peer;
}

// begin_receive reports whether qp holds a receive request.
static bool begin_receive(struct qp *qp) {
  struct receive_queue *q = qp->qp.srq ? &((struct srq *)qp->qp.srq)->queue : &qp->receives;
  if (!qp->has_partial && q->head != q->tail) {
    qp->partial = q->entries[q->head++ % q->capacity];
    qp->has_partial = true;
  }
  return qp->has_partial;
}

static int deliver_send(struct qp *qp, struct qp *peer, const char *bytes, uint32_t length) {
  struct device *d = get_device(peer->qp.context);
  if (!begin_receive(peer)) {
    d->counters[rnr_naks] += !qp->has_counted_rnr;
    qp->has_counted_rnr = true;
    return receiver_not_ready;
  }
  struct receive *receive = &peer->partial;
  peer->has_partial = false;
  char *buffer = translate(peer, false, receive->sge, IBV_ACCESS_LOCAL_WRITE);
  // mlx5 copies a short packet to the address in the SGE.
  REQUIRE((uintptr_t)buffer == receive->sge.addr && length <= receive->sge.length);
  memcpy(buffer, bytes, length);
  push_writes(d);
  complete(peer, receive->id, IBV_WC_SUCCESS, length, false);
  get_device(qp->qp.context)->counters[sent_packets]++;
  return IBV_WC_SUCCESS;
}

static int deliver(struct qp *qp, struct qp *peer, struct request *r) {
  bool is_read = r->wr.opcode == IBV_WR_RDMA_READ;
  uint32_t length = r->sge.length;
  char *local = r->inline_bytes;
  if (length > 0 && !(r->wr.send_flags & IBV_SEND_INLINE)) local = translate(qp, false, r->sge, is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (!local) {
    get_device(qp->qp.context)->counters[local_errors]++;
    return IBV_WC_LOC_PROT_ERR;
  }
  if (r->wr.opcode == IBV_WR_SEND) return deliver_send(qp, peer, local, length);
  unsigned access = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  char *remote = translate(peer, true, (struct ibv_sge){r->wr.wr.rdma.remote_addr, length, r->wr.wr.rdma.rkey}, access);
  if (!remote || !(peer->attr.qp_access_flags & access)) {
    enter_error_state(peer);
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (is_read) {
    push_writes(get_device(peer->qp.context));
    memcpy(local, remote, length);
  } else {
    struct device *d = get_device(peer->qp.context);
    d->counters[unordered_writes] += d->regions[~r->wr.wr.rdma.rkey]->access & IBV_ACCESS_RELAXED_ORDERING && !r->follows_flush;
    post_write(d, remote, local, length);
  }
  return IBV_WC_SUCCESS;
}

static int execute(struct qp *qp) {
  struct qp *peer = find_peer(qp);
  int state = get_device(qp->qp.context)->port_state;
  if (state == port_refusing) return IBV_WC_LOC_QP_OP_ERR;
  if (!peer) return no_response;
  if (state == port_up && get_device(peer->qp.context)->port_state == port_up)
    return qp->has_delivered_head ? IBV_WC_SUCCESS : deliver(qp, peer, get_head(qp));
  if (qp->loses_next_ack && !qp->has_delivered_head && get_head(qp)->wr.opcode != IBV_WR_RDMA_READ)
    qp->has_delivered_head = deliver(qp, peer, get_head(qp)) == IBV_WC_SUCCESS;
  qp->loses_next_ack = false;
  if (get_head(qp)->wr.opcode == IBV_WR_SEND && peer->qp.srq) begin_receive(peer);
  return no_response;
}

static void *run_timer(void *unused) {
  for (;; usleep(1000)) {
    LOCK;
    progress_all();
    if (!has_waiting_requests) {
      is_timer_running = false;
      return NULL;
    }
  }
}

static void start_timer(void) {
  sigset_t all, previous;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  REQUIRE(pthread_create(&thread, NULL, run_timer, NULL) == 0);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_detach(thread);
  is_timer_running = true;
}

static bool has_timed_out(struct qp *qp) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  double now = clock.tv_sec + clock.tv_nsec / 1e9;
  if (qp->stalled_since == 0) qp->stalled_since = now;
  return (now - qp->stalled_since) * timer_speedup > (qp->attr.retry_cnt + 1) * 4.096e-6 * (1ull << qp->attr.timeout);
}

static void progress(struct qp *qp) {
  struct device *d = get_device(qp->qp.context);
  while (qp->executed != qp->posted && !qp->is_stalled) {
    int status = qp->qp.state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : execute(qp);
    if (status == no_response && get_head(qp)->wr.opcode == IBV_WR_RDMA_READ && d->flags & misreports_reads) {
      finish_head(qp, IBV_WC_SUCCESS);
      enter_error_state(qp);
      return;
    }
    qp->is_stalled = status == no_response && d->port_state == port_silent && d->flags & stalls;
    if (status == no_response && has_timed_out(qp)) status = IBV_WC_RETRY_EXC_ERR;
    if (status < 0) {
      has_waiting_requests = true;
      if (!is_timer_running) start_timer();
      return;
    }
    finish_head(qp, status);
    if (status) enter_error_state(qp);
  }
}

void progress_all(void) {
  if (!has_waiting_requests) return;
  has_waiting_requests = false;
  for (int i = 0; i < qp_count; i++)
    if (qps[i]) progress(qps[i]);
}

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  LOCK;
  struct qp *qp = (struct qp *)base;
  REQUIRE(base->state == IBV_QPS_RTS || base->state == IBV_QPS_ERR);
  for (; wr; wr = wr->next) {
    REQUIRE(qp->posted - qp->retired < qp->cap.max_send_wr && wr->num_sge <= qp->cap.max_send_sge);
    REQUIRE(wr->opcode == IBV_WR_SEND || wr->num_sge == 1 && (wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_READ));
    // Some devices take a length of 0 to mean 2 GiB.
    REQUIRE(wr->num_sge == 0 || wr->sg_list->length > 0);
    struct request *r = &qp->requests[qp->posted++ % qp->cap.max_send_wr];
    r->wr = *wr;
    r->sge = wr->num_sge ? *wr->sg_list : (struct ibv_sge){0};
    r->follows_flush = qp->last_read >= qp->last_write && (wr->send_flags & IBV_SEND_FENCE || qp->retired >= qp->last_read);
    *(wr->opcode == IBV_WR_RDMA_READ ? &qp->last_read : &qp->last_write) = qp->posted;
    if (wr->send_flags & IBV_SEND_INLINE) {
      REQUIRE(wr->opcode != IBV_WR_RDMA_READ && r->sge.length <= qp->cap.max_inline_data);
      memcpy(r->inline_bytes, (void *)r->sge.addr, r->sge.length);
    }
  }
  progress(qp);
  return 0;
}

static void enqueue_receives(struct receive_queue *q, struct ibv_recv_wr *wr) {
  for (; wr; wr = wr->next) {
    REQUIRE(q->tail - q->head < q->capacity && wr->num_sge == 1);
    for (unsigned i = q->head; i != q->tail; i++) REQUIRE(q->entries[i % q->capacity].id != wr->wr_id);
    q->entries[q->tail++ % q->capacity] = (struct receive){wr->wr_id, *wr->sg_list};
  }
  progress_all();
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  LOCK;
  REQUIRE(!qp->srq && qp->state != IBV_QPS_RESET);
  enqueue_receives(&((struct qp *)qp)->receives, wr);
  if (qp->state == IBV_QPS_ERR) enter_error_state((struct qp *)qp);
  return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  LOCK;
  enqueue_receives(&((struct srq *)srq)->queue, wr);
  return 0;
}

static int poll_cq(struct ibv_cq *base, int max_count, struct ibv_wc *wc) {
  LOCK;
  struct cq *cq = (struct cq *)base;
  int count = 0;
  while (count < max_count && cq->head != cq->tail) {
    struct completion *c = &cq->entries[cq->head++ % base->cqe];
    if (c->qp) c->qp->retired = c->position;
    wc[count++] = c->wc;
  }
  return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
  LOCK;
  ((struct cq *)cq)->is_armed = true;
  return 0;
}

const struct ibv_context_ops data_path = {
    .post_send = post_send, .post_recv = post_recv, .post_srq_recv = post_srq_recv, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq};
