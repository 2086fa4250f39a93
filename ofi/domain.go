package ofi

import (
	"errors"
	"fmt"
	"strings"

	"github.com/weft/weft/internal/list"
	"github.com/weft/weft/ofi/internal/fabric"
)

const (
	// A domain posts postedReceiveBytes of buffers, but at most maxPostedReceives.
	postedReceiveBytes = 4 << 20
	maxPostedReceives  = 256
	// Once links hold maxHeldBuffers, a short packet is copied to a small buffer, so that their memory is bounded by their windows.
	maxHeldBuffers = 32
	// Longer messages take the rendezvous protocol of ofi_rxm. In libfabric 2.6 that crashes if its connection closes meanwhile.
	rxmEagerSize = 16 << 10
)

// domain is one NIC, with the endpoint and the buffers that its links share.
type domain struct {
	provider *provider
	info     fabric.Info
	endpoint *fabric.Endpoint
	reader   reader
	devices  deviceSupport
	// large has buffers for the longest packet, as has receives. They are apart because a posted one keeps its slab from being freed.
	small, large, receives bufferPool
	// fragments and longFragments have those for RMA.
	fragments, longFragments bufferPool
	// missingReceives is how many receives are to be posted. heldCount counts the received packets that links have yet to read.
	missingReceives, heldCount int
	// backlogged holds the links with operations that the provider has not accepted yet.
	backlogged list.List[fabricLink]
	linkCount  int
	// lastLink received the latest packet.
	lastLink *fabricLink
	// hasDescriptor is set if the progress loop can sleep on the completion queue.
	hasDescriptor bool
	// wasPolled is cleared by each tick of the progress loop.
	wasPolled bool
}

func openDomain(p *provider, info fabric.Info, offers deviceOffers) (*domain, error) {
	dscp := p.policy.TrafficClass >> 2
	endpoint, deviceErr := offers.open(info, dscp)
	var err error
	if deviceErr != nil {
		endpoint, err = info.Open(dscp)
	}
	if err != nil {
		return nil, err
	}
	d := &domain{provider: p, info: info, endpoint: endpoint}
	d.initDeviceSupport(deviceErr)
	d.reader.isAvailable = canReadDirectly(info.Provider, endpoint)
	size := min(endpoint.MaxMessageSize, largePacketSize)
	if strings.HasSuffix(info.Provider, "ofi_rxm") {
		size = min(size, rxmEagerSize)
	}
	d.small, d.large, d.receives = d.newPool(smallPacketSize), d.newPool(size), d.newPool(size)
	d.fragments = d.newPool(min(endpoint.MaxRMASize, maxChunkSize))
	d.longFragments = d.newPool(min(endpoint.MaxRMASize, longFragmentSize))
	if size < smallPacketSize {
		err = fmt.Errorf("its messages have at most %d bytes, and weft needs %d", size, smallPacketSize)
	} else {
		d.missingReceives = min(postedReceiveBytes/size, maxPostedReceives, endpoint.ReceiveQueueSize)
		err = d.postReceives()
	}
	if err != nil {
		return nil, errors.Join(err, d.close())
	}
	return d, nil
}

func (d *domain) close() error {
	err := errors.Join(d.closeReader(), d.endpoint.Close())
	for _, pool := range d.listPools() {
		err = errors.Join(err, pool.unmap())
	}
	return err
}

func (d *domain) newPool(size int) bufferPool {
	return bufferPool{domain: d, size: size}
}

func (d *domain) listPools() [5]*bufferPool {
	return [...]*bufferPool{&d.small, &d.large, &d.receives, &d.fragments, &d.longFragments}
}

func (d *domain) register(bytes []byte, access fabric.Access) (*fabric.Region, error) {
	region, err := d.endpoint.Register(bytes, access)
	if err != nil {
		return nil, fmt.Errorf("registering %d bytes with %s (is ulimit -l too low?): %w", len(bytes), d, err)
	}
	return region, nil
}

func (d *domain) String() string {
	return "domain " + d.info.Domain + " of provider " + d.info.Provider
}

