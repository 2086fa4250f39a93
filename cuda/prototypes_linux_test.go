package cuda

import (
	"slices"
	"strings"
)

// prototypes has each function's parameters as cuda.h declares them. The fake driver
// takes its arguments by these names, and writes results of these types.
var prototypes = map[function]string{
	cuInit:                    "unsigned int Flags",
	cuGetErrorName:            "CUresult error, const char **pStr",
	cuGetErrorString:          "CUresult error, const char **pStr",
	cuDeviceGetCount:          "int *count",
	cuDeviceGet:               "CUdevice *device, int ordinal",
	cuDeviceGetName:           "char *name, int len, CUdevice dev",
	cuDeviceGetPCIBusID:       "char *pciBusId, int len, CUdevice dev",
	cuDeviceTotalMem:          "size_t *bytes, CUdevice dev",
	cuDevicePrimaryCtxRetain:  "CUcontext *pctx, CUdevice dev",
	cuDevicePrimaryCtxRelease: "CUdevice dev",
	cuCtxPushCurrent:          "CUcontext ctx",
	cuCtxPopCurrent:           "CUcontext *pctx",
	cuMemAlloc:                "CUdeviceptr *dptr, size_t bytesize",
	cuMemFree:                 "CUdeviceptr dptr",
	cuMemHostAlloc:            "void **pp, size_t bytesize, unsigned int Flags",
	cuMemFreeHost:             "void *p",
	cuMemGetAddressRange:      "CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr",
	cuPointerGetAttribute:     "void *data, CUpointer_attribute attribute, CUdeviceptr ptr",
	cuIpcGetMemHandle:         "CUipcMemHandle *pHandle, CUdeviceptr dptr",
	cuIpcOpenMemHandle:        "CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags",
	cuIpcCloseMemHandle:       "CUdeviceptr dptr",
	cuStreamCreate:            "CUstream *phStream, unsigned int flags, int priority",
	cuStreamIsCapturing:       "CUstream hStream, CUstreamCaptureStatus *captureStatus",
	cuStreamWaitValue32:       "CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned int flags",
	cuCtxSynchronize:          "void",
	cuMemHostGetDevicePointer: "CUdeviceptr *pdptr, void *p, unsigned int Flags",
	cuStreamDestroy:           "CUstream hStream",
	cuStreamSynchronize:       "CUstream hStream",
	cuEventCreate:             "CUevent *phEvent, unsigned int Flags",
	cuEventRecord:             "CUevent hEvent, CUstream hStream",
	cuEventSynchronize:        "CUevent hEvent",
	cuEventDestroy:            "CUevent hEvent",
	cuMemsetD8Async:           "CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream",
	cuMemcpyHtoDAsync:         "CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream",
	cuMemcpyDtoHAsync:         "void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream",
	cuMemcpyDtoDAsync:         "CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream",
	cuModuleLoadData:          "CUmodule *module, const void *image",
	cuModuleUnload:            "CUmodule hmod",
	cuModuleGetFunction:       "CUfunction *hfunc, CUmodule hmod, const char *name",
	cuMemCreate: "CUmemGenericAllocationHandle *handle, size_t size, " +
		"const CUmemAllocationProp *prop, unsigned long long flags",
	cuMemRelease:                "CUmemGenericAllocationHandle handle",
	cuMemRetainAllocationHandle: "CUmemGenericAllocationHandle *handle, void *addr",
	cuMemExportToShareableHandle: "void *shareableHandle, CUmemGenericAllocationHandle handle, " +
		"CUmemAllocationHandleType handleType, unsigned long long flags",
	cuMemImportFromShareableHandle: "CUmemGenericAllocationHandle *handle, void *osHandle, " +
		"CUmemAllocationHandleType shHandleType",
	cuMemAddressReserve: "CUdeviceptr *ptr, size_t size, " +
		"size_t alignment, CUdeviceptr addr, unsigned long long flags",
	cuMemAddressFree: "CUdeviceptr ptr, size_t size",
	cuMemMap: "CUdeviceptr ptr, size_t size, " +
		"size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags",
	cuMemUnmap:              "CUdeviceptr ptr, size_t size",
	cuMemSetAccess:          "CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count",
	cuMemPoolCreate:         "CUmemoryPool *pool, const CUmemPoolProps *poolProps",
	cuMemPoolDestroy:        "CUmemoryPool pool",
	cuMemPoolSetAccess:      "CUmemoryPool pool, const CUmemAccessDesc *map, size_t count",
	cuMemAllocFromPoolAsync: "CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool, CUstream hStream",
	cuMemPoolExportToShareableHandle: "void *handle_out, CUmemoryPool pool, " +
		"CUmemAllocationHandleType handleType, unsigned long long flags",
	cuMemPoolImportFromShareableHandle: "CUmemoryPool *pool_out, void *handle, " +
		"CUmemAllocationHandleType handleType, unsigned long long flags",
	cuMemPoolExportPointer: "CUmemPoolPtrExportData *shareData_out, CUdeviceptr ptr",
	cuMemPoolImportPointer: "CUdeviceptr *ptr_out, CUmemoryPool pool, CUmemPoolPtrExportData *shareData",
	cuMemGetHandleForAddressRange: "void *handle, CUdeviceptr dptr, size_t size, " +
		"CUmemRangeHandleType handleType, unsigned long long flags",
	cuMemcpyPeerAsync: "CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice, CUcontext srcContext, " +
		"size_t ByteCount, CUstream hStream",
	cuLaunchKernel: "CUfunction f, unsigned int gridDimX, unsigned int gridDimY, unsigned int gridDimZ, " +
		"unsigned int blockDimX, unsigned int blockDimY, unsigned int blockDimZ, unsigned int sharedMemBytes, " +
		"CUstream hStream, void **kernelParams, void **extra",
}

// resultSizes has the size of what each type of pointer to a result points to.
var resultSizes = map[string]int{
	"int *": 4, "CUdevice *": 4, "size_t *": 8, "CUdeviceptr *": 8, "void **": 8, "const char **": 8,
	"CUcontext *": 8, "CUstream *": 8, "CUevent *": 8, "CUmodule *": 8, "CUfunction *": 8,
	"CUmemGenericAllocationHandle *": 8, "CUmemoryPool *": 8, "CUstreamCaptureStatus *": 4,
}

type parameter struct{ kind, name string }

var parameters = func() map[function][]parameter {
	all := map[function][]parameter{}
	for f, list := range prototypes {
		all[f] = nil
		for declaration := range strings.SplitSeq(list, ", ") {
			if declaration == "void" {
				continue
			}
			cut := strings.LastIndexAny(declaration, " *") + 1
			all[f] = append(all[f], parameter{strings.TrimSpace(declaration[:cut]), declaration[cut:]})
		}
	}
	return all
}()

// arguments are those of one call.
type arguments struct {
	f     function
	words []uintptr
}

func (a arguments) index(name string) int {
	return slices.IndexFunc(parameters[a.f], func(p parameter) bool { return p.name == name })
}

func (a arguments) get(name string) uintptr { return a.words[a.index(name)] }

// set writes a result.
func (a arguments) set(name string, value uintptr) {
	store(a.get(name), resultSizes[parameters[a.f][a.index(name)].kind], uint64(value))
}
