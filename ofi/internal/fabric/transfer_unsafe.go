package fabric

import (
	"unsafe"

	"github.com/weft/weft/internal/ccall"
	"github.com/weft/weft/internal/raw"
)

// anyAddress is FI_ADDR_UNSPEC.
const anyAddress = ^uintptr(0)

// Request is the state of one operation that belongs to the provider until the completion: the context of FI_CONTEXT2, and the
// vectors of FI_ASYNC_IOV. It must be on the heap, and stay reachable until then.
type Request struct {
	_          cContext
	message    cRMAMessage
	local      cIOVec
	descriptor uintptr
	remote     cRemoteRange
}

// dataPath holds what the calls of the data path need, in the heap so that C may write to it.
type dataPath struct {
	stack       ccall.Stack
	messageOps  cMessageOps
	rmaOps      cRMAOps
	cqOps       cCQOps
	completions [32]Completion
	// Later versions of the error entry are longer.
	errorEntry [2]cErrorEntry
}

func (e *Endpoint) initDataPath() (err error) {
	c := ccall.PointerTo[cEndpoint](e.endpoint)
	e.messageOps, e.rmaOps, e.cqOps = *c.message, *c.rma, *ccall.PointerTo[cCQ](e.cq).ops
	e.stack, err = ccall.NewStack()
	return err
}

// Receive posts bytes, which lie in region, for a message from any peer.
func (e *Endpoint) Receive(r *Request, bytes []byte, region *Region) Status {
	return Status(e.stack.Call6(e.messageOps.receive,
		e.endpoint, raw.Address(bytes), uintptr(len(bytes)), region.descriptor, anyAddress, uintptr(unsafe.Pointer(r))))
}

// Send sends bytes, which lie in region.
func (e *Endpoint) Send(r *Request, bytes []byte, region *Region, peer Address) Status {
	return Status(e.stack.Call6(e.messageOps.send,
		e.endpoint, raw.Address(bytes), uintptr(len(bytes)), region.descriptor, uintptr(peer), uintptr(unsafe.Pointer(r))))
}

// Inject sends at most InjectSize bytes, which are not on a goroutine's stack. They are free at once, and there is no completion.
func (e *Endpoint) Inject(bytes []byte, peer Address) Status {
	return Status(e.stack.Call6(e.messageOps.inject, e.endpoint, raw.Address(bytes), uintptr(len(bytes)), uintptr(peer), 0, 0))
}

// SetLocal sets the buffer of the Read or Write of r to bytes, which lie in region.
// That may be Unregistered unless NeedsLocalRegions is set.
func (r *Request) SetLocal(bytes []byte, region *Region) {
	r.local, r.descriptor = cIOVec{raw.Address(bytes), len(bytes)}, region.descriptor
}

// SetLocalRange is SetLocal for size bytes at an offset in region, which may be on a device.
func (r *Request) SetLocalRange(region *Region, offset uint64, size int) {
	r.local, r.descriptor = cIOVec{region.address + uintptr(offset), size}, region.descriptor
}

// SetRemote sets the target of the Read or Write of r.
func (r *Request) SetRemote(address, key uint64) { r.remote.address, r.remote.key = address, key }

// Read reads from the peer into the buffer of r.
func (e *Endpoint) Read(r *Request, peer Address) Status {
	return Status(e.stack.Call(e.rmaOps.read, e.endpoint, r.prepareRMA(peer), flagCompletion))
}

// Write writes the buffer of r to the peer. It completes once that is in the peer's memory.
func (e *Endpoint) Write(r *Request, peer Address) Status {
	return Status(e.stack.Call(e.rmaOps.write, e.endpoint, r.prepareRMA(peer), flagCompletion|flagDeliveryComplete))
}

func (r *Request) prepareRMA(peer Address) (message uintptr) {
	r.remote.length = r.local.length
	r.message = cRMAMessage{
		local: &r.local, descriptor: &r.descriptor, localCount: 1,
		peer: peer, remote: &r.remote, remoteCount: 1, request: uintptr(unsafe.Pointer(r)),
	}
	return uintptr(unsafe.Pointer(&r.message))
}

// Poll makes progress. It returns either some successful completions, which are valid until the next call, or one operation
// that has failed, with a negative status. failedRequest is 0 for an Inject, and for a failure of the queue itself.
func (e *Endpoint) Poll() (completions []Completion, failedRequest uintptr, status Status) {
	status = Status(e.stack.Call(e.cqOps.read, e.cq, uintptr(unsafe.Pointer(&e.completions)), uintptr(len(e.completions))))
	switch {
	case status >= OK:
		return e.completions[:status], 0, OK
	case status == TryAgain:
		return nil, 0, OK
	case status != statusErrorAvailable:
		return nil, 0, status
	}
	clear(e.errorEntry[:])
	entry := &e.errorEntry[0]
	if e.stack.Call(e.cqOps.readError, e.cq, uintptr(unsafe.Pointer(entry)), 0) != 1 {
		return nil, 0, OK
	}
	// Providers disagree on the sign.
	return nil, entry.request, Status(min(entry.code, -entry.code, -1))
}

// TryWait reports whether the caller may sleep on Descriptor, or must call Poll first.
func (e *Endpoint) TryWait() bool {
	tryWait := ccall.PointerTo[cFabric](e.fabric).ops.tryWait
	return Status(e.stack.Call(tryWait, e.fabric, uintptr(unsafe.Pointer(&e.cq)), 1)) != TryAgain
}