func (d *domain) postReceives() error {
	for ; d.missingReceives > 0; d.missingReceives-- {
		b, err := d.receives.get(forReceive)
		if err != nil {
			return err
		}
		status := d.endpoint.Receive(&b.request, b.bytes[:cap(b.bytes)], b.region)
		if status == fabric.OK {
			continue
		}
		b.release()
		if status == fabric.TryAgain {
			return nil
		}
		return d.endpoint.NewError("fi_recv", status)
	}
	return nil
}

// poll makes progress, and handles a batch of completions. It reports whether there were any.
func (d *domain) poll() bool {
	d.wasPolled = true
	if d.missingReceives > 0 {
		// If memory is short, the buffers that links release will do.
		_ = d.postReceives()
	}
	completions, failedRequest, status := d.endpoint.Poll()
	for _, c := range completions {
		if b := toBuffer(c.Request); b.role == forReceive {
			d.onPacket(b, c.Length)
		} else {
			b.link.onCompletion(b, fabric.OK)
		}
	}
	if status != fabric.OK {
		d.onFailure(failedRequest, status)
	}
	hasReads := d.reader.isPollDue && d.pollReader()
	if !d.backlogged.Empty() {
		for l := range d.backlogged.All {
			l.postBacklog()
		}
	}
	return len(completions) > 0 || failedRequest != 0 || hasReads
}

// pollUntilIdle polls until idleCount consecutive polls have found no completion, or for a bounded time.
func (d *domain) pollUntilIdle(idleCount int) {
	const maxPolls = 4 * windowSize
	for polls, idlePolls := 0, 0; polls < maxPolls && idlePolls < idleCount; polls++ {
		idlePolls++
		if d.poll() {
			idlePolls = 0
		}
	}
}

// drain receives all that has arrived. A layered provider may need several polls for one packet.
func (d *domain) drain() { d.pollUntilIdle(8) }

// needsTimedPolls reports whether the domain may have work that no descriptor will report.
func (d *domain) needsTimedPolls() bool {
	return !d.hasDescriptor || !d.backlogged.Empty() || !d.reader.inFlight.Empty()
}

// hasReliableDescriptor reports whether no wake-up is lost. The manual of cxi asks for a short timeout.
func (d *domain) hasReliableDescriptor() bool { return d.hasDescriptor && d.info.Provider != "cxi" }

// onFailure handles an operation that has failed. A packet that is lost by it will be sent again.
func (d *domain) onFailure(request uintptr, status fabric.Status) {
	switch b := toBuffer(request); {
	case b == nil:
		// An injected packet has no context, so any link may have lost it.
		for _, l := range d.provider.links {
			if l.domain == d && l.sender.sent != l.sender.acknowledged {
				l.requestReport()
			}
		}
	case b.role == forReceive:
		d.onPacket(b, 0)
	default:
		b.link.onCompletion(b, status)
	}
}

// onPacket gives a received packet to its link.
func (d *domain) onPacket(b *buffer, length int) {
	d.missingReceives++
	if length < packetHeaderSize {
		b.release()
		return
	}
	b.bytes = b.bytes[:length]
	h := parsePacketHeader(b.bytes)
	if d.lastLink == nil || d.lastLink.token != h.token {
		d.lastLink = d.provider.links[h.token]
	}
	if l := d.lastLink; l == nil || l.domain != d || !l.onPacket(h, b) {
		b.release()
	}
}

// holdPacket counts a packet that a link keeps, and returns it or a compact copy. releasePacket must follow.
func (d *domain) holdPacket(b *buffer) *buffer {
	d.heldCount++
	if d.heldCount <= maxHeldBuffers || len(b.bytes) > smallPacketSize {
		return b
	}
	compact, err := d.small.get(forReceive)
	if err != nil {
		return b
	}
	compact.bytes = append(compact.bytes[:0], b.bytes...)
	b.release()
	return compact
}

func (d *domain) releasePacket(b *buffer) {
	d.heldCount--
	b.release()
}
