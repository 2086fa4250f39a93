/* The names of later versions of libfabric that weft uses, for headers that lack them. */
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext.h>

#if FI_MAJOR_VERSION == 1 && FI_MINOR_VERSION < 18
enum { FI_OPT_CUDA_API_PERMITTED = FI_OPT_XPU_TRIGGER + 1 };
enum { FI_OPT_EFA_EMULATED_READ = FI_OPT_EFA_RNR_RETRY + 1, FI_OPT_EFA_EMULATED_WRITE };
#endif

#ifndef FI_MR_DMABUF
#define FI_MR_DMABUF (1ULL << 40)
struct fi_mr_dmabuf {
	int fd;
	uint64_t offset;
	size_t len;
	void *base_addr;
};
#endif
