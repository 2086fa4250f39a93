package engine

import (
	"github.com/weft/weft/internal/layout"
	"github.com/weft/weft/internal/transport"
	"github.com/weft/weft/internal/wire"
)

// A put or get with layouts is offloaded as a series of batches, one at a time. Each batch is one RDMA operation with a list of
// blocks. A block costs the NIC about as much as a few hundred bytes cost a CPU, so short runs are packed instead: by
// this rank if they are local, and by messages to the target if they are remote.

const (
	// A layout is offloaded if it has at most maxShortRuns runs, or its first sampledRuns have minBlockSize bytes on average.
	maxShortRuns, sampledRuns, minBlockSize = 16, 64, 512
	// These bound a batch. The second applies if it is packed.
	maxBlockCount, maxPackedSize = 256, 256 << 10
)

// hasLongRuns takes a copy of the cursor, since it advances that.
func hasLongRuns(cursor layout.Cursor) bool {
	count, total := 0, 0
	for ; count < sampledRuns && cursor.Left() > 0; count++ {
		_, size := cursor.PeekRun()
		cursor.SkipRun(size)
		total += size
	}
	return count <= maxShortRuns || total >= count*minBlockSize
}

func (m *Member) canOffloadBlocks(isOnDevice bool) bool {
	return m.canOffload() && (m.conn.rma.features.Blocks || isOnDevice && m.conn.rma.features.DeviceBlocks)
}

// tryOffloadStrided starts a new put or get with layouts as RDMA, if that is possible and faster.
func (m *Member) tryOffloadStrided(o *op) bool {
	s := o.fragments
	if !m.canOffloadBlocks(s.isOffloadOnly) || !hasLongRuns(s.remoteCursor) {
		return false
	}
	s.remote, s.isPacked = m.e.resolveLocation(m.conn, s.at), !hasLongRuns(s.localCursor)
	if s.remote.Regions == nil || m.e.writesTwice(s) {
		return false
	}
	size, started := s.remoteCursor.Left(), m.e.newOffload()
	if !m.startOffloadedOp(o, started, m.e.prepareBatch(s, started), s.at.Key, size) {
		s.rewind()
		return false
	}
	return true
}

// writesTwice reports whether the NIC would write an element twice. It orders no blocks, whereas messages leave the last value.
func (e *Engine) writesTwice(s *fragmentedRMA) bool {
	dst := &s.remoteShape.Layout
	if s.kind == wire.GetStrided {
		dst = &s.localShape.Layout
	}
	if dst.IsDisjoint() || s.isOffloadOnly || s.kind == wire.GetStrided && s.isPacked {
		return false
	}
	_, found := e.Overlaps.Find([]layout.View{{Layout: dst, Unit: s.unit, Size: s.remoteCursor.Left()}})
	return found
}

// prepareBatch returns the next batch of s. It advances the cursors, except the local one of a packed get.
func (e *Engine) prepareBatch(s *fragmentedRMA, started *offload) transport.RMAOp {
	blocks, total := started.blocks[:0], 0
	for len(blocks) < maxBlockCount && s.remoteCursor.Left() > 0 && (!s.isPacked || total < maxPackedSize) {
		remoteOffset, remoteSize := s.remoteCursor.PeekRun()
		localOffset, localSize := total, maxPackedSize-total
		if !s.isPacked {
			localOffset, localSize = s.localCursor.PeekRun()
			s.localCursor.SkipRun(min(localSize, remoteSize))
		}
		size := min(localSize, remoteSize)
		s.remoteCursor.SkipRun(size)
		blocks = append(blocks, transport.Block{LocalOffset: localOffset, RemoteOffset: remoteOffset, Size: size})
		total += size
	}
	started.blocks = blocks
	request := transport.RMAOp{Local: s.local, Remote: s.remote, Put: s.kind == wire.PutStrided, Blocks: blocks}
	request.Registered, request.IsLocalOnDevice = s.deviceAddress, s.deviceAddress.Regions != nil
	if s.isPacked {
		started.packed = e.Buffers.Get(total)
		request.Local = started.packed.Bytes
		if request.Put {
			s.localCursor.Pack(request.Local, s.local)
		}
	}
	return request
}

// continueStrided follows a batch that has succeeded, and reports whether it has started another.
func (e *Engine) continueStrided(c *conn, ended *offload) (isStarted bool, err error) {
	s := ended.op.fragments
	if s.isPacked && !ended.isPut {
		s.localCursor.Unpack(s.local, ended.packed.Bytes)
	}
	if s.remoteCursor.Left() == 0 {
		return false, nil
	}
	ended.releaseMemory()
	err = e.submitOffload(c, ended, e.prepareBatch(s, ended))
	return err == nil, err
}
