// The tagged, active-message and atomic cases on UCP, UCX's own API, between two ranks. harness.h has the usage.
// MPI only exchanges the addresses and separates the rounds.
#include "harness.h"
#include <ucp/api/ucp.h>

enum { DATA_TAG, ACK_TAG };
enum { COUNT_HANDLER = 1, IN_PLACE_BYTES = 4 << 10, FLOOD_WINDOW = 32, MAX_ADDRESS_BYTES = 1 << 14 };

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static const ucp_request_param_t defaults;
static const ucp_request_param_t for_bandwidth = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};

static void check_status(ucs_status_t status) {
  if (status != UCS_OK) FAIL("UCP failed: %s", ucs_status_string(status));
}

static void make_progress(void) { ucp_worker_progress(worker); }

// Completes and frees the result of a nonblocking call, which is NULL if that completed at once.
static void wait_request(ucs_status_ptr_t request) {
  if (!UCS_PTR_IS_PTR(request)) {
    check_status(UCS_PTR_STATUS(request));
    return;
  }
  ucs_status_t status;
  while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) make_progress();
  check_status(status);
  ucp_request_free(request);
}

static ucs_status_ptr_t start_recv(void *buffer, size_t n, ucp_tag_t tag) {
  return ucp_tag_recv_nbx(worker, buffer, n, tag, ~(ucp_tag_t)0, &defaults);
}

static void send_ack(void) { wait_request(ucp_tag_send_nbx(endpoint, NULL, 0, ACK_TAG, &defaults)); }
static void receive_ack(void) { wait_request(start_recv(NULL, 0, ACK_TAG)); }

static void pingpong(size_t n) {
  for (int sender = 0; sender < 2; sender++)
    if (sender == rank) {
      produce(out, n);
      wait_request(ucp_tag_send_nbx(endpoint, out, n, DATA_TAG, &defaults));
    } else {
      wait_request(start_recv(in, n, DATA_TAG));
      consume(in, n);
    }
}

static void stream(size_t n) {
  ucs_status_ptr_t requests[WINDOW];
  if (rank == 0) {
    for (int i = 0; i < WINDOW; i++) {
      produce(out + i * n, n);
      requests[i] = ucp_tag_send_nbx(endpoint, out + i * n, n, DATA_TAG, &for_bandwidth);
    }
    for (int i = 0; i < WINDOW; i++) wait_request(requests[i]);
    receive_ack();
    return;
  }
  for (int i = 0; i < WINDOW; i++) requests[i] = start_recv(in + i * n, n, DATA_TAG);
  for (int i = 0; i < WINDOW; i++) {
    wait_request(requests[i]);
    consume(in + i * n, n);
  }
  send_ack();
}

static long received_count, expected_count;

static void finish_rendezvous(void *request, ucs_status_t status, size_t length, void *unused) {
  check_status(status);
  received_count++;
  ucp_request_free(request);
}

// Like weft's handler, it leaves a small payload in place, and has a larger one delivered into a receive buffer.
static ucs_status_t count_message(void *unused, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *message) {
  if (!(message->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
    if (length > IN_PLACE_BYTES) memcpy(in, data, length);
    received_count++;
    return UCS_OK;
  }
  ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                               .cb.recv_am = finish_rendezvous};
  ucs_status_ptr_t request = ucp_am_recv_data_nbx(worker, data, in, length, &param);
  if (UCS_PTR_IS_ERR(request)) check_status(UCS_PTR_STATUS(request));
  return UCS_INPROGRESS;
}

static void wait_for_messages(long count) {
  expected_count += count;
  while (received_count < expected_count) make_progress();
}

static void am_pingpong(size_t n) {
  for (int sender = 0; sender < 2; sender++)
    if (sender == rank) wait_request(ucp_am_send_nbx(endpoint, COUNT_HANDLER, NULL, 0, out, n, &defaults));
    else wait_for_messages(1);
}

static void am_flood(size_t n, long calls) {
  if (rank == 1) {
    wait_for_messages(calls);
    return;
  }
  ucs_status_ptr_t requests[FLOOD_WINDOW] = {0};
  for (long i = 0; i < calls; i++) {
    wait_request(requests[i % FLOOD_WINDOW]);
    requests[i % FLOOD_WINDOW] = ucp_am_send_nbx(endpoint, COUNT_HANDLER, NULL, 0, out, n, &for_bandwidth);
  }
  for (int i = 0; i < FLOOD_WINDOW; i++) wait_request(requests[i]);
}

// Memory that UCP allocates, which a peer on the same host can map, as it can that of weft.Make.
static struct {
  ucp_mem_h handle;
  char *local;
  uint64_t remote;
  ucp_rkey_h key;
} segment;

