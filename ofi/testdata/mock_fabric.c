/* A libfabric with one provider, whose endpoints are all in one process. It has the requirements of real NICs that no software
 * provider has, and records each violation. An operation takes effect only when its target polls, in a random order.
 * Tests set the variables named mock_*, and read the counters. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include "later_api.h"

enum { MAX_NICS = 8, MAX_ENDPOINTS = 256, MAX_REGIONS = 256, RX_SIZE = 64, CQ_SIZE = 4096, TX_SIZE_PER_PEER = 12 };
enum { OPT_MAX_MSG_SIZE = FI_OPT_XPU_TRIGGER + 3, CONTEXT_FILL = 0x5a };
/* An address on a device is that of a mapping on the host, with the device's ordinal plus 1 from this bit on. */
enum { DEVICE_SHIFT = 56 };

/* Settings. */
long mock_version = FI_VERSION(1, 17), mock_mode, mock_mr_mode, mock_key_size = 8, mock_inject_size, mock_max_send_size = 1 << 30;
long mock_has_descriptor, mock_nic_count = 1, mock_installs_handlers, mock_refuses_siblings;
/* mock_down_nics is a mask. One send in mock_loss_interval fails. mock_is_unchecked makes messages as cheap as possible. */
long mock_down_nics, mock_unopenable_nics, mock_loss_interval, mock_is_unchecked;
/* mock_holds_rma keeps reads and writes from taking effect, as if their target were stopped. */
long mock_holds_rma;
/* mock_provider is an index in provider_names. mock_hmem_mr_mode is added to mock_mr_mode under FI_HMEM. */
long mock_provider, mock_offers_hmem, mock_hmem_mr_mode = FI_MR_HMEM, mock_emulates_writes, mock_lacks_dmabuf, mock_lacks_peermem;
/* These are the error numbers of fi_setopt. mock_expects_stale_keys makes an access with a stale key fail with no violation. */
long mock_p2p_error, mock_cuda_option_error, mock_expects_stale_keys;
/* Counters. mock_device_bytes counts those of reads and writes once for each end that is on a device. */
long mock_getinfo_calls, mock_hmem_domains, mock_dmabuf_regions, mock_peermem_regions, mock_device_bytes;
long mock_posted_rma, mock_writable_regions;
long mock_open_objects, mock_remote_regions, mock_reordered, mock_lost, mock_reads, mock_writes, mock_polls, mock_traffic_class;
/* These count the endpoints that are not the first of their domain: those opened, and their reads that were executed or discarded. */
long mock_siblings, mock_sibling_reads, mock_discarded_sibling_reads;
long mock_nic_bytes[MAX_NICS];
char mock_violation[256];

static char *provider_names[] = {"efa", "cxi", "opx"};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int reject(const char *violation) {
	if (!mock_violation[0])
		snprintf(mock_violation, sizeof mock_violation, "%s", violation);
	return -FI_EINVAL;
}

struct region {
	struct fid_mr mr;
	struct domain *domain;
	/* bytes is the address that operations name. data is where the mock finds them, which may be in its mapping of a dma-buf. */
	char *bytes, *data, *mapping;
	size_t size;
	uint64_t access, key;
	bool is_bound, is_enabled;
};

struct operation {
	struct operation *next;
	enum { SEND, INJECT, READ, WRITE } kind;
	struct domain *origin;
	void *context, *descriptor;
	char *bytes, *data;
	size_t size;
	uint64_t checksum;
	/* Under FI_ASYNC_IOV these are read only when the operation takes effect. */
	const struct iovec *local;
	const struct fi_rma_iov *remote;
};

/* A domain has one address vector, completion queue and endpoint. Its address is its index in domains.
 * Each further completion queue starts a sibling, which is another of these and uses the regions of its parent. */
struct domain {
	/* The parent of the first is itself. latest gets the next address vector and endpoint. */
	struct domain *parent, *latest;
	struct fid_domain domain;
	struct fid_av av;
	struct fid_cq cq;
	struct fid_ep ep;
	int index, nic, descriptor;
	uint32_t version;
	bool has_hmem, has_p2p_option, forbids_cuda;
	atomic_flag is_in_use;
	bool has_av, has_cq, is_enabled, is_armed, has_peer[MAX_ENDPOINTS];
	int outstanding[MAX_ENDPOINTS];
	struct region *regions[MAX_REGIONS];
	struct { char *bytes; size_t size; void *context; } receives[RX_SIZE];
	struct { struct fi_cq_msg_entry entry; int error; } completions[CQ_SIZE];
	unsigned receive_head, receive_tail, completion_head, completion_tail;
	struct operation *inbound;
};

