package ofi

import (
	"errors"
	"time"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

const (
	// rmaWindowSize bounds a link's fragments in flight, in the units of windowSize.
	rmaWindowSize     = 32
	maxFreeOperations = 256
	// With fragments of longFragmentSize, a put of 1 MiB on the provider tcp is 1.3 times faster than with those of maxChunkSize.
	longFragmentSize = 512 << 10
	// progressRequestInterval keeps the target's engine polling: it is shorter than the longest poll window of package backoff.
	progressRequestInterval = 250 * time.Microsecond
)

var (
	errNotLeased   = errors.New("the peer has closed the segment")
	errOutOfBounds = errors.New("the range is outside the peer's segment")
)

// rmaQueue splits puts and gets into fragments, each of which is one write or read of a buffer.
type rmaQueue struct {
	// An operation is waiting until its last fragment has been posted, then draining, and then finished until PollRMA returns it.
	waiting, draining, finished list.List[rmaOperation]
	free                        list.FreeList[rmaOperation]
	usedWindow                  int
	// completedCount counts the fragments that have ended.
	completedCount uint32
	// isPosting is set during postFragments, which a fragment that fails at once would enter again.
	isPosting           bool
	lastProgressRequest time.Time
}

type rmaOperation struct {
	node    list.Node[rmaOperation]
	context uint64
	// local is nil once the operation has been canceled or has failed.
	local []byte
	role  bufferRole
	lease *lease
	// registered is the segment that holds local, or nil.
	registered *segment
	// These are the offsets of local in the peer's segment, and in registered.
	offset, registeredOffset uint64
	// unposted is the rest of the current block, which has blockSize bytes. laterBlocks follow it.
	unposted    transport.Block
	blockSize   int
	laterBlocks []transport.Block
	// fragmentCount counts the fragments in flight, of which directCount are direct.
	fragmentCount, directCount  int
	isLocalOnDevice, isDraining bool
	err                         error
}

// RMAFeatures implements transport.RMA.
func (*fabricLink) RMAFeatures() transport.RMAFeatures {
	return transport.RMAFeatures{LocalOnDevice: true, DeviceBlocks: true, NeedsBounceBuffer: true}
}

// StartRMA implements transport.RMA.
func (l *fabricLink) StartRMA(request transport.RMAOp) error {
	remote, hasRemote := request.Remote.Find(memory.FirstFabricNIC)
	if err := l.checkDeviceRMA(request, remote.RemoteKey); err != nil {
		return err
	}
	// Nothing stops a write that is on a failed path. It could arrive after its repetition on another, and overwrite later data.
	if request.Put && l.isBonded {
		return errors.ErrUnsupported
	}
	if !hasRemote {
		return transport.ErrNoRemoteKey
	}
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	if l.err != nil {
		return transport.ErrDisconnected
	}
	var registered *segment
	local, hasLocal := request.Registered.Find(memory.FirstFabricNIC)
	if hasLocal && (request.IsLocalOnDevice || !request.Put) {
		registered = l.provider.segments[local.RemoteKey]
	}
	op := l.rma.free.Get()
	if op == nil {
		op = new(rmaOperation)
	}
	*op = rmaOperation{context: request.Context, local: request.Local, role: forGet, offset: remote.Address}
	op.registered, op.registeredOffset, op.isLocalOnDevice = registered, local.Address, request.IsLocalOnDevice
	op.node.Item, op.lease = op, l.getLease(remote.RemoteKey)
	if request.Put {
		op.role = forPut
	}
	if op.laterBlocks = request.Blocks; len(op.laterBlocks) == 0 {
		op.unposted.Size, op.blockSize = len(op.local), len(op.local)
	}
	op.advance(0)
	l.rma.waiting.PushBack(&op.node)
	l.postFragments()
	return nil
}

// postFragments posts as many fragments as the window and the leases allow.
func (l *fabricLink) postFragments() {
	q := &l.rma
	if q.isPosting {
		return
	}
	q.isPosting = true
	for !q.waiting.Empty() && q.usedWindow < rmaWindowSize && l.err == nil {
		op := q.waiting.Front().Item
		if op.lease.state == leaseRequested {
			break
		}
		if !op.isPosted() {
			op.fail(l.postFragment(op))
		}
		if op.isPosted() {
			q.waiting.RemoveFront()
			q.draining.PushBack(&op.node)
			op.isDraining = true
			l.finishIfDrained(op)
		}
	}
	q.isPosting = false
}

// isPosted reports whether op has no more fragments to post.
func (op *rmaOperation) isPosted() bool { return op.local == nil || op.unposted.Size == 0 }

// getNextBytes returns the local bytes of the next fragment, of at most maxSize.
func (op *rmaOperation) getNextBytes(maxSize int) []byte {
	return op.local[op.unposted.LocalOffset:][:min(op.unposted.Size, maxSize)]
}

// advance skips size bytes of the current block, and starts the next block if they were its last.
func (op *rmaOperation) advance(size int) {
	b := &op.unposted
	b.LocalOffset, b.RemoteOffset, b.Size = b.LocalOffset+size, b.RemoteOffset+size, b.Size-size
	if b.Size == 0 && len(op.laterBlocks) > 0 {
		*b, op.laterBlocks = op.laterBlocks[0], op.laterBlocks[1:]
		op.blockSize = b.Size
	}
}

// fail ends an operation early, unless err is nil.
func (op *rmaOperation) fail(err error) {
	if err != nil {
		op.local, op.err = nil, err
	}
}

// postFragment posts the next fragment of op. It never posts one that the provider would reject.
func (l *fabricLink) postFragment(op *rmaOperation) error {
	granted, d := op.lease, l.domain
	if granted.state != leaseGranted {
		return errNotLeased
	}
	if op.offset > granted.size || uint64(op.unposted.RemoteOffset+op.unposted.Size) > granted.size-op.offset {
		return errOutOfBounds
	}
	if op.isLocalOnDevice {
		return l.postDeviceFragment(op)
	}
	if l.tryDirectRead(op) {
		return nil
	}
	pool := d.selectFragmentPool(op.unposted.Size)
	b, err := pool.get(op.role)
	if err != nil {
		return err
	}
	bytes := op.getNextBytes(pool.size)
	b.bytes = b.bytes[:len(bytes)]
	if op.role == forPut {
		copy(b.bytes, bytes)
	}
	b.request.SetLocal(b.bytes, b.region)
	l.postBuffer(op, b)
	return nil
}

// postBuffer posts b, whose local memory has been set, as the next fragment of op.
func (l *fabricLink) postBuffer(op *rmaOperation, b *buffer) {
	op.setRemote(b)
	l.addFragment(op, b)
	l.post(b)
	l.requestProgress()
}

// selectFragmentPool returns the pool for the next fragment of an operation that has size bytes left.
func (d *domain) selectFragmentPool(size int) *bufferPool {
	switch {
	case size <= d.small.size:
		return &d.small
	case size < d.longFragments.size:
		return &d.fragments
	}
	return &d.longFragments
}

// setRemote makes the next bytes of op the target of b.
func (op *rmaOperation) setRemote(b *buffer) {
	b.request.SetRemote(op.lease.base+op.offset+uint64(op.unposted.RemoteOffset), op.lease.key)
}

// addFragment counts b as the next fragment of op. completeFragment must follow.
func (l *fabricLink) addFragment(op *rmaOperation, b *buffer) {
	b.op, b.offset = op, op.unposted.LocalOffset
	op.advance(len(b.bytes))
	op.fragmentCount++
	op.lease.fragmentCount++
	l.rma.usedWindow += b.cost
}

// requestProgress tells the peer's engine to keep polling, since RMA causes no completion there.
func (l *fabricLink) requestProgress() {
	if q := &l.rma; l.domain.endpoint.NeedsTargetProgress && time.Since(q.lastProgressRequest) > progressRequestInterval {
		q.lastProgressRequest = time.Now()
		l.trySendMessage(progressPacket, nil)
	}
}

func (l *fabricLink) completeFragment(b *buffer, status fabric.Status) {
	op := b.op
	if status != fabric.OK {
		op.fail(l.domain.endpoint.NewError("RMA on "+l.domain.String(), status))
	} else if b.role == forGet && op.local != nil {
		copy(op.local[b.offset:], b.bytes)
	}
	l.rma.usedWindow -= b.cost
	l.rma.completedCount++
	switch b.role {
	case forDirectRead:
		l.domain.releaseDirectRead(b)
	case forDevice:
		l.domain.releaseDeviceFragment(b)
	default:
		b.release()
	}
	b.op = nil
	op.fragmentCount--
	op.lease.fragmentCount--
	l.releaseIfRecalled(op.lease)
	l.finishIfDrained(op)
	l.postFragments()
	if l.rma.usedWindow > 0 && !l.isClosed() {
		// A long operation keeps both engines polling.
		l.requestProgress()
		l.receiver.hasProgressRequest = true
		l.provider.events.notify(l)
	}
}

func (l *fabricLink) finishIfDrained(op *rmaOperation) {
	if op.isDraining && op.fragmentCount == 0 {
		l.rma.draining.Remove(&op.node)
		l.rma.finished.PushBack(&op.node)
		l.provider.events.notify(l)
	}
}

// PollRMA implements transport.RMA.
func (l *fabricLink) PollRMA() (context uint64, err error) {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	q := &l.rma
	if q.finished.Empty() {
		return 0, nil
	}
	op := q.finished.Front().Item
	q.finished.RemoveFront()
	op.local, op.registered, op.laterBlocks = nil, nil, nil
	q.free.Put(op, maxFreeOperations)
	return op.context, op.err
}

// CancelRMA implements transport.RMA.
func (l *fabricLink) CancelRMA(context uint64) {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	for op := range l.listUnfinished {
		if op.context == context {
			op.local = nil
			l.endDirectReads(&op.directCount)
			break
		}
	}
	l.postFragments()
}

// abandonRMA cancels every operation.
func (l *fabricLink) abandonRMA() {
	for op := range l.listUnfinished {
		op.local = nil
	}
	l.endDirectReads(&l.direct.inFlightCount)
}

func (l *fabricLink) listUnfinished(yield func(*rmaOperation) bool) {
	for _, operations := range []*list.List[rmaOperation]{&l.rma.draining, &l.rma.waiting} {
		for op := range operations.All {
			if !yield(op) {
				return
			}
		}
	}
}
