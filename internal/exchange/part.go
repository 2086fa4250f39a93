package exchange

import (
	"math"

	"github.com/weft/weft/internal/arith"
	"github.com/weft/weft/internal/engine"
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
)

// Part is one send or receive of an exchange.
type Part struct {
	// Peer is a rank of the team, or negative for the null peer.
	Peer   int
	IsSend bool
	// Layout selects elements of Memory, which have ElementSize bytes. Type is zero if they match any others.
	Memory      []byte
	Layout      layout.Layout
	ElementSize int
	Type        arith.Type
}

// part is a Part with its state.
type part struct {
	Part
	// size is in bytes, and runCount is the number of contiguous runs, or 0 for the null peer.
	size, runCount int
	firstRun       []byte
	// neighbor is nil for the null peer and for the rank itself. position is the index in its sends or receives.
	neighbor *neighbor
	position int
	// isInPlace is set on a send that is not packed, but read from Memory. It is never in a batch with other parts.
	isInPlace bool
	// sentStep is the latest step in which the part was sent.
	sentStep uint64
	// request is the put of the batch that started with this part in putStep.
	request engine.Request
	putStep uint64
	preparedCopies
	pipelineState
	singleCopyState
}

func newCursor(l *layout.Layout, length, unit int) *layout.Cursor {
	c := new(layout.Cursor)
	c.Reset(l, length, unit)
	return c
}

func (p *Part) newCursor() *layout.Cursor {
	return newCursor(&p.Layout, len(p.Memory)/p.ElementSize, p.ElementSize)
}

// runs yields the offset and the size of each contiguous run of the part.
func (p *part) runs(yield func(offset, size int) bool) {
	for c := p.newCursor(); c.Left() > 0; {
		offset, size := c.PeekRun()
		if !yield(offset, size) {
			return
		}
		c.SkipRun(size)
	}
}

// measureParts checks each layout against its slice, and sets the sizes and the runs.
func measureParts(parts []part) error {
	const maxTotalSize = math.MaxInt / 8 // leaves space for the slots, the staging buffer and padding
	totalSize := 0
	for i := range parts {
		p := &parts[i]
		count, err := p.Layout.Measure(len(p.Memory) / p.ElementSize)
		if err != nil {
			return newInvalidError("parts[%d]: %v", i, err)
		}
		if count > (maxTotalSize-totalSize)/p.ElementSize {
			return newInvalidError("parts[%d] selects %d elements, so the size of the exchange overflows int", i, count)
		}
		p.size = count * p.ElementSize
		totalSize += p.size
		if p.size > 0 && p.Peer >= 0 {
			offset, size := p.newCursor().PeekRun()
			p.firstRun, p.runCount = p.Memory[offset:][:size], p.Layout.CountRuns()
		}
	}
	// A layout that repeats elements can select far more than its slice holds.
	return memory.CheckSize(totalSize)
}
