package ofi

import (
	"fmt"
	"slices"
	"time"

	"github.com/weft/weft/internal/backoff"
	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/ofi/internal/fabric"
)

// A direct read goes straight into the caller's memory. The only way to stop one is to close its endpoint, so a domain opens a second
// endpoint, the reader, for them alone. Nothing is lost with it, since a read can be repeated. A write cannot be treated so: the part
// that has left would arrive at an unknown time, and could overwrite a later put.

const (
	// An operation of up to maxCopiedSize bytes is no faster without its copy. maxDirectSize is the longest direct read.
	maxCopiedSize, maxDirectSize = 64 << 10, 1 << 20
	// cancelTimeout is how long a cancellation waits for the direct reads in flight, before it closes the reader.
	cancelTimeout = 10 * time.Millisecond
	// maxPeerReaders bounds the entries that one link adds to the address vector.
	maxPeerReaders = 256
)

var errReaderClosed = fmt.Errorf("%w: the read was discarded with one that was canceled", transport.ErrNotReady)

// reader is a domain's endpoint for direct reads.
type reader struct {
	// endpoint is nil until the first long read, and again after it has been closed. generation counts those that have been opened.
	endpoint   *fabric.Endpoint
	generation uint64
	// isAvailable is false if the provider is not suitable, or the endpoint has failed to open.
	isAvailable bool
	// isPollDue is set while reads are in flight, and for one poll when the endpoint may need progress.
	isPollDue bool
	inFlight  list.List[buffer]
	free      list.FreeList[buffer]
}

// directState is a link's use of its domain's reader.
type directState struct {
	peerName []byte
	// peer is the address of peerName in the reader of that generation.
	peer       fabric.Address
	generation uint64
	// The peer knows that reader once it has acknowledged announcedCount packets.
	announcedCount uint32
	isAnnounced    bool
	inFlightCount  int
	// peerReaderCount counts the peer's readerPackets.
	peerReaderCount int
}

// canReadDirectly reports whether closing an endpoint is known to end the provider's writes to local memory. Under shm it is the peer
// that writes, and cxi stops waiting for its NIC after a timeout.
func canReadDirectly(name string, endpoint *fabric.Endpoint) bool {
	suitable := []string{"efa", "tcp", "tcp;ofi_rxm", "verbs;ofi_rxm"}
	return slices.Contains(suitable, name) && (endpoint.SharesRegions || !endpoint.NeedsLocalRegions)
}

// tryDirectRead posts the next fragment of op as a direct read, if it can. It never waits for the reader, so that nothing depends on it.
func (l *fabricLink) tryDirectRead(op *rmaOperation) bool {
	d, r := l.domain, &l.domain.reader
	if op.role != forGet || op.blockSize <= maxCopiedSize || !r.isAvailable {
		return false
	}
	region := fabric.Unregistered
	if d.endpoint.NeedsLocalRegions {
		if op.registered == nil || op.registered.closed != nil {
			return false
		}
		region = op.registered.regions[d]
	}
	if !l.prepareReader() {
		return false
	}
	b := r.free.Get()
	if b == nil {
		b = &buffer{role: forDirectRead, cost: maxCost}
		b.node.Item = b
	}
	bytes := op.getNextBytes(min(maxDirectSize, d.endpoint.MaxRMASize))
	b.request.SetLocal(bytes, region)
	op.setRemote(b)
	r.isPollDue = true
	if r.endpoint.Read(&b.request, l.direct.peer) != fabric.OK {
		r.free.Put(b, maxFreeOperations)
		return false
	}
	b.bytes, b.link = bytes, l
	l.addFragment(op, b)
	r.inFlight.PushBack(&b.node)
	l.countDirectRead(op, 1)
	l.wakePeer()
	l.requestProgress()
	return true
}

func (l *fabricLink) countDirectRead(op *rmaOperation, change int) {
	op.directCount += change
	l.direct.inFlightCount += change
	if l.domain.endpoint.NeedsLocalRegions {
		op.registered.countLocalUse(change)
	}
}

func (d *domain) releaseDirectRead(b *buffer) {
	b.link.countDirectRead(b.op, -1)
	d.reader.inFlight.Remove(&b.node)
	b.bytes, b.link = nil, nil
	d.reader.free.Put(b, maxFreeOperations)
}

// prepareReader opens the reader, and tells the peer its address, which some providers need. It reports whether both are done.
func (l *fabricLink) prepareReader() bool {
	r, s := &l.domain.reader, &l.direct
	if r.endpoint == nil {
		var err error
		if r.endpoint, err = l.domain.endpoint.OpenSibling(); err != nil {
			r.isAvailable = false
			return false
		}
		r.generation++
	}
	if s.generation != r.generation {
		peer, err := r.endpoint.Insert(s.peerName)
		if err != nil || !l.trySendMessage(readerPacket|ackRequested, r.endpoint.Name) {
			return false
		}
		s.peer, s.generation, s.announcedCount, s.isAnnounced = peer, r.generation, l.sender.sent, false
	}
	s.isAnnounced = s.isAnnounced || int32(l.sender.acknowledged-s.announcedCount) >= 0
	return s.isAnnounced
}

func (l *fabricLink) onReaderPacket(name []byte) {
	l.direct.peerReaderCount++
	if l.direct.peerReaderCount <= maxPeerReaders {
		// If the provider needs the entry, the peer's reads fail without it, and are repeated as messages.
		_, _ = l.domain.endpoint.Insert(name)
	}
}

// pollReader handles a batch of the reader's completions, and reports whether there were any.
func (d *domain) pollReader() bool {
	r := &d.reader
	r.isPollDue = !r.inFlight.Empty()
	if r.endpoint == nil {
		return false
	}
	completions, failedRequest, status := r.endpoint.Poll()
	for _, c := range completions {
		b := toBuffer(c.Request)
		b.link.completeFragment(b, fabric.OK)
	}
	if failedRequest != 0 {
		d.onFailure(failedRequest, status)
	}
	return len(completions) > 0 || failedRequest != 0
}

// endDirectReads returns once *count, which counts some of the link's direct reads, is zero.
func (l *fabricLink) endDirectReads(count *int) {
	for start := time.Now(); *count > 0 && l.err == nil && time.Since(start) < cancelTimeout; {
		if !l.domain.poll() {
			backoff.YieldThread()
		}
	}
	if *count > 0 {
		_ = l.domain.closeReader() // the next read opens another
	}
}

// closeReader fails the direct reads of every link. The engine repeats those that it has not canceled.
func (d *domain) closeReader() error {
	r := &d.reader
	if r.endpoint == nil {
		return nil
	}
	err := r.endpoint.Close()
	// Completing a fragment starts others, which must not open the next reader yet.
	wasAvailable := r.isAvailable
	r.endpoint, r.isAvailable = nil, false
	for b := range r.inFlight.All {
		b.op.fail(errReaderClosed)
		b.link.completeFragment(b, fabric.OK)
	}
	r.isAvailable = wasAvailable && err == nil
	return err
}
