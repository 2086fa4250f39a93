package rdma

import (
	"encoding/binary"
	"time"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/rdma/internal/verbs"
)

// The completion of a write means that the target's NIC has it, not that it is in memory: another NIC or a CPU could still read
// the old bytes. A PCIe read does not pass earlier writes, even those with relaxed ordering. So a put finishes only when a later
// read on its queue pair has completed. Unless a get follows, that is a flushing read, which is posted right behind the write.
//
// On soft-RoCE a get needs one too. If a read's response is out of sequence, as after an outage, that device fails the queue pair
// but completes the read with success, and only the failure of the next request shows that.

const (
	rmaDepth = 64
	// Unregistered memory is staged through the ring in fragments. Registered memory is transferred in place.
	stagedFragmentSize, registeredFragmentSize = 64 << 10, 512 << 10
	// maxBytesInFlight bounds the bytes that are posted to the NIC, and so what a cancellation waits for.
	maxBytesInFlight = 2 << 20
	// With maxFlushes flushing reads in flight, further puts share the next.
	maxFlushes = 4
	wordSize   = 8
)

// rmaQueue splits puts and gets into fragments, each of which is one RDMA write or read. They complete in order.
type rmaQueue struct {
	link *verbsLink
	// index is its index in link.rma. The others are in link.qps.
	index, initiatorQP, targetQP int
	// ops[i] has the sequence number removed+1+i. Operations up to reported have been returned by
	// PollRMA; up to finished, they have completed; and up to issued, all their fragments are posted.
	ops                                 []rmaOperation
	removed, reported, finished, issued uint64
	// The fragments from completed to posted are in flight, and total bytesInFlight. Those up to flushed are in the peer's memory.
	fragments                  [rmaDepth]fragment
	posted, completed, flushed uint64
	bytesInFlight, flushCount  int
	// The watchdog has seen completed at completedAtCheck for stalledTime.
	completedAtCheck uint64
	stalledTime      time.Duration
	// needsFlush is set while no flushing fragment follows the latest operation that has been issued.
	needsFlush bool
	// buffer holds ring, and then a word that receives the flushing reads.
	buffer *verbs.Buffer
	ring   ring

	// err is set while initiatorQP is unusable.
	err error
	// awaitsReply is set until the peer has closed its old queue pair, and hasNewQP if initiatorQP then needs to be connected.
	awaitsReply, hasNewQP bool
	nextSetup             time.Time
}

type rmaOperation struct {
	context uint64
	// bytes is the local memory, or nil once the operation is canceled. block and then blocks remain to post.
	bytes  []byte
	block  transport.Block
	blocks []transport.Block
	// Their addresses are those of bytes[0], of its counterpart, and of the signal.
	local, remote, signal        memory.Region
	signalValue                  uint64
	isPut, isStaged, needsSignal bool
	// A signal with relaxed ordering could pass its data. It needs a fence, and before that a flushing read.
	needsFence, needsDataFlush bool
	// These are the values of posted after the operation's latest fragment, and after its signal.
	lastFragment, signalFragment uint64
	err                          error
}

type fragment struct {
	work     verbs.SendWR
	sge      verbs.SGE
	sequence uint64
	// A staged get is copied from staged to dst. end is the ring's tail after the fragment.
	dst, staged []byte
	end         uint64
	// isFlush is set if it only flushes, and flushes if its completion shows that all up to it has taken effect.
	isFlush, flushes bool
}

func (q *rmaQueue) init(l *verbsLink, index int) {
	q.link, q.index, q.err = l, index, transport.ErrNotReady
	q.initiatorQP, q.targetQP = initiatorQP, targetQP
	if index == signalQueue {
		q.initiatorQP, q.targetQP = signalInitiatorQP, signalTargetQP
	}
}

func (q *rmaQueue) allocate() (err error) {
	const size = ringSize + stagedFragmentSize
	if q.buffer != nil {
		return nil
	}
	if q.buffer, err = q.link.port.device.NewBuffer(size+wordSize, verbs.LocalWrite|verbs.RelaxedOrdering); err == nil {
		q.ring.bytes = q.buffer.Bytes[:size:size]
	}
	return err
}

func (q *rmaQueue) getOp(sequence uint64) *rmaOperation { return &q.ops[sequence-q.removed-1] }
func (q *rmaQueue) lastSequence() uint64                { return q.removed + uint64(len(q.ops)) }
func (q *rmaQueue) hasBacklog() bool                    { return q.issued < q.lastSequence() }
func (q *rmaQueue) isIdle() bool                        { return q.finished == q.lastSequence() }