static struct domain *domains[MAX_ENDPOINTS];
static int domain_count;

static struct domain *enter(struct domain *d) {
	if (!mock_is_unchecked) {
		if (atomic_flag_test_and_set(&d->parent->is_in_use))
			reject("concurrent calls under FI_THREAD_DOMAIN");
		pthread_mutex_lock(&lock);
	}
	return d;
}

static void leave(struct domain **d) {
	if (!mock_is_unchecked) {
		atomic_flag_clear(&(*d)->parent->is_in_use);
		pthread_mutex_unlock(&lock);
	}
}

/* ENTER declares d, and locks the mock until the function returns. */
#define ENTER(object, member) __attribute__((cleanup(leave))) struct domain *d = enter(container_of(object, struct domain, member))

static void count_object(int change) { __atomic_add_fetch(&mock_open_objects, change, __ATOMIC_SEQ_CST); }

static void handle_signal(int signal) { _exit(128 + signal); }

static void install_handlers(void) {
	if (mock_installs_handlers) {
		signal(SIGSEGV, handle_signal);
		signal(SIGTERM, handle_signal);
	}
}

__attribute__((constructor)) static void install_handler_on_load(void) { signal(SIGBUS, handle_signal); }

static uint64_t compute_checksum(const char *bytes, size_t size) {
	uint64_t sum = 0;
	for (size_t i = 0; i < size; i += 1 + i / 64)
		sum = sum * 31 + (unsigned char)bytes[i];
	return sum;
}

static size_t get_context_size(void) {
	return mock_mode & FI_CONTEXT2 ? sizeof(struct fi_context2) : mock_mode & FI_CONTEXT ? sizeof(struct fi_context) : 0;
}

static bool is_context_filled(const char *context) {
	for (size_t i = 0; i < get_context_size(); i++)
		if (context[i] != CONTEXT_FILL)
			return false;
	return get_context_size() > 0;
}

static int take_context(void *context) {
	if (!context || is_context_filled(context))
		return reject("a context is null, or is in use by another operation");
	memset(context, CONTEXT_FILL, get_context_size());
	return 0;
}

static void wake(struct domain *d) {
	if (d->is_armed)
		eventfd_write(d->descriptor, 1);
	d->is_armed = false;
}

/* mock_resume_rma clears mock_holds_rma, and wakes the targets. */
void mock_resume_rma(void) {
	pthread_mutex_lock(&lock);
	mock_holds_rma = 0;
	for (int i = 0; i < domain_count; i++)
		wake(domains[i]);
	pthread_mutex_unlock(&lock);
}

static void complete(struct domain *d, void *context, size_t size, int error) {
	if (context && get_context_size() > 0) {
		if (!is_context_filled(context))
			reject("a context was changed before its completion");
		memset(context, 0, get_context_size());
	}
	if (d->completion_tail - d->completion_head == CQ_SIZE)
		reject("the completion queue has overflowed");
	unsigned i = d->completion_tail++ % CQ_SIZE;
	d->completions[i].entry = (struct fi_cq_msg_entry){.op_context = context, .len = size};
	d->completions[i].error = error;
	wake(d);
}

static bool contains(const struct region *r, const char *bytes, size_t size, uint64_t access) {
	return r->is_enabled && (r->access & access) && bytes >= r->bytes && bytes + size <= r->bytes + r->size;
}

static bool is_on_device(const char *bytes) { return (uintptr_t)bytes >> DEVICE_SHIFT; }

static char *find_data(const struct region *r, char *bytes) { return r ? r->data + (bytes - r->bytes) : bytes; }

static int check_local(struct domain *d, const char *bytes, size_t size, void *descriptor, uint64_t access) {
	if (!d->is_enabled)
		return reject("an operation on an endpoint that is not enabled");
	if (!(mock_mr_mode & FI_MR_LOCAL) && !descriptor && !is_on_device(bytes))
		return 0;
	if (mock_mr_mode & FI_MR_ENDPOINT && d != d->parent)
		return reject("a region is used by another endpoint than its own, under FI_MR_ENDPOINT");
	for (int i = 0; i < MAX_REGIONS; i++)
		if (descriptor && d->parent->regions[i] == descriptor && contains(descriptor, bytes, size, access))
			return 0;
	return reject("a local buffer is not in the region of its descriptor, or has none under FI_MR_LOCAL or on a device");
}

