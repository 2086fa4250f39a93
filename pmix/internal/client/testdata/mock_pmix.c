// A libpmix that replaces signal handlers. PMIx_Fence blocks until it can read a byte from descriptor MOCK_FENCE_FD,
// and PMIx_Finalize writes a byte to it.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <pmix_common.h>

static int get_descriptor(void) { return atoi(getenv("MOCK_FENCE_FD")); }

__attribute__((constructor)) static void replace_handlers(void) {
  signal(SIGSEGV, _exit);
  signal(SIGTERM, _exit);
}

int PMIx_Init(pmix_proc_t *process) {
  replace_handlers();
  process->rank = 2;
  return PMIX_SUCCESS;
}

int PMIx_Finalize(void) {
  replace_handlers();
  return write(get_descriptor(), "", 1) == 1 ? PMIX_SUCCESS : PMIX_ERROR;
}

int PMIx_Fence(void) {
  char byte;
  return read(get_descriptor(), &byte, 1) == 1 ? PMIX_SUCCESS : PMIX_ERROR;
}

int PMIx_Get(const pmix_proc_t *process, const char *key, void *info, size_t info_count, pmix_value_t **value) {
  if (strcmp(key, PMIX_JOB_SIZE) != 0) return PMIX_ERR_NOT_FOUND;
  *value = calloc(1, sizeof **value);
  (*value)->type = PMIX_UINT32;
  (*value)->data.uint32 = 70000;
  return PMIX_SUCCESS;
}

int PMIx_Put(void) { return PMIX_SUCCESS; }
int PMIx_Commit(void) { return PMIX_SUCCESS; }
const char *PMIx_Error_string(pmix_status_t status) { return "mock error"; }