// hasUnreported withholds a failure until the peer has closed its end of the queue pair. The caller then
// repeats the operation, and a write that was still on its way could otherwise overwrite what follows that.
func (q *rmaQueue) hasUnreported() bool {
	return q.reported < q.finished && (!q.awaitsReply || q.getOp(q.reported+1).err == nil)
}

func (q *rmaQueue) startOp(request transport.RMAOp) error {
	d := q.link.port.device
	remote, hasRemote := request.Remote.Find(q.link.peerNIC)
	signal, hasSignal := request.Signal.Find(q.link.peerNIC)
	if !hasRemote || !hasSignal && request.Signal.Regions != nil {
		return transport.ErrNoRemoteKey
	}
	local, isRegistered := request.Registered.Find(d.nic)
	if request.IsLocalOnDevice && (!isRegistered || d.ignoresLocalIOVA) {
		return transport.ErrNoLocalKey
	}
	if d.ignoresLocalIOVA {
		local.Address = verbs.AddressOf(request.Local)
	}
	q.removeReported()
	q.ops = append(q.ops, rmaOperation{
		context: request.Context, bytes: request.Local, blocks: request.Blocks, local: local, remote: remote, signal: signal,
		signalValue: request.SignalValue, isPut: request.Put, isStaged: !isRegistered, needsSignal: hasSignal,
		needsFence: request.IsSignalRelaxed, needsDataFlush: request.IsSignalRelaxed,
	})
	if len(request.Blocks) == 0 {
		q.ops[len(q.ops)-1].block.Size = len(request.Local)
	}
	q.postFragments()
	return nil
}

func (q *rmaQueue) removeReported() {
	if done := int(q.reported - q.removed); 2*done >= len(q.ops) {
		remaining := copy(q.ops, q.ops[done:])
		clear(q.ops[remaining:])
		q.ops = q.ops[:remaining]
		q.removed = q.reported
	}
}

// postFragments posts as many fragments as fit, in chains of about stagedFragmentSize bytes for each call.
func (q *rmaQueue) postFragments() {
	for {
		first := q.posted
		q.prepareChain()
		if q.posted == first {
			break
		}
		q.fragments[(q.posted-1)%rmaDepth].work.Next = nil
		if err := q.link.cq.PostSend(q.link.qps[q.initiatorQP], &q.fragments[first%rmaDepth].work); err != nil {
			q.fail(err, false)
		}
	}
	q.finishOps()
}

func (q *rmaQueue) prepareChain() {
	for before := q.bytesInFlight; q.hasBacklog() && q.bytesInFlight-before < stagedFragmentSize; {
		if !q.prepareStep(q.getOp(q.issued + 1)) {
			break
		}
	}
	if q.needsFlush && q.flushCount < maxFlushes && q.posted-q.completed < rmaDepth {
		q.prepareFlush()
	}
}

// prepareStep prepares the next fragment of op, and reports false if there is no capacity.
func (q *rmaQueue) prepareStep(op *rmaOperation) bool {
	if op.block.Size == 0 && len(op.blocks) > 0 {
		op.block, op.blocks = op.blocks[0], op.blocks[1:]
	}
	switch {
	case op.block.Size > 0:
		if !q.prepareData(op) {
			return false
		}
	case op.needsSignal && op.needsDataFlush:
		if !q.hasCapacity(wordSize, false) {
			return false
		}
		q.prepareFlush()
		op.needsDataFlush = false
	case op.needsSignal:
		if !q.prepareSignal(op) {
			return false
		}
	}
	if op.block.Size == 0 && len(op.blocks) == 0 && !op.needsSignal {
		q.issued++
		q.needsFlush = q.posted > q.flushed && !q.fragments[(q.posted-1)%rmaDepth].flushes
	}
	return true
}

// hasCapacity leaves a work request for a flushing read.
func (q *rmaQueue) hasCapacity(size int, isStaged bool) bool {
	return q.posted-q.completed < rmaDepth-1 && q.bytesInFlight+size <= maxBytesInFlight && (!isStaged || q.ring.fits(size))
}

