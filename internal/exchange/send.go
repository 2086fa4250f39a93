package exchange

import (
	"runtime"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/ordered"
)

// sendRemaining sends the parts that Ready has not.
func (x *Exchange) sendRemaining() {
	for i := range x.parts {
		p := &x.parts[i]
		p.isDue = p.IsSend && !p.isInPlace && (p.sentStep != x.step || p.neighbor == nil)
	}
	for _, n := range x.neighbors {
		x.runDueCopies(n.sends)
		x.sendBatches(n)
	}
	x.runDueCopies(x.localSends)
}

// sendBatches sends the remaining parts for n, which are packed, in as few batches as possible.
func (x *Exchange) sendBatches(n *neighbor) {
	isPacked := func(i int) bool { return i < len(n.sends) && n.sends[i].sentStep != x.step && !n.sends[i].isInPlace }
	for first, count := 0, 1; first < len(n.sends); first, count = first+count, 1 {
		for isPacked(first) && isPacked(first+count) && count < maxBatchLength {
			count++
		}
		if n.sends[first].sentStep != x.step {
			x.sendBatch(n, first, count)
		}
	}
}

// sendPart sends a part by itself. Different parts may be sent concurrently.
func (x *Exchange) sendPart(p *part) {
	if !p.isInPlace {
		p.byParity[x.step%2].Run()
	}
	if p.pipeline != nil {
		x.publishProgress(p, p.pipeline.rowCount)
	}
	x.sendBatch(p.neighbor, p.position, 1)
}

// sendBatch sends count parts of n.sends from first on, which are packed or in place.
func (x *Exchange) sendBatch(n *neighbor, first, count int) {
	p, flagOffset, flag := n.sends[first], n.remote.getFlagOffset(x.step, first), newFlag(x.step, count)
	switch {
	case n.mapping == nil:
		offset := n.remote.getSlotOffset(x.step) + n.remote.partOffsets[first]
		p.request, p.putStep = n.put(offset, n.getPayload(first, count), flagOffset, flag), x.step
	case p.isInPlace:
		x.sendOffer(p)
	default:
		n.store(flagOffset, flag)
		size := 0
		for _, p := range n.sends[first:][:count] {
			size += p.size
		}
		n.countAccess(observe.MappedPut, size)
	}
}

func (n *neighbor) countAccess(kind observe.AccessKind, size int) {
	if !n.member.GetAccessCounters().TryCount(kind, size) {
		n.member.CountAccess(kind, size)
	}
}

// getPayload returns the bytes of a batch for a neighbor that is not mapped.
func (n *neighbor) getPayload(first, count int) []byte {
	if p := n.sends[first]; p.isInPlace {
		return p.firstRun
	}
	last := first + count - 1
	return n.staging[n.remote.partOffsets[first] : n.remote.partOffsets[last]+n.sends[last].size]
}

// store writes a word of the neighbor's mapped segment, after all earlier writes.
func (n *neighbor) store(offset int, value uint64) {
	ordered.AnnotateRelease()
	ordered.StoreRelease(getWord(n.mapping.Bytes, offset), value)
	n.wakeIfAsleep()
}

func (n *neighbor) wakeIfAsleep() {
	if n.mapping.Control.TakeWakeupRequest() {
		n.member.SendWakeup(0)
	}
	runtime.KeepAlive(n.mapping)
}

// put starts to write src at an offset of the neighbor's segment, and then value at wordOffset.
func (n *neighbor) put(offset int, src []byte, wordOffset int, value uint64) engine.Request {
	signal := engine.Signal{At: n.getLocation(wordOffset), Function: arith.Write.On(arith.Uint64), Operand: value}
	return n.member.StartExchangePut(n.getLocation(offset), src, &signal)
}