static char *find_remote(struct domain *d, const struct fi_rma_iov *remote, uint64_t access) {
	for (int i = 0; i < MAX_REGIONS; i++) {
		struct region *r = d->regions[i];
		if (r && r->key == remote->key) {
			char *bytes = mock_mr_mode & FI_MR_VIRT_ADDR ? (char *)remote->addr : r->bytes + remote->addr;
			if (contains(r, bytes, remote->len, access)) {
				mock_device_bytes += is_on_device(bytes) * remote->len;
				return find_data(r, bytes);
			}
		}
	}
	if (!mock_expects_stale_keys)
		reject("a read or a write has a stale key, or is out of bounds");
	return NULL;
}

static void deliver(struct domain *d, const char *bytes, size_t size) {
	unsigned i = d->receive_head++ % RX_SIZE;
	if (size > d->receives[i].size)
		reject("a message is longer than the receive");
	else
		memcpy(d->receives[i].bytes, bytes, size);
	complete(d, d->receives[i].context, size, 0);
}

/* is_lost is random, except that it is true at least once in the first mock_loss_interval calls. */
static bool is_lost(void) {
	static long count;
	return (++count == mock_loss_interval && !mock_lost) || random() % mock_loss_interval == 0;
}

/* execute returns an error number. */
static int execute(struct domain *target, struct operation *op) {
	bool is_message = op->kind <= INJECT;
	if (!target->is_enabled || (mock_down_nics >> target->nic | mock_down_nics >> op->origin->nic) & 1)
		return FI_EHOSTUNREACH;
	if (is_message && mock_loss_interval && is_lost()) {
		mock_lost++;
		return FI_ENORX;
	}
	if (op->kind != INJECT && check_local(op->origin, op->bytes, op->size, op->descriptor, ~0ULL))
		return FI_EINVAL;
	if (op->kind != READ && compute_checksum(op->data, op->size) != op->checksum)
		return -reject("a buffer was changed before its completion");
	mock_nic_bytes[op->origin->nic] += op->size;
	mock_nic_bytes[target->nic] += op->size;
	if (is_message) {
		deliver(target, op->bytes, op->size);
		return 0;
	}
	if (op->local->iov_base != op->bytes || op->local->iov_len != op->size || op->remote->len != op->size)
		return -reject("an I/O vector was changed before its completion, under FI_ASYNC_IOV");
	if (!target->has_peer[op->origin->index])
		return -reject("the target of RMA does not have the origin in its address vector");
	char *remote = find_remote(target, op->remote, op->kind == READ ? FI_REMOTE_READ : FI_REMOTE_WRITE);
	if (!remote)
		return FI_EACCES;
	memcpy(op->kind == READ ? op->data : remote, op->kind == READ ? remote : op->data, op->size);
	mock_device_bytes += is_on_device(op->bytes) * op->size;
	++*(op->kind == READ ? &mock_reads : &mock_writes);
	mock_sibling_reads += op->origin != op->origin->parent;
	return 0;
}

static bool is_executable(struct domain *target, struct operation *op) {
	return !target->is_enabled || (op->kind <= INJECT ? target->receive_head != target->receive_tail : !mock_holds_rma);
}

static void free_operation(struct domain *target, struct operation **link) {
	struct operation *op = *link;
	*link = op->next;
	op->origin->outstanding[target->index]--;
	free(op);
}

/* progress executes the inbound operations of d, except for some that later ones then overtake. */
static void progress(struct domain *d) {
	bool has_skipped = false;
	for (struct operation **link = &d->inbound, *op; (op = *link);) {
		if (!is_executable(d, op) || (d->is_enabled && op->next && random() % 4 == 0)) {
			has_skipped = true;
			link = &op->next;
			continue;
		}
		mock_reordered += has_skipped;
		int error = execute(d, op);
		if (op->kind != INJECT || error)
			complete(op->origin, op->context, 0, error);
		free_operation(d, link);
	}
}

/* mock_fail_held_writes fails the writes that have been posted and have not taken effect. */
void mock_fail_held_writes(void) {
	pthread_mutex_lock(&lock);
	for (int i = 0; i < domain_count; i++)
		for (struct operation **link = &domains[i]->inbound; *link;)
			if ((*link)->kind == WRITE) {
				complete((*link)->origin, (*link)->context, 0, FI_EIO);
				free_operation(domains[i], link);
			} else {
				link = &(*link)->next;
			}
	pthread_mutex_unlock(&lock);
}

