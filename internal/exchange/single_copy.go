package exchange

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/raw"
)

// A long send from registered memory is offered to a mapped neighbor, which copies it from there to its destination. No rank
// writes another's slice, so canceling waits for none. The sender's segment has a word for the offer, and the source's runs:
//
//	offered -> claimed -> copied   by the receiver. The last change proves that the sender had not withdrawn the offer.
//	offered -> packed              by a sender that waits with nothing else to do, since the receiver may be computing
//	claimed -> packed              by a sender that closes the source's segment. It packs the part in all later steps too.
//	any     -> withdrawn           by a sender whose exchange ends
//
// The word also has the step, as a flag does. During setup, the receiver sets it to accepted.
const (
	withdrawn = iota
	accepted
	offered
	claimed
	copied
	packed
)

// A part of minSingleCopySize bytes or more is offered if its runs average minSingleCopyRun. Between cores that share an L3 cache,
// that breaks even at 128 KiB and is 1.2 times faster at 256 KiB. Scattered cells are better packed, with those of a partner.
const minSingleCopySize, minSingleCopyRun = 128 << 10, 128

// sourceRecord locates a source. Its key is zero if the part is never offered.
type sourceRecord struct {
	key uint64
	// The offer's word is at offset in the sender's segment, and runCount spans of the source follow on the next cache line.
	offset, runCount int
	// cache is the sender's result of findCache.
	cache int
}

// singleCopyState is that of a send or of a receive.
type singleCopyState struct {
	offerWord *uint64
	// A send has published, and the offset of its Memory in that segment.
	published    sourceRecord
	memoryOffset int
	// source is that segment. Once it has been closed, isSourceClosed is set under the exchange's mutex.
	source          *memory.Segment
	removeCloseHook func()
	isSourceClosed  bool
	// A receive has the copy from a mapping of the source. missedOfferStep is the latest step in which it was not claimed.
	sourceMapping   *memory.Mapping
	sourceCopy      layout.PreparedCopy
	missedOfferStep uint64
}

func getSpanTableSize(runCount int) int { return lineSize + roundToLines(runCount*2*wordSize) }

// reserveSource returns the bytes that a send needs at offset in the segment, which is 0 unless it can be offered.
func (x *Exchange) reserveSource(p *part, offset int) int {
	if p.size < minSingleCopySize || p.size/p.runCount < minSingleCopyRun {
		return 0
	}
	binding, memoryOffset := x.resources.Segments.Locate(p.Memory)
	if binding == nil {
		return 0
	}
	p.published, p.memoryOffset = sourceRecord{binding.Key.ID, offset, p.runCount, x.getCache()}, int(memoryOffset)
	p.source = binding.Segment
	return getSpanTableSize(p.runCount)
}

// publishSource fills the space that reserveSource has reserved. The caller holds x.mu.
func (x *Exchange) publishSource(p *part) sourceRecord {
	if p.published.key != 0 {
		p.offerWord = getWord(x.segment.Bytes, p.published.offset)
		p.removeCloseHook = p.source.AddCloseHook(func() { x.stopOffers(p) })
		p.isSourceClosed = p.removeCloseHook == nil
		spans := raw.Elements[layout.Span](x.segment.Bytes[p.published.offset+lineSize:])[:0]
		for offset, size := range p.runs {
			spans = append(spans, layout.Span{Index: p.memoryOffset + offset, Len: size})
		}
	}
	return p.published
}

// parseLayout copies the spans of r out of the sender's segment. They must select size bytes of memorySize.
func (r sourceRecord) parseLayout(segment []byte, memorySize, size int) (source layout.Layout, ok bool) {
	if uint(r.runCount) > uint(size) || !isValidRange(r.offset, getSpanTableSize(r.runCount), len(segment)) {
		return source, false
	}
	spans := slices.Clone(raw.Elements[layout.Span](segment[r.offset+lineSize:])[:r.runCount])
	source = layout.Vector(spans)
	if selected, err := source.Measure(memorySize); err != nil || selected != size {
		return source, false
	}
	if isEquallySpaced(spans) {
		// A strided layout is copied with no cursor.
		source = layout.Strided(spans[0].Index,
			[]layout.Dim{{Count: len(spans), Stride: spans[1].Index - spans[0].Index}, {Count: spans[0].Len, Stride: 1}})
	}
	return source, true
}

// isEquallySpaced reports whether there are several spans, of one length and at one distance from each other.
func isEquallySpaced(spans []layout.Span) bool {
	for i := 1; i < len(spans); i++ {
		if spans[i].Len != spans[0].Len || spans[i].Index-spans[i-1].Index != spans[1].Index-spans[0].Index {
			return false
		}
	}
	return len(spans) > 1
}