func (q *rmaQueue) prepareData(op *rmaOperation) bool {
	b := &op.block
	size := min(b.Size, registeredFragmentSize)
	if op.isStaged {
		size = min(size, stagedFragmentSize)
	}
	if !q.hasCapacity(size, op.isStaged) {
		return false
	}
	f := q.addFragment(op.isPut, op.remote, b.RemoteOffset, size)
	if op.isStaged {
		q.stageFragment(f, op.bytes[b.LocalOffset:][:size])
	} else {
		f.sge.Address, f.sge.Key = op.local.Address+uint64(b.LocalOffset), uint32(op.local.LocalKey)
	}
	if !op.isPut && !q.link.port.device.isSoftRoCE {
		f.flushes, q.needsFlush = true, false
	}
	*b = transport.Block{LocalOffset: b.LocalOffset + size, RemoteOffset: b.RemoteOffset + size, Size: b.Size - size}
	op.lastFragment = q.posted
	return true
}

// prepareSignal relies on a fence or on the strict ordering of the word's region, by which its write does not pass the data.
// The flushing read is its own, so that the put has finished by the time that a later one is rejected.
func (q *rmaQueue) prepareSignal(op *rmaOperation) bool {
	if !q.hasCapacity(wordSize, true) {
		return false
	}
	f := q.addFragment(true, op.signal, 0, wordSize)
	binary.NativeEndian.PutUint64(q.allocateStaging(f), op.signalValue)
	if op.needsFence {
		f.work.Flags |= verbs.Fence
	}
	op.needsSignal, op.lastFragment, op.signalFragment = false, q.posted, q.posted
	q.prepareFlush()
	return true
}

// prepareFlush reads the peer's probe buffer, since the key of a put need not allow reading.
func (q *rmaQueue) prepareFlush() {
	f := q.addFragment(false, q.link.peerProbeBuffer, 0, wordSize)
	f.sge.Address, f.sge.Key, f.isFlush = verbs.AddressOf(q.buffer.Bytes[len(q.ring.bytes):]), q.buffer.Local, true
	f.flushes, q.needsFlush = true, false
	q.flushCount++
}

// addFragment returns the next fragment, which lacks only its local address and key.
func (q *rmaQueue) addFragment(isWrite bool, remote memory.Region, offset, size int) *fragment {
	f := &q.fragments[q.posted%rmaDepth]
	q.posted++
	q.bytesInFlight += size
	f.sequence, f.end, f.sge.Length = q.issued+1, q.ring.head, uint32(size)
	f.isFlush, f.flushes = false, false
	w := &f.work
	w.ID = [...]uint64{dataQueue: dataFragmentID, signalQueue: signalFragmentID}[q.index] | q.posted
	w.Next = &q.fragments[q.posted%rmaDepth].work
	w.SGE, w.SGECount = &f.sge, 1
	w.Opcode, w.Flags = verbs.Write, verbs.Signaled
	w.RemoteAddress, w.RemoteKey = remote.Address+uint64(offset), uint32(remote.RemoteKey)
	if !isWrite {
		w.Opcode = verbs.Read
	}
	return f
}

func (q *rmaQueue) stageFragment(f *fragment, local []byte) {
	if staged := q.allocateStaging(f); f.work.Opcode == verbs.Write {
		copy(staged, local)
	} else {
		f.dst, f.staged = local, staged
	}
}

// allocateStaging gives f a range of the ring, and returns it.
func (q *rmaQueue) allocateStaging(f *fragment) []byte {
	staged := q.ring.freeSpace()[:f.sge.Length]
	f.end = q.ring.allocate(len(staged))
	f.sge.Address, f.sge.Key = verbs.AddressOf(staged), q.buffer.Local
	if f.work.Opcode == verbs.Write && len(staged) <= q.link.qps[q.initiatorQP].MaxInline {
		f.work.Flags |= verbs.Inline
	}
	return staged
}

func (q *rmaQueue) completeFragment(count uint64, status verbs.Status) {
	if count <= q.completed {
		return // it is from a queue pair that has been replaced
	}
	if status != verbs.Success {
		cause := q.link.port.device.newError(status)
		q.fail(cause, status.IsRejection())
		if !status.IsRejection() {
			q.link.interruptFrames(cause)
		}
		return
	}
	f := &q.fragments[q.completed%rmaDepth]
	if f.dst != nil && q.getOp(f.sequence).bytes != nil {
		copy(f.dst, f.staged)
	}
	q.completed, q.ring.tail, f.dst = count, f.end, nil
	q.bytesInFlight -= int(f.sge.Length)
	if f.isFlush {
		q.flushCount--
	}
	if f.flushes {
		q.flushed = count
		q.finishOps()
	}
}

// finishOps finishes the operations whose fragments have all taken effect.
func (q *rmaQueue) finishOps() {
	for q.finished < q.issued && q.getOp(q.finished+1).lastFragment <= q.flushed {
		q.finished++
	}
}
