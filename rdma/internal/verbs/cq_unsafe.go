package verbs

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/ccall"
)

// CQ is a completion queue with its own channel, for one goroutine at a time.
//
// Its calls go directly to the provider, through package ccall.
type CQ struct {
	// Descriptor is readable after the completion that follows Arm.
	Descriptor int

	device          *Device
	ops             *cContext
	channel, object uintptr
	stack           ccall.Stack
	// getEvent and ackEvents are looked up once.
	getEvent, ackEvents uintptr
	// unusedResults receives the output parameters that are ignored.
	unusedResults [2]uintptr
}

// NewCQ returns a queue with capacity for size completions.
func (d *Device) NewCQ(size int) (*CQ, error) {
	q := &CQ{
		device: d, ops: ccall.PointerTo[cContext](d.context),
		getEvent: d.library["ibv_get_cq_event"], ackEvents: d.library["ibv_ack_cq_events"],
	}
	if err := q.open(size); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *CQ) open(size int) (err error) {
	d := q.device
	if q.stack, err = ccall.NewStack(); err != nil {
		return err
	}
	if q.channel, err = d.library.callForObject("ibv_create_comp_channel", d.context); err != nil {
		return err
	}
	q.Descriptor = int(ccall.PointerTo[cChannel](q.channel).fd)
	if err = unix.SetNonblock(q.Descriptor, true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	q.object, err = d.library.callForObject("ibv_create_cq", d.context, uintptr(size), 0, q.channel, 0)
	return annotateMemlockError(err, maxQueuePinnedBytes)
}

// Close frees the queue, after its queue pairs.
func (q *CQ) Close() (err error) {
	if q.object != 0 {
		err = q.device.library.callForStatus("ibv_destroy_cq", q.object)
	}
	if q.channel != 0 {
		err = errors.Join(err, q.device.library.callForStatus("ibv_destroy_comp_channel", q.channel))
	}
	return errors.Join(err, q.stack.Close())
}

// Poll fills completions, which must be on the heap, and returns the count. It is negative if the queue has failed.
func (q *CQ) Poll(completions []Completion) int {
	return int(q.stack.Call(q.ops.pollCQ, q.object, uintptr(len(completions)), uintptr(unsafe.Pointer(&completions[0]))))
}

// PostSend posts a chain of work requests, which must be on the heap, to a queue pair of this CQ.
func (q *CQ) PostSend(p *QP, first *SendWR) error {
	status := q.stack.Call(q.ops.postSend, p.object, uintptr(unsafe.Pointer(first)), uintptr(unsafe.Pointer(&q.unusedResults)))
	return statusToError("ibv_post_send", status)
}

// PostShared posts a chain of requests, which must be on the heap, to an SRQ of this CQ's device.
func (q *CQ) PostShared(r *SRQ, first *RecvWR) error {
	status := q.stack.Call(q.ops.postShared, r.object, uintptr(unsafe.Pointer(first)), uintptr(unsafe.Pointer(&q.unusedResults)))
	return statusToError("ibv_post_srq_recv", status)
}

// PostReceives posts a chain of requests, which must be on the heap, to a queue pair of this CQ that has no SRQ.
func (q *CQ) PostReceives(p *QP, first *RecvWR) error {
	status := q.stack.Call(q.ops.postReceive, p.object, uintptr(unsafe.Pointer(first)), uintptr(unsafe.Pointer(&q.unusedResults)))
	return statusToError("ibv_post_recv", status)
}

// Arm requests one event, at the next completion. Those that are in the queue already cause none.
func (q *CQ) Arm() error {
	return statusToError("ibv_req_notify_cq", q.stack.Call(q.ops.notifyCQ, q.object, 0, 0))
}

// ConsumeEvent reports whether the descriptor had an event, and consumes it.
func (q *CQ) ConsumeEvent() bool {
	status := q.stack.Call(q.getEvent, q.channel,
		uintptr(unsafe.Pointer(&q.unusedResults[0])), uintptr(unsafe.Pointer(&q.unusedResults[1])))
	if status != 0 {
		return false
	}
	q.stack.Call(q.ackEvents, q.object, 1, 0)
	return true
}