static ssize_t submit(struct domain *d, fi_addr_t peer, struct operation op) {
	if (peer >= MAX_ENDPOINTS || !d->has_peer[peer])
		return reject("an address is not from fi_av_insert");
	struct domain *target = domains[peer];
	if (mock_is_unchecked && op.kind <= INJECT && target->receive_head != target->receive_tail) {
		deliver(target, op.bytes, op.size);
		if (op.kind == SEND)
			complete(d, op.context, 0, 0);
		return 0;
	}
	if (op.kind <= INJECT && op.size > (size_t)(op.kind == INJECT ? mock_inject_size : mock_max_send_size))
		return reject("a message is over the limit");
	if (d->outstanding[peer] == TX_SIZE_PER_PEER)
		return -FI_EAGAIN;
	uint64_t access = op.kind == SEND ? FI_SEND : op.kind == READ ? FI_READ : FI_WRITE;
	if (op.kind != INJECT && (check_local(d, op.bytes, op.size, op.descriptor, access) || take_context(op.context)))
		return -FI_EINVAL;
	struct operation *queued = malloc(sizeof op + (op.kind == INJECT ? op.size : 0)), **link = &target->inbound;
	if (op.kind == INJECT)
		op.bytes = memcpy(queued + 1, op.bytes, op.size);
	op.origin = d;
	op.data = find_data(op.descriptor, op.bytes);
	op.checksum = compute_checksum(op.data, op.size);
	mock_posted_rma += op.kind > INJECT;
	*queued = op;
	while (*link)
		link = &(*link)->next;
	*link = queued;
	d->outstanding[peer]++;
	if (target->is_enabled)
		wake(target);
	else
		progress(target);
	return 0;
}

static ssize_t ep_recv(struct fid_ep *ep, void *bytes, size_t size, void *descriptor, fi_addr_t source, void *context) {
	ENTER(ep, ep);
	if (source != FI_ADDR_UNSPEC)
		return reject("a receive names a source, without FI_DIRECTED_RECV");
	if (d->receive_tail - d->receive_head == RX_SIZE)
		return -FI_EAGAIN;
	if (check_local(d, bytes, size, descriptor, FI_RECV) || take_context(context))
		return -FI_EINVAL;
	unsigned i = d->receive_tail++ % RX_SIZE;
	d->receives[i].bytes = bytes, d->receives[i].size = size, d->receives[i].context = context;
	return 0;
}

static ssize_t ep_send(struct fid_ep *ep, const void *bytes, size_t size, void *descriptor, fi_addr_t peer, void *context) {
	ENTER(ep, ep);
	return submit(d, peer, (struct operation){
		.kind = SEND, .context = context, .descriptor = descriptor, .bytes = (char *)bytes, .size = size});
}

static ssize_t ep_inject(struct fid_ep *ep, const void *bytes, size_t size, fi_addr_t peer) {
	ENTER(ep, ep);
	if (d->has_hmem && !(mock_hmem_mr_mode & FI_MR_HMEM))
		return reject("fi_inject has the provider ask CUDA about its buffer, under FI_HMEM without FI_MR_HMEM");
	return submit(d, peer, (struct operation){.kind = INJECT, .bytes = (char *)bytes, .size = size});
}

static ssize_t submit_rma(struct fid_ep *ep, const struct fi_msg_rma *m, int kind) {
	ENTER(ep, ep);
	if (m->iov_count != 1 || m->rma_iov_count != 1)
		return reject("a read or a write has several I/O vectors");
	return submit(d, m->addr, (struct operation){.kind = kind, .context = m->context, .descriptor = m->desc[0],
		.bytes = m->msg_iov->iov_base, .size = m->msg_iov->iov_len, .local = m->msg_iov, .remote = m->rma_iov});
}

static ssize_t ep_read(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) { return submit_rma(ep, m, READ); }

static ssize_t ep_write(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags) {
	return flags & FI_DELIVERY_COMPLETE ? submit_rma(ep, m, WRITE) : reject("a write lacks FI_DELIVERY_COMPLETE");
}

/* mock_exchange makes the calls for an even count of messages of size bytes, back and forth between the first two endpoints. */
void mock_exchange(long count, size_t size) {
	static char bytes[64], context;
	struct fi_cq_msg_entry entries[2];
	for (long i = 0; i < count; i++) {
		struct domain *from = domains[i % 2], *to = domains[1 - i % 2];
		__typeof__(*to->receives) posted = to->receives[to->receive_head % RX_SIZE];
		if (size <= (size_t)mock_inject_size)
			fi_inject(&from->ep, bytes, size, to->index);
		else
			fi_send(&from->ep, bytes, size, NULL, to->index, &context);
		fi_cq_read(&to->cq, entries, 2);
		fi_recv(&to->ep, posted.bytes, posted.size, NULL, FI_ADDR_UNSPEC, posted.context);
	}
	/* The completion of the last send has a context that the caller does not know. */
	fi_cq_read(&domains[1]->cq, entries, 2);
}

