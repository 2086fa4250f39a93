package rdma

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
	"github.com/weft/weft/rdma/internal/verbs"
)

// A link has several reliable-connection (RC) queue pairs. A remote access error moves its queue pair to the
// error state, and a send blocks its queue pair while the peer is stopped, so neither may share one with other traffic.
const (
	frameQP = iota
	// initiatorQP carries this end's puts and gets, and targetQP the peer's.
	initiatorQP
	targetQP
	// These do the same for puts with a signal, and are created on first use. Such a put cannot be
	// repeated, so the NIC retransmits it for the whole keep-alive timeout, which makes a lost packet costly.
	signalInitiatorQP
	signalTargetQP
	qpCount

	initialQPCount = targetQP + 1
)

// The top bits of a work request's ID give its kind. The rest are a slot's ID, or a count of packets or fragments.
const (
	receiveID uint64 = iota << 62
	packetID
	dataFragmentID
	signalFragmentID
	idKindMask uint64 = 3 << 62
)

const initialWindow = 1 << 20

// verbsLink is a transport.Link, a transport.RMA and a transport.PathMonitor.
type verbsLink struct {
	// mu guards all that changes, except receiver.unread. The halves of the link and RMA share one completion
	// queue, so whichever polls it does the work of all three. Exported methods lock it, and the others need it held.
	mu       sync.Mutex
	cq       *verbs.CQ
	qps      [qpCount]*verbs.QP
	sender   sender
	receiver receiver
	rma      [queueCount]rmaQueue
	outage   outage
	watchdog watchdog
	// err is why the link has ended. Frames that arrived earlier are still delivered.
	err error
	// armed is set from a request for an event until that event is consumed.
	armed       bool
	isClosed    bool
	completions [16]verbs.Completion

	// control is the TCP connection of the handshake. It detects the failure of an idle peer, which the NIC does not report.
	control transport.Link
	// epollFD is readable when the descriptor of cq, of control or of outage is.
	epollFD  int
	provider *provider
	linkSettings
	// The peer's probe writes probeBuffer, and its flushing reads read it. peerProbeBuffer is the other end's.
	probeBuffer     *verbs.Buffer
	peerProbeBuffer memory.Region
	// destroyers destroys the queue pairs that closeQP has reset.
	destroyers errgroup.Group
}

// linkSettings are the constant properties of a link.
type linkSettings struct {
	port      *port
	path      verbs.Path
	peerNIC   memory.NIC
	keepAlive time.Duration
}

func (l *verbsLink) Capabilities() transport.Capabilities {
	return transport.Capabilities{
		Transport: transportName, Descriptor: l.epollFD, AlwaysWatched: true, CheapPoll: true, MayBeOvertaken: true,
		MaxChunkSize: maxChunkSize, InitialWindow: initialWindow, NIC: l.port.index,
	}
}

func (*verbsLink) SetOwner(transport.Owner) error { return nil }

func (l *verbsLink) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// poll processes every available completion, and does the work that those allow.
func (l *verbsLink) poll() {
	l.readCompletions()
	if l.outage.isRestartDue {
		l.restartFrames()
	}
	for i := range l.rma {
		if q := &l.rma[i]; !q.isIdle() {
			q.postFragments()
		}
	}
}

func (l *verbsLink) readCompletions() {
	for n := len(l.completions); n == len(l.completions); {
		n = l.cq.Poll(l.completions[:])
		if n < 0 {
			l.failPath(errors.New("the completion queue has failed"))
		}
		for i := range n {
			l.handleCompletion(&l.completions[i])
		}
	}
}

func (l *verbsLink) handleCompletion(c *verbs.Completion) {
	number, kind := c.ID&^idKindMask, c.ID&idKindMask
	isCurrent := c.QPNumber == l.qps[frameQP].Info.Number
	switch {
	case kind == dataFragmentID:
		l.rma[dataQueue].completeFragment(number, c.Status)
	case kind == signalFragmentID:
		l.rma[signalQueue].completeFragment(number, c.Status)
	case !isCurrent || c.Status != verbs.Success:
		if kind == receiveID {
			l.discardSlot(number)
		}
		if isCurrent {
			l.interruptFrames(l.port.device.newError(c.Status))
		}
	case kind == packetID:
		l.sender.acknowledge(number)
		l.outage.cause = nil
	default:
		l.receiver.packetCount++
		l.enqueuePacket(number, c.Length)
	}
}

