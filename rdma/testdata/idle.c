// A libibverbs whose one device does nothing, for timing weft's own work. Every
// request succeeds at once. After a queue pair has been connected, every poll also finds a packet.
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port

enum { capacity = 1024, packet_length = 32 };

struct fifo {
  uint64_t ids[capacity];
  unsigned head, tail;
};

static struct fifo finished, receives;
static bool flooding;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  for (; wr; wr = wr->next)
    if (wr->send_flags & IBV_SEND_SIGNALED) finished.ids[finished.head++ % capacity] = wr->wr_id;
  return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  for (; wr; wr = wr->next) receives.ids[receives.head++ % capacity] = wr->wr_id;
  return 0;
}

static int poll_cq(struct ibv_cq *cq, int max_count, struct ibv_wc *wc) {
  int n = 0;
  for (; n < max_count && finished.tail != finished.head; n++) wc[n] = (struct ibv_wc){.wr_id = finished.ids[finished.tail++ % capacity]};
  if (n < max_count && flooding && receives.tail != receives.head)
    wc[n++] = (struct ibv_wc){.wr_id = receives.ids[receives.tail++ % capacity], .byte_len = packet_length};
  return n;
}

static struct ibv_device device = {.name = "idle"}, *devices[] = {&device};
static struct ibv_context context = {.ops = {.post_send = post_send, .post_srq_recv = post_srq_recv, .poll_cq = poll_cq}};
static struct ibv_comp_channel channel;
// Nothing is read from the other objects but numbers, which may as well be zero.
static long object[64];

struct ibv_device **ibv_get_device_list(int *count) { *count = 1; return devices; }
void ibv_free_device_list(struct ibv_device **list) {}
struct ibv_context *ibv_open_device(struct ibv_device *d) { flooding = false; finished.tail = finished.head; receives.tail = receives.head; return &context; }
int ibv_close_device(struct ibv_context *c) { return 0; }
int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr) { attr->phys_port_cnt = 1; return 0; }
int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *attr) {
  *(struct ibv_port_attr *)attr = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE, .gid_tbl_len = 1};
  return 0;
}
int _ibv_query_gid_ex(struct ibv_context *c, uint32_t port, uint32_t i, struct ibv_gid_entry *e, uint32_t flags, size_t size) { e->gid.raw[0] = 1; return 0; }
int ibv_query_pkey(struct ibv_context *c, uint8_t port, int index, __be16 *pkey) { return -1; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "failed"; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) { return (void *)object; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *at, size_t size, uint64_t iova, unsigned access) { return (void *)object; }
int ibv_dereg_mr(struct ibv_mr *mr) { return 0; }
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) { channel.fd = eventfd(0, EFD_CLOEXEC); return &channel; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *c) { return close(c->fd); }
int ibv_get_cq_event(struct ibv_comp_channel *c, struct ibv_cq **cq, void **user) { return -1; }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int size, void *user, struct ibv_comp_channel *ch, int vector) { return (void *)object; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) { return (void *)object; }
int ibv_destroy_srq(struct ibv_srq *srq) { return 0; }
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) { return (void *)object; }
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) { flooding = attr->qp_state == IBV_QPS_RTS; return 0; }
int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