static int ep_getname(fid_t ep, void *name, size_t *size) {
	*size = sizeof(int);
	memcpy(name, &container_of(ep, struct domain, ep.fid)->index, sizeof(int));
	return 0;
}

static int ep_getopt(fid_t ep, int level, int option, void *value, size_t *size) {
	if (level == FI_OPT_ENDPOINT && (option == FI_OPT_EFA_EMULATED_READ || option == FI_OPT_EFA_EMULATED_WRITE)) {
		if (mock_provider != 0 || *size != sizeof(bool))
			return reject("an option of efa is read from another provider, or is not a bool");
		*(bool *)value = option == FI_OPT_EFA_EMULATED_WRITE && mock_emulates_writes;
		return 0;
	}
	if (level != FI_OPT_ENDPOINT || option != OPT_MAX_MSG_SIZE || *size != sizeof(size_t))
		return -FI_ENOPROTOOPT;
	*(size_t *)value = mock_max_send_size;
	return 0;
}

static int ep_setopt(fid_t ep, int level, int option, const void *value, size_t size) {
	ENTER(ep, ep.fid);
	if (level != FI_OPT_ENDPOINT || !d->has_hmem || d->is_enabled)
		return reject("an option is set without FI_HMEM, or after fi_enable");
	if (option == FI_OPT_FI_HMEM_P2P && size == sizeof(int)) {
		d->has_p2p_option = *(const int *)value == FI_HMEM_P2P_REQUIRED;
		return -mock_p2p_error;
	}
	if (option == FI_OPT_CUDA_API_PERMITTED && size == sizeof(bool) && FI_VERSION_GE(d->version, FI_VERSION(1, 18))) {
		d->forbids_cuda = !*(const bool *)value;
		return -mock_cuda_option_error;
	}
	return reject("an option has the wrong size, or is not in the version of the API");
}

static int ep_bind(fid_t ep, fid_t other, uint64_t flags) {
	ENTER(ep, ep.fid);
	d->has_av |= other == &d->av.fid;
	d->has_cq |= other == &d->cq.fid && flags == (FI_SEND | FI_RECV);
	return 0;
}

static int ep_control(fid_t ep, int command, void *argument) {
	ENTER(ep, ep.fid);
	install_handlers();
	if (d->has_hmem && (!d->has_p2p_option || (!d->forbids_cuda && FI_VERSION_GE(d->version, FI_VERSION(1, 18)))))
		return reject("an endpoint with FI_HMEM may copy device memory, or call CUDA");
	d->is_enabled = command == FI_ENABLE && d->has_av && d->has_cq;
	return d->is_enabled ? 0 : reject("an endpoint is enabled without its address vector and completion queue");
}

static int ep_close(fid_t ep) {
	ENTER(ep, ep.fid);
	for (int i = 0; i < MAX_REGIONS; i++)
		if (d->regions[i] && d->regions[i]->is_bound)
			return -FI_EBUSY;
	d->is_enabled = false;
	for (int i = 0; i < domain_count; i++)
		for (struct operation **link = &domains[i]->inbound; *link;)
			if ((*link)->origin == d) {
				mock_discarded_sibling_reads += d != d->parent;
				if ((*link)->context)
					memset((*link)->context, 0, get_context_size());
				free_operation(domains[i], link);
			} else {
				link = &(*link)->next;
			}
	progress(d);
	count_object(-1);
	return 0;
}

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t capacity) {
	ENTER(cq, cq);
	mock_polls++;
	if (d->inbound)
		progress(d);
	size_t count = 0;
	for (; count < capacity && d->completion_head != d->completion_tail; d->completion_head++) {
		if (d->completions[d->completion_head % CQ_SIZE].error)
			return count ? (ssize_t)count : -FI_EAVAIL;
		((struct fi_cq_msg_entry *)entries)[count++] = d->completions[d->completion_head % CQ_SIZE].entry;
	}
	return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
	ENTER(cq, cq);
	unsigned i = d->completion_head++ % CQ_SIZE;
	entry->op_context = d->completions[i].entry.op_context;
	entry->err = d->completions[i].error;
	return 1;
}

static int cq_control(fid_t cq, int command, void *argument) {
	*(int *)argument = container_of(cq, struct domain, cq.fid)->descriptor;
	return command == FI_GETWAIT && mock_has_descriptor ? 0 : -FI_ENOSYS;
}