// setFailed ends the link for a cause that another path would not avoid.
func (l *verbsLink) setFailed(cause error) {
	if l.err == nil {
		l.err = fmt.Errorf("%w: device %s: %w", transport.ErrDisconnected, l.port.name, cause)
	}
}

// failPath ends the link for a failure of the NIC or the fabric.
func (l *verbsLink) failPath(cause error) {
	if l.err == nil {
		l.setFailed(cause)
		l.err = transport.PathError{Cause: l.err, Silence: l.outage.measureSilence()}
	}
}

// pollUntil polls until done returns true, and reports false if the deadline passes first. It releases l.mu between polls.
func (l *verbsLink) pollUntil(deadline time.Time, done func() bool) bool {
	const spinDuration = 200 * time.Microsecond
	for start := time.Now(); ; {
		// Reading the clock first gives a process that was stopped one more poll.
		now := time.Now()
		l.poll()
		if done() {
			return true
		}
		if now.After(deadline) {
			return false
		}
		l.mu.Unlock()
		if now.Sub(start) > spinDuration {
			time.Sleep(spinDuration)
		}
		l.mu.Lock()
	}
}

func (l *verbsLink) Arm() transport.ArmResult {
	l.mu.Lock()
	defer l.mu.Unlock()
	s, r := &l.sender, &l.receiver
	if len(r.unread) > 0 {
		return transport.NotArmed
	}
	l.repostSlots()
	l.flushPacket()
	l.consumeEvent()
	if !l.armed {
		if err := l.cq.Arm(); err != nil {
			l.failPath(err)
		}
		l.armed = true
	}
	l.poll()
	if s.blockedSize > 0 && s.hasSpace(s.blockedSize-1) {
		s.blockedSize = 0
		return transport.NotArmed
	}
	if r.head != r.tail || l.hasUnreportedRMA() || l.err != nil {
		return transport.NotArmed
	}
	return transport.ArmedForRead
}

func (l *verbsLink) consumeEvent() {
	if l.armed && l.cq.ConsumeEvent() {
		l.armed = false
	}
}

func (l *verbsLink) Disarm(signaled bool) {
	if signaled {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.consumeEvent()
		l.pollControl()
		l.poll()
	}
}

// RingDoorbell does nothing, since it would cost as much as a frame.
func (*verbsLink) RingDoorbell() {}

func (l *verbsLink) pollControl() {
	for l.err == nil {
		h, _ := l.control.Next()
		switch h.Kind() {
		case wire.None:
			l.checkOutageTimer()
			return
		case wire.LinkFailed:
			l.err = l.control.Err()
		default:
			l.handleControlFrame(h)
		}
	}
}

// The frames of the control connection. The word of requestQP, acceptQP and resumeFrames names a new queue pair of its sender.
const (
	// The aux of these four is the index of the initiator's rmaQueue.
	requestQP, releaseQP, acceptQP, declineQP = wire.RTS, wire.Abort, wire.CTS, wire.NACK
	// The route of resumeFrames is the number of packets that its sender has received.
	resumeFrames = wire.FIN
	// The route of expectPackets is the number of packets that its receiver should have.
	expectPackets = wire.ATS
)

func (l *verbsLink) handleControlFrame(h wire.Header) {
	peer := verbs.QPInfo{Number: uint32(h.Word), PSN: uint32(h.Word >> 32)}
	switch {
	case h.Aux() >= queueCount:
		l.setFailed(fmt.Errorf("malformed control frame %#x", h.Meta))
	case h.Kind() == resumeFrames:
		l.resumeFrames(resumption{peer, h.Route})
	case l.isClosed:
	case h.Kind() == expectPackets:
		l.expectPackets(h.Route)
	case h.Kind() == requestQP || h.Kind() == releaseQP:
		l.rma[h.Aux()].replyToPeer(peer, h.Kind() == requestQP)
	default:
		l.rma[h.Aux()].finishSetup(peer, h.Kind() == acceptQP)
	}
}

// sendControlFrame cannot get WouldBlock, because each end has only a few frames on the control connection.
func (l *verbsLink) sendControlFrame(h wire.Header, qp verbs.QPInfo) {
	h.Word = uint64(qp.Number) | uint64(qp.PSN)<<32
	l.control.Send(h, nil)
	l.control.Flush()
}
