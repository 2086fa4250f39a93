package fabric

// Versions of the API. weft requests apiVersion, or for device memory the library's own, up to dmaBufVersion.
const (
	apiVersion        = 1<<16 | 17
	cudaOptionVersion = 1<<16 | 18
	dmaBufVersion     = 1<<16 | 20
)

// Access is what a region may be used for.
type Access uint64

// The kinds of access.
const (
	// LocalAccess is for the buffers of sends, receives, reads and writes.
	LocalAccess Access = flagSend | flagReceive | flagRead | flagWrite
	// RemoteRead and RemoteWrite are for the target of peers' reads and writes.
	RemoteRead  Access = flagRemoteRead
	RemoteWrite Access = flagRemoteWrite
)

// Capabilities, flags and mode bits.
const (
	flagMessage          = 1 << 1
	flagRMA              = 1 << 2
	flagRead             = 1 << 8
	flagWrite            = 1 << 9
	flagReceive          = 1 << 10
	flagSend             = 1 << 11
	flagRemoteRead       = 1 << 12
	flagRemoteWrite      = 1 << 13
	flagCompletion       = 1 << 24
	flagDeliveryComplete = 1 << 28
	flagDMABuf           = 1 << 40
	flagHMEM             = 1 << 47
	modeContext2         = 1 << 52
	modeAsyncIOV         = 1 << 57
	modeContext          = 1 << 59
)

// Registration modes.
const (
	mrLocal          = 1 << 2
	mrVirtualAddress = 1 << 4
	mrAllocated      = 1 << 5
	mrProviderKey    = 1 << 6
	mrEndpoint       = 1 << 9
	mrHMEM           = 1 << 10
)

// Values of enumerations.
const (
	endpointRDM               = 3
	threadDomain              = 3
	progressAuto              = 1
	progressManual            = 2
	resourceManagementEnabled = 2
	cqFormatMessage           = 2
	waitNone, waitFD          = 0, 3
	controlGetWait            = 5
	controlEnable             = 6
	formatSockaddr            = 1
	formatSockaddrIn6         = 3
	busPCI                    = 1
	linkDown                  = 1
	trafficClassDSCP          = 0x100
	optionEndpoint            = 0
	optionPeerToPeer          = 8
	optionXPUTrigger          = 9
	optionCUDAPermitted       = 10
	optionEFAEmulatesRead     = -0xefa<<16 + 1
	optionEFAEmulatesWrite    = -0xefa<<16 + 2
	peerToPeerRequired        = 1
	interfaceCUDA             = 1
	// optionMaxMessageSize is FI_OPT_MAX_MSG_SIZE, which is newer than the headers of 1.17. Older providers reject it.
	optionMaxMessageSize = optionXPUTrigger + 3
)

// Status is the result of a call: zero, or a negative error number.
type Status int32

// The results that callers handle.
const (
	OK Status = 0
	// TryAgain means that the provider needs progress before it can accept the operation.
	TryAgain Status = -11

	statusBusy           Status = -16
	statusNotImplemented Status = -38
	statusUnknownOption  Status = -92
	statusNoData         Status = -61
	statusErrorAvailable Status = -259
	statusKeyInUse       Status = -266
)