static int fabric_trywait(struct fid_fabric *fabric, struct fid **queues, int count) {
	ENTER(queues[0], cq.fid);
	if (!mock_has_descriptor)
		return reject("fi_trywait on a queue without a wait object");
	eventfd_t events;
	eventfd_read(d->descriptor, &events);
	for (struct operation *op = d->inbound; op; op = op->next)
		if (is_executable(d, op))
			return -FI_EAGAIN;
	d->is_armed = d->completion_head == d->completion_tail;
	return d->is_armed ? 0 : -FI_EAGAIN;
}

static int av_insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *address, uint64_t flags, void *context) {
	ENTER(av, av);
	*address = *(const int *)name;
	if (*address >= (fi_addr_t)domain_count)
		return 0;
	d->has_peer[*address] = true;
	return 1;
}

static int mr_bind(fid_t mr, fid_t ep, uint64_t flags) {
	struct region *r = container_of(mr, struct region, mr.fid);
	ENTER(&r->domain->ep, ep);
	r->is_bound = mock_mr_mode & FI_MR_ENDPOINT && ep == &d->ep.fid && !r->is_enabled;
	return r->is_bound ? 0 : reject("a region is bound without FI_MR_ENDPOINT, to the wrong endpoint, or too late");
}

static void enable_region(struct region *r) {
	r->is_enabled = true;
	r->mr.key = r->key;
	r->mr.mem_desc = r;
}

static int mr_control(fid_t mr, int command, void *argument) {
	struct region *r = container_of(mr, struct region, mr.fid);
	ENTER(&r->domain->ep, ep);
	enable_region(r);
	return command == FI_ENABLE && r->is_bound ? 0 : reject("a region is enabled before it is bound");
}

static int mr_close(fid_t mr) {
	struct region *r = container_of(mr, struct region, mr.fid);
	ENTER(&r->domain->ep, ep);
	for (int i = 0; i < MAX_REGIONS; i++)
		if (d->regions[i] == r)
			d->regions[i] = NULL;
	mock_remote_regions -= (r->access & FI_REMOTE_READ) != 0;
	mock_writable_regions -= (r->access & FI_REMOTE_WRITE) != 0;
	if (r->mapping)
		munmap(r->mapping, r->data - r->mapping + r->size);
	free(r);
	count_object(-1);
	return 0;
}

/* The provider's key is the lowest free index, so it is reused at once. */
static int add_region(struct domain *d, const void *bytes, size_t size, uint64_t access, uint64_t offset, uint64_t key,
		struct fid_mr **mr) {
	static struct fi_ops ops = {sizeof ops, mr_close, mr_bind, mr_control};
	if (offset || (mock_key_size < 8 && key >> 8 * mock_key_size))
		return reject("a region has an offset, or its key is longer than mr_key_size");
	int index = -1;
	for (int i = MAX_REGIONS - 1; i >= 0; i--)
		if (!d->regions[i])
			index = i;
		else if (!(mock_mr_mode & FI_MR_PROV_KEY) && d->regions[i]->key == key)
			return -FI_ENOKEY;
	if (index < 0)
		return -FI_ENOMEM;
	struct region *r = d->regions[index] = malloc(sizeof *r);
	*r = (struct region){.mr = {.fid.ops = &ops, .key = FI_KEY_NOTAVAIL}, .domain = d, .bytes = (char *)bytes, .size = size,
		.data = (char *)((uintptr_t)bytes & ((1ULL << DEVICE_SHIFT) - 1)), .access = access, .key = mock_mr_mode & FI_MR_PROV_KEY ? (uint64_t)index : key};
	if (!(mock_mr_mode & FI_MR_ENDPOINT))
		enable_region(r);
	mock_remote_regions += (access & FI_REMOTE_READ) != 0;
	mock_writable_regions += (access & FI_REMOTE_WRITE) != 0;
	*mr = &r->mr;
	count_object(1);
	return 0;
}

static int mr_reg(fid_t domain, const void *bytes, size_t size, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags,
		struct fid_mr **mr, void *context) {
	ENTER(domain, domain.fid);
	return flags || is_on_device(bytes) ? reject("fi_mr_reg has flags or device memory") : add_region(d, bytes, size, access, offset, key, mr);
}