// acceptSource maps the source of the receive p, if it has one and that is possible.
func (x *Exchange) acceptSource(ctx context.Context, p *part, published sourceRecord) error {
	n := p.neighbor
	if published.key == 0 || !mayShareCache(published.cache, x.getCache()) {
		return nil
	}
	mapping, err := x.mapSource(ctx, n, published.key)
	if mapping == nil {
		return err
	}
	source, ok := published.parseLayout(n.mapping.Bytes, len(mapping.Bytes), p.size)
	if !ok {
		return n.newError(errMalformedTable)
	}
	p.sourceMapping = mapping
	p.sourceCopy = layout.PrepareCopy(p.Memory, p.newCursor(), mapping.Bytes, newCursor(&source, len(mapping.Bytes), 1))
	p.offerWord = getWord(n.mapping.Bytes, published.offset)
	atomic.StoreUint64(p.offerWord, accepted)
	return nil
}

// mapSource returns the exchange's own mapping of a segment of n, or nil. Array.Close would close a cached one under a copy.
func (x *Exchange) mapSource(ctx context.Context, n *neighbor, id uint64) (*memory.Mapping, error) {
	if mapping := n.sourceMappings[id]; mapping != nil {
		return mapping, nil
	}
	mapping, err := x.resources.Mappings.MapUncached(ctx, n.member.JobRank(), id)
	n.sourceMappings[id] = mapping
	return mapping, err
}

func (p *part) isSourceAccepted() bool {
	return p.offerWord != nil && atomic.LoadUint64(p.offerWord) == accepted
}

func (x *Exchange) changeOffer(p *part, from, to int) bool {
	return atomic.CompareAndSwapUint64(p.offerWord, newFlag(x.step, from), newFlag(x.step, to))
}

func (p *part) withdrawOffer() {
	if p.offerWord != nil {
		atomic.StoreUint64(p.offerWord, withdrawn)
	}
	if p.removeCloseHook != nil {
		p.removeCloseHook()
	}
}

// sendOffer offers p in this step, or packs it if its source has been closed or two copies are faster.
func (x *Exchange) sendOffer(p *part) {
	if p.isSourceClosed || x.selector.usesTwoCopies {
		atomic.StoreUint64(p.offerWord, newFlag(x.step, packed))
		x.sendPacked(p)
		return
	}
	atomic.StoreUint64(p.offerWord, newFlag(x.step, offered))
	p.neighbor.store(p.neighbor.remote.getFlagOffset(x.step, p.position), newFlag(x.step, 1)|offeredBit)
}

// sendPacked sends p, whose offer has been changed to packed, through the inbox.
func (x *Exchange) sendPacked(p *part) {
	n := p.neighbor
	p.byParity[x.step%2].Run()
	n.store(n.remote.getFlagOffset(x.step, p.position), newFlag(x.step, 1))
	n.countAccess(observe.MappedPut, p.size)
}

// stopOffers runs before the source of p is closed. It packs an open offer, since the receiver must not need this rank's Wait.
func (x *Exchange) stopOffers(p *part) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.parts == nil { // The exchange has been released.
		return
	}
	x.activeSends.Wait()
	p.isSourceClosed = true
	if x.changeOffer(p, offered, packed) || x.changeOffer(p, claimed, packed) {
		x.sendPacked(p)
		x.team.Engine().Notify() // A Wait may be asleep until the receiver has copied p.
	}
}

// readOffer receives p from its source. If the sender has taken the offer back, its next flag or its status follows.
func (x *Exchange) readOffer(p *part) {
	n := p.neighbor
	p.missedOfferStep = x.step
	if !x.changeOffer(p, offered, claimed) {
		return
	}
	p.sourceCopy.Run()
	runtime.KeepAlive(p.sourceMapping)
	n.countAccess(observe.MappedGet, p.size)
	if x.changeOffer(p, claimed, copied) {
		n.arrivedCount++
		n.wakeIfAsleep()
	}
}

func (x *Exchange) isNextOfferClosed(n *neighbor) bool {
	if n.closedOfferCount == len(n.offers) {
		return false
	}
	word := atomic.LoadUint64(n.offers[n.closedOfferCount].offerWord)
	return word == newFlag(x.step, copied) || word == newFlag(x.step, packed)
}

func (x *Exchange) countClosedOffers(n *neighbor) {
	for x.isNextOfferClosed(n) {
		n.closedOfferCount++
	}
}

// packUnclaimedOffer sends one offered part through the inbox, and reports whether there was one.
func (x *Exchange) packUnclaimedOffer() bool {
	for _, n := range x.neighbors {
		for _, p := range n.offers[n.closedOfferCount:] {
			if x.changeOffer(p, offered, packed) {
				x.sendPacked(p)
				return true
			}
		}
	}
	return false
}
