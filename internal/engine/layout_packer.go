package engine

import (
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/memory"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

const (
	// maxPackedChunkSize keeps a staged chunk in the L2 cache.
	maxPackedChunkSize = 256 << 10
	// A run of minDirectRunSize bytes is worth a system call of its own, so a link moves it without packing.
	minDirectRunSize = 64 << 10
	maxFreePackers   = 64
)

// A packer is the noncontiguous payload of a tagged message, at its sender or its receiver. The
// frames are those of a contiguous one. While a chunk moves, the packer belongs to that half of the connection.
type packer struct {
	// view points to layout, which is a copy so that the caller's can stay on its stack.
	layout layout.Layout
	view   layout.View
	cursor layout.Cursor
	// chunk has been taken from the cursor, but the link has yet to accept it. It may lie in staging.
	chunk   []byte
	staging *memory.Buffer
}

func (e *Engine) newPacker(buf []byte, l *layout.Layout, unit int) *packer {
	p := e.freePackers.Get()
	if p == nil {
		p = new(packer)
	}
	p.layout = *l
	p.view = layout.View{Memory: buf, Layout: &p.layout, Unit: unit, Size: l.GetSize(buf, unit)}
	return p
}

func (e *Engine) releasePacker(o *op) {
	p := o.packer
	if p.staging != nil {
		p.staging.Release()
	}
	o.packer, p.chunk, p.staging, p.view.Memory = nil, nil, nil, nil
	p.layout = layout.Layout{}
	p.cursor.Reset(&p.layout, 0, 1) // It keeps the layout's list.
	e.freePackers.Put(p, maxFreePackers)
}

// rewind puts p at the start of the payload, and returns its size.
func (p *packer) rewind() int {
	p.chunk = nil
	p.cursor.Start(&p.view)
	return p.view.Size
}

// getChunkSize returns the length of the next Data frame, for a link that takes up to maxSize bytes.
func (p *packer) getChunkSize(maxSize int) int {
	if p.chunk != nil {
		return len(p.chunk)
	}
	if _, size := p.cursor.PeekRun(); size >= minDirectRunSize {
		return min(size, maxSize)
	}
	return min(p.cursor.Left(), maxSize, maxPackedChunkSize)
}

// sendChunk gives the next size bytes to the link of c as the frame h. The caller holds the send half.
func (p *packer) sendChunk(c *conn, link transport.Link, h wire.Header, size int, buffers *memory.Pool) transport.SendResult {
	if p.chunk == nil {
		if offset, runSize := p.cursor.PeekRun(); runSize >= size {
			p.chunk = p.view.Memory[offset:][:size]
			p.cursor.SkipRun(size)
		} else if body, isFull := c.reserve(size); isFull {
			return transport.WouldBlock
		} else if body != nil {
			p.cursor.Pack(body, p.view.Memory)
			c.caps.Reserver.Commit(h, size)
			return transport.Sent
		} else {
			p.stage(size, buffers)
		}
	}
	result := link.Send(h, p.chunk)
	if result != transport.WouldBlock {
		p.chunk = nil
	}
	return result
}

func (p *packer) stage(size int, buffers *memory.Pool) {
	if p.staging == nil {
		p.staging = buffers.Get(min(p.view.Size, maxPackedChunkSize))
	}
	p.chunk = p.staging.Bytes[:size]
	p.cursor.Pack(p.chunk, p.view.Memory)
}

// reserve is Reserver.Reserve for any link.
func (c *conn) reserve(size int) (body []byte, isFull bool) {
	if c.caps.Reserver == nil {
		return nil, false
	}
	return c.caps.Reserver.Reserve(size)
}

// receiveChunk unpacks a part of a Data frame. It returns how many more bytes it has had link read into a long run.
func (p *packer) receiveChunk(link transport.Link, body []byte) (filled int) {
	p.cursor.Unpack(p.view.Memory, body)
	if p.cursor.Left() > 0 {
		if offset, size := p.cursor.PeekRun(); size >= minDirectRunSize/4 {
			filled = link.Fill(p.view.Memory[offset:][:size])
			p.cursor.SkipRun(filled)
		}
	}
	return filled
}

// setPackedDestination is setDestination for a receive with a layout.
func (e *Engine) setPackedDestination(transfer *inboundTransfer, p *packer) {
	transfer.waitForCopy()
	if present := transfer.data[:transfer.countPresent()]; len(present) == transfer.size {
		p.view.Unpack(present)
	} else {
		p.rewind()
		p.cursor.Limit(transfer.size)
		p.cursor.Unpack(p.view.Memory, present)
	}
	transfer.data, transfer.packer = nil, p
	e.releaseBuffer(transfer)
}
