package rdma

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/rdma/internal/verbs"
)

const (
	// lingerTimeout bounds how long a closed link waits for the acknowledgment of its last packets.
	lingerTimeout = 2 * time.Second
	// maxDestroyers bounds a link's queue pairs that await destruction, each of which blocks a thread.
	maxDestroyers = 64
)

func (t *provider) newLink(settings linkSettings) (*verbsLink, error) {
	if err := t.users.Begin(); err != nil {
		return nil, err
	}
	l := &verbsLink{provider: t, linkSettings: settings, epollFD: -1}
	l.outage.timerFD = -1
	l.destroyers.SetLimit(maxDestroyers)
	for i := range l.rma {
		l.rma[i].init(l, i)
	}
	if err := l.allocate(); err != nil {
		return nil, errors.Join(err, l.free())
	}
	return l, nil
}

func (l *verbsLink) allocate() (err error) {
	d := l.port.device
	pool, err := l.provider.acquirePool(d)
	if err != nil {
		return err
	}
	l.receiver.pools[pool.getKind()] = pool
	// A queue pair that has been replaced may have left completions.
	if l.cq, err = d.NewCQ(poolSlots + 2*(privateSlots+sendDepth+queueCount*rmaDepth)); err != nil {
		return err
	}
	if l.probeBuffer, err = d.NewBuffer(probeSize, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead); err != nil {
		return err
	}
	for i := range initialQPCount {
		if err = l.replaceQP(i); err != nil {
			return err
		}
	}
	if err = l.sender.allocate(d); err != nil {
		return err
	}
	if err = l.postPrivateSlots(); err != nil {
		return err
	}
	return l.rma[dataQueue].allocate()
}

// replaceQP creates a queue pair, and then closes the one at index, if any. So their numbers differ.
func (l *verbsLink) replaceQP(index int) error {
	options := verbs.QPOptions{SendDepth: rmaDepth, ReceiveDepth: 1}
	switch index {
	case frameQP:
		options.SendDepth, options.ReceiveDepth = sendDepth, privateSlots
		if pools := &l.receiver.pools; pools[privatePool] == nil {
			options.SRQ = pools[sharedPool].srq
		}
	case targetQP, signalTargetQP:
		options.SendDepth, options.Access = 1, verbs.RemoteRead|verbs.RemoteWrite
	}
	created, err := l.cq.NewQP(l.path, options)
	if err == nil {
		err = l.closeQP(index)
		l.qps[index] = created
	}
	return err
}

// getRetryTimeout returns how long the queue pair at index retransmits a packet.
func (l *verbsLink) getRetryTimeout(index int) time.Duration {
	if index == signalInitiatorQP {
		return max(retryTimeout, l.keepAlive)
	}
	return retryTimeout
}

func (l *verbsLink) connectQP(index int, peer verbs.QPInfo) error {
	path := l.path
	path.RetryTimeout = l.getRetryTimeout(index)
	return l.qps[index].Connect(path, peer)
}

// closeQP returns once the NIC touches no memory on behalf of the queue pair at index, if any.
// It leaves the destruction to another goroutine, since that can block, and the caller may be the progress loop.
func (l *verbsLink) closeQP(index int) error {
	p := l.qps[index]
	l.qps[index] = nil
	if p == nil || p.Reset() == nil && l.destroyers.TryGo(p.Close) {
		return nil
	}
	return p.Close()
}

// listQPInfo returns this end's queue pairs, each at the index of the peer's queue pair that connects to it.
func (l *verbsLink) listQPInfo() [initialQPCount]verbs.QPInfo {
	return [...]verbs.QPInfo{frameQP: l.qps[frameQP].Info, initiatorQP: l.qps[targetQP].Info, targetQP: l.qps[initiatorQP].Info}
}

func (l *verbsLink) connect(peers [initialQPCount]verbs.QPInfo, probeBuffer memory.Region) error {
	l.peerProbeBuffer = probeBuffer
	l.peerProbeBuffer.NIC = l.peerNIC
	for index, peer := range peers {
		if err := l.connectQP(index, peer); err != nil {
			return err
		}
	}
	l.rma[dataQueue].err = nil
	return nil
}

// attachControl turns the session into the control connection of a link whose probe has succeeded.
func (l *verbsLink) attachControl(s transport.Session) (_ transport.Link, err error) {
	l.control, err = s.Open()
	if err == nil {
		l.epollFD, err = newEpollSet(l.cq.Descriptor, l.control.Capabilities().Descriptor)
	}
	if err != nil {
		return nil, errors.Join(err, l.free())
	}
	return l, nil
}

// Close ends RMA in both directions, and frees the link on a new goroutine: the NIC retransmits a packet until the peer accepts it.
func (l *verbsLink) Close() (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.isClosed = true
	for i := range l.rma {
		q := &l.rma[i]
		err = errors.Join(err, q.abortAll(transport.ErrDisconnected, false), l.closeQP(q.targetQP))
	}
	go func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.drainSends()
		_ = l.free() // Close has returned already
	}()
	return err
}

func (l *verbsLink) drainSends() {
	s := &l.sender
	if l.err == nil && (len(s.packet) > 0 || s.lastSignaled < s.posted) {
		l.postPacket(true)
	}
	l.pollUntil(time.Now().Add(lingerTimeout), func() bool {
		l.dropPackets()
		l.pollControl()
		return l.err != nil || s.acknowledged == s.posted
	})
}

// free releases a link, which may be partly built. The control connection closes last, so that the peer sees the frames first.
func (l *verbsLink) free() (err error) {
	defer l.provider.users.End()
	if frames := l.qps[frameQP]; frames != nil {
		// Other links need the slots that this one holds.
		l.setFailed(net.ErrClosed)
		err = frames.SetErrorState()
		l.readCompletions()
		l.dropPackets()
	}
	for index := range l.qps {
		err = errors.Join(err, l.closeQP(index))
	}
	err = errors.Join(err, l.destroyers.Wait())
	l.outage.stopTimer()
	if l.epollFD >= 0 {
		err = errors.Join(err, unix.Close(l.epollFD))
	}
	if l.cq != nil {
		err = errors.Join(err, l.cq.Close())
	}
	for _, buffer := range []*verbs.Buffer{l.probeBuffer, l.sender.buffer, l.rma[dataQueue].buffer, l.rma[signalQueue].buffer} {
		if buffer != nil {
			err = errors.Join(err, buffer.Close())
		}
	}
	for _, pool := range l.receiver.pools {
		if pool != nil {
			err = errors.Join(err, pool.release())
		}
	}
	if l.control != nil {
		err = errors.Join(err, l.control.Close())
	}
	return err
}
