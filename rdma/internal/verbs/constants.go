package verbs

import "fmt"

// Opcode is the operation of a SendWR.
type Opcode uint32

// The opcodes.
const (
	Write Opcode = 0
	Send  Opcode = 2
	Read  Opcode = 4
)

// Flags modify a SendWR.
type Flags uint32

// The flags.
const (
	// Fence delays a request until the earlier reads on its queue pair have completed.
	Fence Flags = 1
	// Signaled requests a completion. A request that fails has one in any case.
	Signaled Flags = 2
	// Inline copies the data into the work request.
	Inline Flags = 8
)

// Access is the access flags of a memory region or a queue pair.
type Access uint32

// The kinds of access. RemoteWrite needs LocalWrite.
const (
	LocalWrite  Access = 1
	RemoteWrite Access = 2
	RemoteRead  Access = 4
	// RelaxedOrdering lets the NIC's writes to a region pass its earlier writes on PCIe. A device may ignore it.
	RelaxedOrdering Access = 1 << 20
)

// MTU is the code of a packet's longest payload.
type MTU uint32

// MTU1024 is the most that fits a standard Ethernet frame.
const MTU1024 MTU = 3

// GIDKind is the protocol that an address is for.
type GIDKind uint32

// The kinds of GID.
const (
	InfiniBand GIDKind = iota
	RoCEv1
	RoCEv2
)

func (k GIDKind) String() string {
	if k == InfiniBand {
		return "InfiniBand"
	}
	return fmt.Sprintf("RoCE v%d", uint32(k))
}

// Status is the outcome of a request.
type Status uint32

// The statuses that callers distinguish.
const (
	Success              Status = 0
	localProtectionError Status = 4
	remoteAccessError    Status = 10
	// RetryExceeded follows Path.RetryTimeout without an acknowledgment.
	RetryExceeded Status = 12
)

// IsRejection reports whether a key was refused. The fabric then works, and no later request has taken effect.
func (s Status) IsRejection() bool { return s == localProtectionError || s == remoteAccessError }

const (
	transportInfiniBand = 0
	portActive          = 4
	linkEthernet        = 2
	portNeedsGRH        = 1
	reliableConnection  = 2

	stateReset = 0
	stateInit  = 1
	stateRTR   = 2
	stateRTS   = 3
	stateError = 6
)

// The attribute mask of ibv_modify_qp.
const (
	maskState           = 1 << 0
	maskAccessFlags     = 1 << 3
	maskPKeyIndex       = 1 << 4
	maskPort            = 1 << 5
	maskAV              = 1 << 7
	maskPathMTU         = 1 << 8
	maskTimeout         = 1 << 9
	maskRetryCount      = 1 << 10
	maskRNRRetry        = 1 << 11
	maskRQPSN           = 1 << 12
	maskMaxRdAtomic     = 1 << 13
	maskMinRNRTimer     = 1 << 15
	maskSQPSN           = 1 << 16
	maskMaxDestRdAtomic = 1 << 17
	maskDestQPN         = 1 << 20
)
