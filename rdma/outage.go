package rdma

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// A NIC retransmits a packet seven times at a fixed interval, so an interval that outlasts an outage would make each lost packet
// cost seconds. A link therefore lets frameQP fail early, and replaces it until the keep-alive timeout has passed.
//
// An end that sees the failure, or learns of it, stops its frameQP and sends resumeFrames with a new one on the control connection.
// Once it has the other end's, it connects, and posts again the packets that that end has not received.

const (
	// retryTimeout makes the interval 0.27 s.
	retryTimeout = 2 * time.Second
	// restartInterval spaces the attempts, which may fail at once.
	restartInterval = 100 * time.Millisecond
)

// outage is a link's state from a failed work request until the next acknowledged packet.
type outage struct {
	// cause is the first failure, or nil if there is no outage. start is when the fabric stopped responding.
	cause error
	start time.Time
	// isInterrupted is set while frameQP cannot send, and awaitsPeer once this end has sent resumeFrames.
	isInterrupted, awaitsPeer bool
	isRestartDue              bool
	// peer is the peer's resumeFrames, until this end has sent its own.
	peer *resumption
	// timerFD ticks while frames are interrupted, and is otherwise -1.
	timerFD int
}

// resumption is an end's new frameQP, and the number of packets that it has received.
type resumption struct {
	qp            verbs.QPInfo
	receivedCount uint64
}

var errPeerInterrupted = errors.New("the peer's packets are not acknowledged")

func (o *outage) measureSilence() time.Duration {
	if o.cause == nil {
		return 0
	}
	return time.Since(o.start)
}

func (o *outage) stopTimer() {
	if o.timerFD >= 0 {
		_ = unix.Close(o.timerFD) // a timer has nothing to lose
		o.timerFD = -1
	}
}

// interruptFrames follows a failure of the fabric. Only the first attempt to resume is immediate.
func (l *verbsLink) interruptFrames(cause error) {
	o := &l.outage
	if o.isInterrupted || l.err != nil {
		return
	}
	o.isInterrupted = true
	if o.cause == nil {
		o.cause, o.start, o.isRestartDue = cause, time.Now(), true
		if failure, ok := cause.(completionError); ok && failure.status == verbs.RetryExceeded { //nolint:errorlint // it is not wrapped
			o.start = o.start.Add(-retryTimeout)
		}
	}
	if l.control == nil {
		l.failPath(cause)
		return
	}
	var err error
	if o.timerFD, err = newTimer(l.epollFD, restartInterval); err != nil {
		l.failPath(fmt.Errorf("%w, and then %w", cause, err))
	}
	l.checkOutageDeadline()
}

func (l *verbsLink) checkOutageDeadline() {
	if silence := l.outage.measureSilence(); silence >= l.keepAlive {
		l.failPath(fmt.Errorf("no packet was acknowledged for %v: %w", silence.Round(time.Millisecond), l.outage.cause))
	}
}

func (l *verbsLink) checkOutageTimer() {
	o := &l.outage
	if o.timerFD < 0 {
		return
	}
	var ticks [8]byte
	if n, _ := unix.Read(o.timerFD, ticks[:]); n > 0 {
		l.checkOutageDeadline()
		o.isRestartDue = !o.awaitsPeer
	}
}

// restartFrames replaces frameQP, and tells the peer.
func (l *verbsLink) restartFrames() {
	l.outage.isRestartDue = false
	// While the port is down, the peer's attempt to connect could block for a second to resolve its address.
	if _, err := l.port.device.QueryPort(l.port.number); err != nil || l.err != nil {
		return
	}
	// The count of received packets is final once the queue pair has stopped.
	err := l.qps[frameQP].SetErrorState()
	l.readCompletions()
	if err == nil {
		err = l.usePrivatePool()
	}
	if err == nil {
		err = l.replaceQP(frameQP)
	}
	if err == nil {
		err = l.postPrivateSlots()
	}
	if err != nil {
		l.failPath(err)
		return
	}
	l.outage.awaitsPeer = true
	l.sendControlFrame(wire.Header{Meta: uint64(resumeFrames), Route: l.receiver.packetCount}, l.qps[frameQP].Info)
	if l.outage.peer != nil {
		l.replayPackets()
	}
}

func (l *verbsLink) resumeFrames(peer resumption) {
	l.outage.peer = &peer
	if l.outage.awaitsPeer {
		l.replayPackets()
		return
	}
	l.interruptFrames(errPeerInterrupted)
	l.restartFrames()
}

// replayPackets connects to the peer's new frameQP, and sends the packets that it has not received.
func (l *verbsLink) replayPackets() {
	o, s := &l.outage, &l.sender
	peer, receivedCount := o.peer, o.peer.receivedCount
	o.peer = nil
	if receivedCount < s.acknowledged || receivedCount > s.posted {
		l.failPath(fmt.Errorf("the peer has received %d packets, expected %d to %d", receivedCount, s.acknowledged, s.posted))
	}
	o.stopTimer()
	if l.err != nil {
		return
	}
	o.isInterrupted, o.awaitsPeer = false, false
	if receivedCount > s.acknowledged {
		s.acknowledge(receivedCount)
	}
	if err := l.connectQP(frameQP, peer.qp); err != nil {
		l.interruptFrames(err)
		return
	}
	for number := receivedCount + 1; number <= s.posted; number++ {
		l.postWorkRequest(number, true)
	}
	if receivedCount == s.posted {
		l.postPacket(true) // its acknowledgment ends the outage
	}
}