static int add_dmabuf_region(struct domain *d, const struct fi_mr_attr *a, struct fid_mr **mr) {
	const struct fi_mr_dmabuf *b = (const void *)a->mr_iov;
	struct stat status;
	if (FI_VERSION_LT(d->version, FI_VERSION(1, 20)))
		return reject("FI_MR_DMABUF is not in the version of the API");
	if (fstat(b->fd, &status) || b->offset + b->len > (size_t)status.st_size || (uintptr_t)b->base_addr % getpagesize())
		return reject("a range is not in its dma-buf, or base_addr is not the start of a page");
	int result = mock_lacks_dmabuf ? -FI_EOPNOTSUPP :
		add_region(d, (char *)b->base_addr + b->offset, b->len, a->access, a->offset, a->requested_key, mr);
	if (result == 0) {
		struct region *r = container_of(*mr, struct region, mr);
		r->mapping = mmap(NULL, b->offset + b->len, PROT_READ | PROT_WRITE, MAP_SHARED, b->fd, 0);
		r->data = r->mapping + b->offset;
		mock_dmabuf_regions++;
	}
	return result;
}

static int mr_regattr(fid_t domain, const struct fi_mr_attr *a, uint64_t flags, struct fid_mr **mr) {
	ENTER(domain, domain.fid);
	/* Version 2 has hmem_data, page_size, base_mr and sub_mr_cnt after the member device. */
	static const uint64_t later_members[4];
	if (!d->has_hmem || flags & ~FI_MR_DMABUF || a->iov_count != 1 || a->auth_key_size || a->auth_key ||
			memcmp(&a->device + 1, later_members, sizeof later_members))
		return reject("fi_mr_regattr lacks FI_HMEM, or has an unknown flag, several ranges, or a member that must be zero");
	const void *base = flags ? ((const struct fi_mr_dmabuf *)a->mr_iov)->base_addr : a->mr_iov->iov_base;
	if (a->iface != FI_HMEM_CUDA || a->device.reserved + 1 != (uintptr_t)base >> DEVICE_SHIFT)
		return reject("a region does not name the interface and the ordinal of its device");
	if (flags)
		return add_dmabuf_region(d, a, mr);
	int result = mock_lacks_peermem ? -FI_EFAULT : add_region(d, base, a->mr_iov->iov_len, a->access, a->offset, a->requested_key, mr);
	mock_peermem_regions += result == 0;
	return result;
}

static int close_object(fid_t object) {
	count_object(-1);
	return 0;
}

static int av_open(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **av, void *context) {
	static struct fi_ops ops = {sizeof ops, close_object};
	static struct fi_ops_av av_ops = {sizeof av_ops, av_insert};
	ENTER(domain, domain);
	d->latest->av = (struct fid_av){.fid.ops = &ops, .ops = &av_ops};
	*av = &d->latest->av;
	count_object(1);
	return 0;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context) {
	static struct fi_ops ops = {sizeof ops, close_object, NULL, cq_control};
	static struct fi_ops_cq cq_ops = {sizeof cq_ops, .read = cq_read, .readerr = cq_readerr};
	ENTER(domain, domain);
	if (attributes->format != FI_CQ_FORMAT_MSG)
		return -FI_ENOSYS;
	if (d->is_enabled) {
		if (domain_count == MAX_ENDPOINTS || mock_refuses_siblings)
			return -FI_ENOSPC;
		struct domain *sibling = d->latest = calloc(1, sizeof *sibling);
		sibling->parent = d, sibling->nic = d->nic, sibling->version = d->version, sibling->has_hmem = d->has_hmem;
		domains[sibling->index = domain_count++] = sibling;
		mock_siblings++;
	}
	d->latest->cq = (struct fid_cq){.fid.ops = &ops, .ops = &cq_ops};
	*cq = &d->latest->cq;
	count_object(1);
	return 0;
}

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
	static struct fi_ops ops = {sizeof ops, ep_close, ep_bind, ep_control};
	static struct fi_ops_ep ep_ops = {sizeof ep_ops, .getopt = ep_getopt, .setopt = ep_setopt};
	static struct fi_ops_cm cm_ops = {sizeof cm_ops, .getname = ep_getname};
	static struct fi_ops_msg msg_ops = {sizeof msg_ops, .recv = ep_recv, .send = ep_send, .inject = ep_inject};
	static struct fi_ops_rma rma_ops = {sizeof rma_ops, .readmsg = ep_read, .writemsg = ep_write};
	ENTER(domain, domain);
	if (mock_unopenable_nics >> d->nic & 1)
		return -FI_ENOSPC;
	mock_traffic_class = info->tx_attr->tclass;
	d->latest->ep = (struct fid_ep){.fid.ops = &ops, .ops = &ep_ops, .cm = &cm_ops, .msg = &msg_ops, .rma = &rma_ops};
	*ep = &d->latest->ep;
	count_object(1);
	return 0;
}

