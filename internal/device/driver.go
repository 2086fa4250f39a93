// Package device manages memory that the CPU cannot access, such as a GPU's: allocation lifetimes, staging through
// pinned host memory, IPC between processes of one host, and reductions. A [Driver] supplies the vendor's API.
package device

import (
	"os"

	"github.com/weft/weft/internal/arith"
)

// Opener opens the host's device with the given index.
type Opener func(index int) (Driver, error)

// Driver is an open device. It is safe for concurrent use. Every method except NewQueue may take milliseconds.
type Driver interface {
	// Allocate returns size zeroed bytes.
	Allocate(size int) (Allocation, error)
	// Wrap returns memory that another library owns. It fails unless the whole range is on this device.
	Wrap(address uint64, size int) (Allocation, error)
	// Import opens an allocation that any process of the host exports. It calls receive before it calls the driver.
	Import(receive Receiver) (Allocation, error)
	// ExportDMABuf returns a dma-buf of a range that is aligned to the host's pages.
	ExportDMABuf(address uint64, size int) (*os.File, error)
	// RunInContext calls work with the device's context current on its thread.
	RunInContext(work func() error) error
	// AllocatePinned returns page-locked host memory, which a Queue copies asynchronously. Close frees it.
	AllocatePinned(size int) ([]byte, error)
	NewQueue() (Queue, error)
	// RecordEvent records an event in a stream of the user. WaitForEvent, which must follow once, blocks until it completes.
	RecordEvent(stream uintptr) (event uintptr, err error)
	WaitForEvent(event uintptr) error
	// BlockStream has later work in a stream of the user wait for UnblockStream, which must follow once, and does not wait.
	BlockStream(stream uintptr) (semaphore int, err error)
	UnblockStream(semaphore int)
	// GetGate returns the gate of the process.
	GetGate() *Gate
	// LoadCopyKernel precedes Queue.CopyBlocks.
	LoadCopyKernel() error
	// CanReduce reports whether a Queue can reduce by f.
	CanReduce(f arith.Function) bool
	// LoadKernel precedes Queue.Reduce by such a function. IsKernelLoaded reports at once whether it has succeeded.
	LoadKernel(f arith.Function) error
	IsKernelLoaded(f arith.Function) bool
	// Close frees the queues. All allocations must have been freed, and all queues must be idle.
	Close() error
}

// Allocation is a range of a device's addresses.
type Allocation struct {
	Address uint64
	Size    int
	// DeviceIndex is that of the device in whose context Address is valid.
	DeviceIndex int
	// Export sends what Driver.Import receives. It is nil if the memory cannot be imported, and ExportErr may then say why.
	Export    func(send Sender) error
	ExportErr error
	// IsCopyOnly is set on imported memory that Queue.CopyPeer can access, but kernels cannot.
	IsCopyOnly bool
	// Check, if not nil, fails once the owner of the memory has freed it. It is never called concurrently.
	Check func() error
	// Free may be nil. Importers must free their allocations before the owner does.
	Free func() error
}

// Sender sends a message of 2 to MaxMessageSize bytes, with a file descriptor that the caller keeps, or NoDescriptor.
type Sender func(message []byte, fd int) error

// Receiver returns the next message of an export. It and its descriptor are valid until the next call.
type Receiver func() (message []byte, fd int, err error)

// Limits and values of the messages of an export.
const (
	MaxMessageSize = 256
	NoDescriptor   = -1
)

// Framework is what a Driver implements for weft check, which must make the memory and streams that another library would.
type Framework interface {
	// AllocateMapped maps several physical allocations at adjacent addresses.
	AllocateMapped(size int) (Allocation, error)
	// AllocatePooled allocates from a new stream-ordered pool.
	AllocatePooled(size int) (Allocation, error)
	// NewUserQueue returns a queue of the default priority, and its stream.
	NewUserQueue() (q Queue, stream uintptr, err error)
}

// Queue submits asynchronous work, which the device runs in order. It is not safe for concurrent use. Sizes are
// positive. Host memory must not be accessed until Wait, which must be called even after an error.
type Queue interface {
	Upload(to uint64, src []byte) error
	Download(dst []byte, from uint64) error
	// Copy copies between ranges that do not overlap, and have the queue's DeviceIndex.
	Copy(to, from uint64, size int) error
	// CopyPeer is Copy between ranges that have any DeviceIndex.
	CopyPeer(to, from uint64, size, toIndex, fromIndex int) error
	// CopyBlocks copies count blocks, which a table on the device lists (see BlockEntrySize), in no fixed order.
	CopyBlocks(table uint64, count int) error
	// Reduce is arith.Reduce on aligned operands.
	Reduce(f arith.Function, dst, left, right uint64, size int) error
	Wait() error
}