static const ucp_request_param_t word_operand = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};

static void fetch_add(size_t n) {
  ucp_request_param_t param = word_operand;
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
  param.reply_buffer = in;
  wait_request(ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, out, 1, segment.remote, segment.key, &param));
}

static void updates(size_t n) {
  for (int i = 0; i < UPDATE_WINDOW; i++) {
    uint64_t address = segment.remote + i * UPDATE_STRIDE * 8;
    wait_request(ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, out, 1, address, segment.key, &word_operand));
  }
  wait_request(ucp_ep_flush_nbx(endpoint, &defaults));
}

// Repeats current_op on rank 0. Until that ends, rank 1 only makes progress.
static void repeat_on_origin(size_t n, long calls) {
  if (rank == 1) {
    receive_ack();
    return;
  }
  repeat_op(n, calls);
  send_ack();
}

static void run_one_sided(const char *name, void (*op)(size_t), int ops_per_call) {
  current_op = op;
  run_loop(name, repeat_on_origin, 8, ops_per_call);
}

static void run_cases(const size_t *sizes, size_t count) {
  SWEEP("pingpong", pingpong, MAX_BYTES, 2);
  SWEEP("stream", stream, MEDIUM_BYTES, WINDOW);
  SWEEP("am-pingpong", am_pingpong, MAX_BYTES, 2);
  for (size_t i = 0; i < count; i++)
    if (sizes[i] <= MEDIUM_BYTES) run_loop("am-flood", am_flood, sizes[i], 1);
  run_one_sided("fetch-add", fetch_add, 1);
  run_one_sided("updates", updates, UPDATE_WINDOW);
  char *heap_out = out, *heap_in = in;
  out = segment.local, in = segment.local + MAX_BYTES;
  SWEEP("made-pingpong", pingpong, MAX_BYTES, 2);
  out = heap_out, in = heap_in;
}

// Sends length bytes of data to the other rank, and returns that rank's, which are valid until the next call.
static void *swap_with_peer(const void *data, size_t length) {
  static _Alignas(8) char received[MAX_ADDRESS_BYTES];
  MPI_Sendrecv(data, length, MPI_BYTE, 1 - rank, 0, received, sizeof received, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return received;
}

// The worker is single-threaded and the endpoint has no error handling, which are UCP's fastest modes.
static void connect_ranks(void) {
  ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                         .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
  check_status(ucp_init(&params, NULL, &context));
  ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
  check_status(ucp_worker_create(context, &worker_params, &worker));
  ucp_am_handler_param_t handler = {
    .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
    .id = COUNT_HANDLER, .cb = count_message, .flags = UCP_AM_FLAG_WHOLE_MSG};
  check_status(ucp_worker_set_am_recv_handler(worker, &handler));
  ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  check_status(ucp_worker_query(worker, &attributes));
  ucp_ep_params_t endpoint_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                     .address = swap_with_peer(attributes.address, attributes.address_length)};
  check_status(ucp_ep_create(worker, &endpoint_params, &endpoint));
  ucp_worker_release_address(worker, attributes.address);
}

static void create_segment(void) {
  ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                 .length = 2 * MAX_BYTES, .flags = UCP_MEM_MAP_ALLOCATE};
  check_status(ucp_mem_map(context, &params, &segment.handle));
  ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  check_status(ucp_mem_query(segment.handle, &attributes));
  segment.local = memset(attributes.address, 1, params.length);
  segment.remote = *(uint64_t *)swap_with_peer(&segment.local, sizeof segment.local);
  void *packed_key;
  size_t length;
  check_status(ucp_rkey_pack(context, segment.handle, &packed_key, &length));
  check_status(ucp_ep_rkey_unpack(endpoint, swap_with_peer(packed_key, length), &segment.key));
  ucp_rkey_buffer_release(packed_key);
}

static void close_endpoint(size_t n, long calls) { wait_request(ucp_ep_close_nbx(endpoint, &defaults)); }

int main(int argc, char **argv) {
  init_job(&argc, &argv);
  if (ranks != 2) FAIL("the job has %d ranks, expected 2", ranks);
  allocate_buffers();
  connect_ranks();
  create_segment();
  idle_progress = make_progress;
  run_harness(argc, argv);
  ucp_rkey_destroy(segment.key);
  time_round(close_endpoint, 0, 1); // Closing needs the peer to make progress, as it does at the end of a round.
  check_status(ucp_mem_unmap(context, segment.handle));
  ucp_worker_destroy(worker);
  ucp_cleanup(context);
  MPI_Finalize();
}
