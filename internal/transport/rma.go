package transport

import (
	"errors"

	"github.com/weft/weft/internal/memory"
)

// RMA is implemented by a Link whose NICs transfer data between local memory and the peer's registered memory, without the
// peer's CPU. Such a link has Capabilities.MayBeOvertaken. Operations take effect and complete in any order, and are not
// ordered with frames. When some have completed, Next returns a frame of kind wire.RMACompletion.
//
// One of these methods is called at a time. It may run concurrently with any method of the Link except Close.
type RMA interface {
	// RMAFeatures returns the optional fields of RMAOp that the link supports. It is constant.
	RMAFeatures() RMAFeatures
	// StartRMA starts an operation of at least one byte, or returns why the link cannot do it at present. The caller logs
	// each new cause except ErrDisconnected and errors.ErrUnsupported, so a link returns the same error for as long as its cause lasts.
	StartRMA(RMAOp) error
	// PollRMA returns the Context of an operation that has completed, or 0. It returns each started operation once. If err is
	// nil, a put's data is in the peer's memory, and so visible to its CPUs and all its NICs. A failed operation may have transferred
	// part of its data, transfers no more, and may have failed because of another. The caller repeats it, unless err is ErrIndeterminate.
	PollRMA() (context uint64, err error)
	// CancelRMA cancels an operation that PollRMA has not returned yet, and returns once its local bytes will not be accessed
	// again. It is the only method that may block, briefly. PollRMA still reports the operation, and a put may take effect
	// until then. Close cancels all operations.
	CancelRMA(context uint64)
}

var (
	// ErrNotReady is the error of StartRMA while the link sets up a feature on first use. It is not logged.
	ErrNotReady = errors.New("the link is setting up a queue for the operation")
	// ErrNoRemoteKey is the error of StartRMA if the peer has not registered the memory with the NIC that the link reaches.
	ErrNoRemoteKey = errors.New("the peer has not registered the memory with the NIC of this path")
	// ErrNoLocalKey is the error of StartRMA if the NIC of the link cannot access local device memory.
	ErrNoLocalKey = errors.New("the NIC of this path cannot access the device memory")
	// ErrIndeterminate is wrapped by the error of a put whose Signal may have been written, so that it must not be repeated.
	ErrIndeterminate = errors.New("the signal of a put may or may not have been written")
)

// RMAFeatures says which optional fields of an RMAOp may be set.
type RMAFeatures struct {
	Blocks, Signal, LocalOnDevice bool
	// DeviceBlocks allows Blocks if the memory at either end is on a device, even if a list is too slow for host memory.
	DeviceBlocks bool
	// NeedsBounceBuffer says that CancelRMA and Close do not end the NIC's access to local device memory.
	// That has ended once memory.Registration.IsInUse returns false, so it must not be the user's memory.
	NeedsBounceBuffer bool
}

// RMAOp is a put or a get. The link may keep its slices until PollRMA has returned it, and changes none but Local.
type RMAOp struct {
	// Context identifies the operation. It is positive, and higher than that of any earlier operation on the link.
	Context uint64
	// Local is in use until the operation completes. It is on the heap or in mapped memory.
	Local []byte
	// Registered is the address of Local. If it has no region for its NIC, the link copies through a buffer of its own.
	// The registration may be closed during the operation, which may then fail.
	Registered RMAAddress
	Remote     RMAAddress
	Put        bool
	// IsLocalOnDevice says that Local only stands for device memory, and faults if it is accessed. The link then fails with
	// ErrNoLocalKey where it would copy through a buffer.
	IsLocalOnDevice bool
	// Blocks, unless it is empty, lists the only ranges to transfer.
	Blocks []Block
	// Signal, if it has regions, is an aligned 64-bit word of the peer. IsSignalRelaxed says that it has memory.RelaxedOrdering.
	// The link writes SignalValue there at most once, after the data of the put is visible, and not if that fails.
	Signal          RMAAddress
	SignalValue     uint64
	IsSignalRelaxed bool
}

// Block is a range of at least one byte. Its offsets are from RMAOp.Local and RMAOp.Remote.
type Block struct{ LocalOffset, RemoteOffset, Size int }

// Slice returns the part of an operation without Blocks and Signal that transfers Local[start:end].
func (op RMAOp) Slice(start, end int) RMAOp {
	op.Local = op.Local[start:end]
	op.Registered.Offset += uint64(start)
	op.Remote.Offset += uint64(start)
	return op
}

// FlattenBlock returns an equivalent operation without Blocks if op has exactly one, and otherwise op.
func (op RMAOp) FlattenBlock() RMAOp {
	if len(op.Blocks) == 1 {
		b := op.Blocks[0]
		op.Local, op.Blocks = op.Local[b.LocalOffset:][:b.Size], nil
		op.Registered.Offset += uint64(b.LocalOffset)
		op.Remote.Offset += uint64(b.RemoteOffset)
	}
	return op
}

// RMAAddress is an offset in registered memory, with each NIC's keys for that memory. The zero value means unregistered.
type RMAAddress struct {
	Regions []memory.Region
	Offset  uint64
}

// Find returns the keys of one NIC, with Offset added to the address. ok is false if that NIC has none.
func (a RMAAddress) Find(nic memory.NIC) (region memory.Region, ok bool) {
	for _, region := range a.Regions {
		if region.NIC == nic {
			region.Address += a.Offset
			return region, true
		}
	}
	return memory.Region{}, false
}