static int domain_close(fid_t domain) {
	ENTER(domain, domain.fid);
	close(d->descriptor);
	d->is_armed = false;
	return close_object(domain);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
	static struct fi_ops ops = {sizeof ops, domain_close};
	static struct fi_ops_domain domain_ops = {sizeof domain_ops, av_open, cq_open, ep_open};
	static struct fi_ops_mr mr_ops = {sizeof mr_ops, mr_reg, .regattr = mr_regattr};
	struct domain *created = calloc(1, sizeof *created);
	created->parent = created->latest = created;
	ENTER(&created->domain, domain);
	if (domain_count == MAX_ENDPOINTS)
		return -FI_ENOSPC;
	d->domain = (struct fid_domain){.fid.ops = &ops, .ops = &domain_ops, .mr = &mr_ops};
	d->nic = info->nic->bus_attr->attr.pci.device_id;
	d->version = info->fabric_attr->api_version, d->has_hmem = info->caps & FI_HMEM;
	mock_hmem_domains += d->has_hmem;
	d->descriptor = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	domains[d->index = domain_count++] = d;
	*domain = &d->domain;
	count_object(1);
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
	static struct fi_ops ops = {sizeof ops, close_object};
	static struct fi_ops_fabric fabric_ops = {sizeof fabric_ops, .domain = domain_open, .trywait = fabric_trywait};
	static struct fid_fabric only = {.fid.ops = &ops, .ops = &fabric_ops};
	install_handlers();
	*fabric = &only;
	count_object(1);
	return 0;
}

struct full_info {
	struct fi_info info;
	struct fi_tx_attr tx;
	struct fi_rx_attr rx;
	struct fi_ep_attr ep;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
	struct fid_nic nic;
	struct fi_bus_attr bus;
	char name[16];
};

/* A copy has only the attributes that opening an endpoint reads. */
struct fi_info *fi_dupinfo(const struct fi_info *original) {
	struct full_info *f = calloc(1, sizeof *f);
	if (original)
		f->tx = *original->tx_attr, f->rx = *original->rx_attr;
	f->info = (struct fi_info){.tx_attr = &f->tx, .rx_attr = &f->rx, .ep_attr = &f->ep, .domain_attr = &f->domain, .fabric_attr = &f->fabric};
	count_object(1);
	return &f->info;
}

void fi_freeinfo(struct fi_info *info) {
	for (struct fi_info *next; info; info = next) {
		next = info->next;
		free(memset(info, 0xff, sizeof(struct full_info)));
		count_object(-1);
	}
}

/* NIC i is named mocki, and has the PCI address 0000:10:0i.0. */
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **list) {
	install_handlers();
	__atomic_add_fetch(&mock_getinfo_calls, 1, __ATOMIC_SEQ_CST);
	if (mock_nic_count == 0 || hints->ep_attr->type != FI_EP_RDM || hints->tx_attr->msg_order || hints->caps & (FI_TAGGED | FI_FENCE) ||
			mock_mode & ~hints->mode || mock_mr_mode & ~hints->domain_attr->mr_mode)
		return -FI_ENODATA;
	if (version > mock_version)
		return -FI_ENOSYS;
	long hmem_mr_mode = hints->caps & FI_HMEM ? mock_hmem_mr_mode : 0;
	if (hints->caps & FI_HMEM && (!mock_offers_hmem || hmem_mr_mode & ~hints->domain_attr->mr_mode))
		return -FI_ENODATA;
	for (int i = 0; i < mock_nic_count; i++, list = &(*list)->next) {
		struct full_info *f = (struct full_info *)(*list = fi_dupinfo(NULL));
		snprintf(f->name, sizeof f->name, "mock%d", i);
		f->info.caps = hints->caps, f->info.mode = mock_mode, f->info.addr_format = FI_ADDR_EFA, f->info.nic = &f->nic;
		f->tx.inject_size = mock_inject_size, f->tx.size = CQ_SIZE - RX_SIZE, f->rx.size = RX_SIZE;
		f->ep.max_msg_size = 1 << 30;
		f->domain = (struct fi_domain_attr){
			.name = f->name, .data_progress = FI_PROGRESS_MANUAL, .mr_mode = mock_mr_mode | hmem_mr_mode, .mr_key_size = mock_key_size};
		f->fabric.name = f->fabric.prov_name = provider_names[mock_provider], f->fabric.api_version = version;
		f->bus = (struct fi_bus_attr){FI_BUS_PCI, {{.bus_id = 0x10, .device_id = i}}};
		f->nic.bus_attr = &f->bus;
	}
	return 0;
}

uint32_t fi_version(void) { return mock_version; }

const char *fi_strerror(int error) { return strerror(error); }
