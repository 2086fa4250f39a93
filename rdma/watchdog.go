package rdma

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// A NIC should complete or fail each request within its retry timeout. Soft-RoCE may do neither: it retransmits without limit, and
// can stop altogether after an outage. So a link fails a queue of RMA that has had no completion for twice that time.
//
// A send rightly waits for as long as the peer is stopped. So on soft-RoCE the sender only tells the peer, in expectPackets, how
// many it should have by now. If the peer runs and has fewer, it starts the recovery from an outage.

const (
	watchdogPeriod = time.Second
	// packetTimeout is how old a packet is, at least, when expectPackets counts it.
	packetTimeout = 2 * retryTimeout
)

// watchdog runs only while its link has requests in flight.
type watchdog struct {
	timer     *time.Timer
	isRunning bool
	// expectedCount, unless it is 0, was sender.posted expectedAge ago. hasPosted is set if packets have been posted since.
	expectedCount uint64
	expectedAge   time.Duration
	hasPosted     bool
}

var errPacketsOverdue = errors.New("the peer's packets have not arrived, and its device has reported no failure")

func (l *verbsLink) startWatchdog() {
	w := &l.watchdog
	switch {
	case w.isRunning:
	case w.timer == nil:
		w.timer = time.AfterFunc(watchdogPeriod, l.runWatchdog)
	default:
		w.timer.Reset(watchdogPeriod)
	}
	w.isRunning = true
}

// runWatchdog needs to wake nobody: a failure is reported after the peer's reply, which arrives on the control connection.
func (l *verbsLink) runWatchdog() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watchdog.isRunning = false
	if l.isClosed || l.err != nil {
		return
	}
	l.poll()
	for i := range l.rma {
		if q := &l.rma[i]; !q.isIdle() {
			q.checkProgress()
			l.startWatchdog()
		}
	}
	l.checkPackets()
}

func (l *verbsLink) checkPackets() {
	w := &l.watchdog
	w.expectedAge += watchdogPeriod
	if w.expectedAge >= packetTimeout && w.expectedCount > 0 {
		if w.expectedCount > l.sender.acknowledged && !l.outage.isInterrupted {
			l.sendControlFrame(wire.Header{Meta: uint64(expectPackets), Route: w.expectedCount}, verbs.QPInfo{})
		}
		w.expectedCount = 0
	}
	if w.expectedCount == 0 && w.hasPosted {
		w.expectedCount, w.expectedAge, w.hasPosted = l.sender.posted, 0, false
	}
	if w.expectedCount > 0 {
		l.startWatchdog()
	}
}

// expectPackets handles the control frame of that name.
func (l *verbsLink) expectPackets(count uint64) {
	l.readCompletions()
	if l.receiver.packetCount < count {
		l.interruptFrames(errPacketsOverdue)
	}
}

// checkProgress counts its calls instead of reading the clock, so that time during which this process was stopped does not count.
func (q *rmaQueue) checkProgress() {
	if q.completed != q.completedAtCheck {
		q.completedAtCheck, q.stalledTime = q.completed, 0
		return
	}
	q.stalledTime += watchdogPeriod
	if timeout := 2 * q.link.getRetryTimeout(q.initiatorQP); q.stalledTime >= timeout {
		q.fail(fmt.Errorf("device %s has neither completed nor failed an RMA request within %v", q.link.port.name, timeout), false)
	}
}
