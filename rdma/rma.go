package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// The indexes of verbsLink.rma.
const (
	dataQueue = iota
	signalQueue
	queueCount
)

const (
	// If the fragments of a canceled operation have not completed after cancelTimeout, the queue pair is replaced.
	cancelTimeout = 250 * time.Millisecond
	// setupRetryInterval is how long after a failed attempt to create a queue pair the next may start.
	setupRetryInterval = time.Second
)

// RMAFeatures implements transport.RMA.
func (*verbsLink) RMAFeatures() transport.RMAFeatures {
	return transport.RMAFeatures{Blocks: true, Signal: true, LocalOnDevice: true}
}

// StartRMA implements transport.RMA.
func (l *verbsLink) StartRMA(request transport.RMAOp) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	q := &l.rma[dataQueue]
	if request.Signal.Regions != nil {
		q = &l.rma[signalQueue]
	}
	switch {
	case l.err != nil:
		return transport.ErrDisconnected
	case l.outage.cause != nil:
		return l.outage.cause
	case q.err != nil:
		q.requestQP()
		return q.err
	}
	l.startWatchdog()
	return q.startOp(request)
}

func (l *verbsLink) hasUnreportedRMA() bool {
	return l.rma[dataQueue].hasUnreported() || l.rma[signalQueue].hasUnreported()
}

// PollRMA implements transport.RMA.
func (l *verbsLink) PollRMA() (context uint64, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.rma {
		if q := &l.rma[i]; q.hasUnreported() {
			q.reported++
			op := q.getOp(q.reported)
			op.bytes, op.blocks = nil, nil
			return op.context, op.err
		}
	}
	return 0, nil
}

// CancelRMA implements transport.RMA.
func (l *verbsLink) CancelRMA(context uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.rma {
		l.rma[i].cancelOp(context)
	}
}

func (q *rmaQueue) cancelOp(context uint64) {
	unfinished := q.ops[q.finished-q.removed:]
	i, found := slices.BinarySearchFunc(unfinished, context, func(op rmaOperation, context uint64) int {
		return cmp.Compare(op.context, context)
	})
	if !found {
		return
	}
	op := &unfinished[i]
	op.bytes, op.blocks, op.block, op.needsSignal = nil, nil, transport.Block{}, false
	if op.isStaged {
		return // the NIC accesses only the staging ring
	}
	last := op.lastFragment
	if !q.link.pollUntil(time.Now().Add(cancelTimeout), func() bool { return q.completed >= last }) {
		q.fail(errors.New("a canceled RMA operation did not complete within "+cancelTimeout.String()), false)
	}
}

// abortAll fails every operation, and returns once the NIC no longer accesses their memory.
// isRejection says that no fragment in flight has written a signal.
func (q *rmaQueue) abortAll(cause error, isRejection bool) error {
	err := q.link.closeQP(q.initiatorQP)
	for ; !q.isIdle(); q.finished++ {
		op := q.getOp(q.finished + 1)
		op.err = cause
		if op.signalFragment != 0 && (!isRejection || op.signalFragment <= q.completed) {
			op.err = fmt.Errorf("%w: %w", transport.ErrIndeterminate, cause)
		}
	}
	clear(q.fragments[:])
	q.issued = q.finished
	q.completed, q.flushed, q.bytesInFlight = q.posted, q.posted, 0
	q.flushCount, q.needsFlush = 0, false
	q.ring.tail = q.ring.head
	return err
}

// An error moves both ends of a queue pair to the error state. The initiator then sends a new one in requestQP, or releaseQP if it
// cannot create any. The target closes its old one, and replies with a new one in acceptQP, or with declineQP.
// Until then, the initiator starts no RMA on the queue.

func (q *rmaQueue) fail(cause error, isRejection bool) {
	q.err = cause
	if err := q.abortAll(cause, isRejection); err != nil {
		q.link.failPath(err)
	}
	q.requestQP()
}

func (q *rmaQueue) requestQP() {
	l := q.link
	if l.control == nil || q.awaitsReply || time.Now().Before(q.nextSetup) {
		return
	}
	// A failed link gets no reply, and so reports no failure. Its owner restarts the operations once the peer has closed the link.
	q.awaitsReply = true
	if l.err != nil {
		return
	}
	err := q.allocate()
	if err == nil {
		err = l.replaceQP(q.initiatorQP)
	}
	q.hasNewQP = err == nil
	if err != nil {
		q.failSetup(err)
		q.sendControlFrame(releaseQP, verbs.QPInfo{})
		return
	}
	q.sendControlFrame(requestQP, l.qps[q.initiatorQP].Info)
}

// replyToPeer handles requestQP, or releaseQP if isRequest is not set.
func (q *rmaQueue) replyToPeer(peer verbs.QPInfo, isRequest bool) {
	l := q.link
	if err := l.closeQP(q.targetQP); err != nil {
		l.failPath(err) // a reply would say that the old queue pair writes no more
		return
	}
	if isRequest && l.replaceQP(q.targetQP) == nil && l.connectQP(q.targetQP, peer) == nil {
		q.sendControlFrame(acceptQP, l.qps[q.targetQP].Info)
	} else {
		q.sendControlFrame(declineQP, verbs.QPInfo{})
	}
}

func (q *rmaQueue) finishSetup(peer verbs.QPInfo, isAccepted bool) {
	q.awaitsReply = false
	if !q.hasNewQP {
		return
	}
	q.hasNewQP = false
	if !isAccepted {
		q.failSetup(errors.New("the peer could not create or connect its end"))
	} else if err := q.link.connectQP(q.initiatorQP, peer); err != nil {
		q.failSetup(err)
	} else {
		q.err = nil
	}
}

func (q *rmaQueue) failSetup(cause error) {
	q.nextSetup = time.Now().Add(setupRetryInterval)
	// The engine logs each new error value.
	if err := fmt.Errorf("device %s cannot set up a queue pair for RMA: %w", q.link.port.name, cause); err.Error() != q.err.Error() {
		q.err = err
	}
}

func (q *rmaQueue) sendControlFrame(kind wire.Kind, qp verbs.QPInfo) {
	q.link.sendControlFrame(wire.Header{Meta: wire.Meta(kind, 0, uint16(q.index))}, qp)
}
