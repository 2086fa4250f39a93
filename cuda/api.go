package cuda

// function is a function of the driver. Each takes integers and pointers, and returns a result.
type function uint8

// symbols has the name of each function, as cuda.h maps it. Those without the suffix have older signatures.
var symbols []string

func declareFunction(symbol string) function {
	symbols = append(symbols, symbol)
	return function(len(symbols) - 1)
}

var (
	cuInit                        = declareFunction("cuInit")
	cuGetErrorName                = declareFunction("cuGetErrorName")
	cuGetErrorString              = declareFunction("cuGetErrorString")
	cuDeviceGetCount              = declareFunction("cuDeviceGetCount")
	cuDeviceGet                   = declareFunction("cuDeviceGet")
	cuDeviceGetName               = declareFunction("cuDeviceGetName")
	cuDeviceGetPCIBusID           = declareFunction("cuDeviceGetPCIBusId")
	cuDeviceTotalMem              = declareFunction("cuDeviceTotalMem_v2")
	cuDevicePrimaryCtxRetain      = declareFunction("cuDevicePrimaryCtxRetain")
	cuDevicePrimaryCtxRelease     = declareFunction("cuDevicePrimaryCtxRelease_v2")
	cuCtxPushCurrent              = declareFunction("cuCtxPushCurrent_v2")
	cuCtxPopCurrent               = declareFunction("cuCtxPopCurrent_v2")
	cuMemAlloc                    = declareFunction("cuMemAlloc_v2")
	cuMemFree                     = declareFunction("cuMemFree_v2")
	cuMemHostAlloc                = declareFunction("cuMemHostAlloc")
	cuMemFreeHost                 = declareFunction("cuMemFreeHost")
	cuMemHostGetDevicePointer     = declareFunction("cuMemHostGetDevicePointer_v2")
	cuMemGetAddressRange          = declareFunction("cuMemGetAddressRange_v2")
	cuPointerGetAttribute         = declareFunction("cuPointerGetAttribute")
	cuMemGetHandleForAddressRange = declareFunction("cuMemGetHandleForAddressRange")
	cuIpcGetMemHandle             = declareFunction("cuIpcGetMemHandle")
	// cuIpcOpenMemHandle is given a pointer to its handle, which the binding passes by value.
	cuIpcOpenMemHandle  = declareFunction("cuIpcOpenMemHandle_v2")
	cuIpcCloseMemHandle = declareFunction("cuIpcCloseMemHandle")

	cuMemCreate                        = declareFunction("cuMemCreate")
	cuMemRelease                       = declareFunction("cuMemRelease")
	cuMemRetainAllocationHandle        = declareFunction("cuMemRetainAllocationHandle")
	cuMemExportToShareableHandle       = declareFunction("cuMemExportToShareableHandle")
	cuMemImportFromShareableHandle     = declareFunction("cuMemImportFromShareableHandle")
	cuMemAddressReserve                = declareFunction("cuMemAddressReserve")
	cuMemAddressFree                   = declareFunction("cuMemAddressFree")
	cuMemMap                           = declareFunction("cuMemMap")
	cuMemUnmap                         = declareFunction("cuMemUnmap")
	cuMemSetAccess                     = declareFunction("cuMemSetAccess")
	cuMemPoolCreate                    = declareFunction("cuMemPoolCreate")
	cuMemPoolDestroy                   = declareFunction("cuMemPoolDestroy")
	cuMemPoolSetAccess                 = declareFunction("cuMemPoolSetAccess")
	cuMemAllocFromPoolAsync            = declareFunction("cuMemAllocFromPoolAsync")
	cuMemPoolExportToShareableHandle   = declareFunction("cuMemPoolExportToShareableHandle")
	cuMemPoolImportFromShareableHandle = declareFunction("cuMemPoolImportFromShareableHandle")
	cuMemPoolExportPointer             = declareFunction("cuMemPoolExportPointer")
	cuMemPoolImportPointer             = declareFunction("cuMemPoolImportPointer")

	cuStreamCreate      = declareFunction("cuStreamCreateWithPriority")
	cuStreamIsCapturing = declareFunction("cuStreamIsCapturing")
	cuStreamWaitValue32 = declareFunction("cuStreamWaitValue32_v2")
	cuCtxSynchronize    = declareFunction("cuCtxSynchronize")
	cuStreamDestroy     = declareFunction("cuStreamDestroy_v2")
	cuStreamSynchronize = declareFunction("cuStreamSynchronize")
	cuEventCreate       = declareFunction("cuEventCreate")
	cuEventRecord       = declareFunction("cuEventRecord")
	cuEventSynchronize  = declareFunction("cuEventSynchronize")
	cuEventDestroy      = declareFunction("cuEventDestroy_v2")
	cuMemsetD8Async     = declareFunction("cuMemsetD8Async")
	cuMemcpyHtoDAsync   = declareFunction("cuMemcpyHtoDAsync_v2")
	cuMemcpyDtoHAsync   = declareFunction("cuMemcpyDtoHAsync_v2")
	cuMemcpyDtoDAsync   = declareFunction("cuMemcpyDtoDAsync_v2")
	cuMemcpyPeerAsync   = declareFunction("cuMemcpyPeerAsync")
	cuModuleLoadData    = declareFunction("cuModuleLoadData")
	cuModuleUnload      = declareFunction("cuModuleUnload")
	cuModuleGetFunction = declareFunction("cuModuleGetFunction")
	cuLaunchKernel      = declareFunction("cuLaunchKernel")
)

// optionalFunctions are from CUDA 11.7. In an older driver they fail with errorNotSupported.
var optionalFunctions = []function{cuStreamWaitValue32, cuMemGetHandleForAddressRange}

// result is a CUresult.
type result uint32

const (
	success           result = 0
	errorValue        result = 1
	errorOutOfMemory  result = 2
	errorNotSupported result = 801
)

// ipcHandle is a CUipcMemHandle or a CUmemPoolPtrExportData.
type ipcHandle struct{ Reserved [64]byte }

// location is a CUmemLocation.
type location struct {
	kind uint32
	id   int32
}

// accessDescriptor is a CUmemAccessDesc.
type accessDescriptor struct {
	location location
	flags    uint32
}

// allocationProperties is a CUmemAllocationProp.
type allocationProperties struct {
	kind, handleTypes uint32
	location          location
	_                 [2]uint64
}

// poolProperties is a CUmemPoolProps.
type poolProperties struct {
	kind, handleTypes uint32
	location          location
	_                 [9]uint64
}

// Flags and attributes.
const (
	streamNonBlocking  = 1
	eventBlockingSync  = 1
	eventDisableTiming = 2
	hostAllocPortable  = 1
	hostAllocDeviceMap = 2
	ipcLazyPeerAccess  = 1
	captureStatusNone  = 0
	waitValueAtLeast   = 0

	allocationPinned     = 1
	handleTypeDescriptor = 1
	rangeHandleDMABuf    = 1
	locationDevice       = 1
	accessNone           = 0
	accessReadWrite      = 3

	attributeMemoryType    = 2
	attributeBufferID      = 7
	attributeDeviceOrdinal = 9
	attributeRangeStart    = 11
	attributeRangeSize     = 12
	attributePool          = 17
	attributeMappingSize   = 18
	attributeMappingBase   = 19
	memoryTypeDevice       = 2
)
